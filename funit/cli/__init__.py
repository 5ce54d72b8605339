"""The commands: thin layers over the Python API, which import torch only once they run."""

import click

from funit.cli import evaluate, push, train, translate


@click.group(
    commands=[
        *(train.train, train.sharpen, translate.translate, translate.interpolate),
        *(evaluate.evaluate, push.push),
    ]
)
@click.version_option(package_name="leftmod")
def main() -> None:
    """Translate a picture into a class never seen in training, from a few pictures of it.

    Example: funit translate --like mohawk --out translated
    """
