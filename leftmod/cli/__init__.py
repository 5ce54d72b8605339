"""The commands: thin layers over the Python API, which import torch only once they run."""

import click

from leftmod.cli import (
    compare,
    export,
    generate,
    hub,
    lifelong,
    morph,
    playground,
    pretrain,
    restyle,
    scores,
    store,
    sweep,
    train,
)


@click.group(
    commands=[
        *(train.train, pretrain.pretrain, export.export),
        *(generate.generate, compare.compare, morph.morph, restyle.restyle),
        playground.playground,
        *(scores.evaluate, scores.score, lifelong.lifelong, sweep.sweep),
        *(store.list_tasks, store.info, store.remove, hub.push, hub.pull),
    ]
)
@click.version_option(package_name="leftmod")
def main() -> None:
    """Teach a pretrained image generator a new domain from ten pictures.

    Example: leftmod train --task sketches
    """
