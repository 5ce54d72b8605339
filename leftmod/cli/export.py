"""`leftmod export`."""

from pathlib import Path

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.store import AdapterStore


@click.command(cls=common.Command)
@tasks.blend_option
@tasks.base_option
@click.option("--out", type=common.PATH, required=True, help="The file or folder to write.")
@click.option(
    "--format",
    help="rosinality, diffusers or onnx. [default: what the suffix names, or the base's own]",
)
@common.store_option
@common.overwrite_option
@common.json_option
def export(
    arguments: tuple[str, ...],
    base: str | None,
    out: Path,
    format: str | None,
    store: Path,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Write a model with its tasks baked in, which runs without leftmod.

    Example: leftmod export --task sketches --out sketches.onnx
    """
    generator = tasks.blended_generator(arguments, base, AdapterStore(store))
    leftmod.export(generator, out, format, overwrite=overwrite)
    common.report(as_json, {"model": out}, f"Model: {out}")
