"""`leftmod export`."""

from pathlib import Path
from typing import Any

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
    help="rosinality, diffusers, onnx or lora. [default: what the suffix names, or the base's own]",
)
@click.option("--rank", type=int, help="Of a LoRA. [default: the least that keeps the effect]")
@tasks.prompt_options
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
    **options: Any,
) -> None:
    """Write a model with its tasks baked in, which runs without leftmod.

    Example: leftmod export --task sketches --out sketches.onnx
    """
    generator = tasks.blended_generator(arguments, base, AdapterStore(store))
    leftmod.export(generator, out, format, overwrite=overwrite, **options)
    result, text = {}, f"Model: {out}"
    if format == "lora" or (format is None and out.suffix == ".safetensors"):
        from safetensors import safe_open

        with safe_open(out, "pt") as file:
            rank, missed = int(file.metadata()["rank"]), float(file.metadata()["missed"])
        result = {"rank": rank, "missed": missed}
        text += f"\nAt rank {rank}, it misses {missed:.1%} of the task's effect on the denoiser."
    common.report(as_json, {"model": out, **result}, text)
