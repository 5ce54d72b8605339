"""The commands: thin layers over the Python API, which import torch only once they run."""

import click

from leftmod.cli import compare, generate, pretrain, train


@click.group(commands=[train.train, generate.generate, compare.compare, pretrain.pretrain])
@click.version_option(package_name="leftmod")
def main() -> None:
    """Teach a pretrained image generator a new domain from ten pictures.

    Example: leftmod train --task sketches
    """
