"""`leftmod pretrain`."""

import shlex
from typing import Any

import click

import leftmod
from leftmod.builtin import BASES
from leftmod.cli import common
from leftmod.settings import PretrainSettings


@click.command(cls=common.Command)
@click.option(
    "--data",
    type=common.PATH,
    required=True,
    help="A folder or zip file of many pictures, or of folders of them.",
)
@click.option("--from", "start", help="A base to go on from. It decides the architecture.")
@click.option("--out", type=common.FOLDER, required=True, help="The new base's folder.")
@common.overwrite_option
@common.json_option
def pretrain(as_json: bool, **options: Any) -> None:
    """Train a base.

    The same command resumes an interrupted run, and with more --steps, extends a finished one.

    \b
    Examples:
      leftmod pretrain --data faces/ --out my-base --steps 20000
      leftmod pretrain --data dogs.zip --out dogs --from my-base --flip
      leftmod pretrain --data faces/ --out my-ldm --arch ldm
    """
    out = leftmod.pretrain(**options)
    source = f"./{out}" if str(out) in BASES else str(out)
    following = shlex.join(["leftmod-train", "--task", "sketches", "--base", source])
    common.report(
        as_json,
        {"base": out, "runs": out / "runs", "next": following},
        f"Base:    {out}\nSamples: {out / 'runs'}\nNext:    {following}",
    )


pretrain.params += common.options_from(PretrainSettings)
