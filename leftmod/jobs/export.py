"""Writing a model, with its active weights baked in, for other tools."""

from pathlib import Path
from typing import Unpack

from torch import nn

from leftmod.adapters import bare, merge
from leftmod.backbones import backbone_of
from leftmod.formats.lora import write_lora
from leftmod.inference.sampling import PromptOptions
from leftmod.models.diffusion import Diffusion
from leftmod.models.text_to_image import TextToImage
from leftmod.utils.files import SCRATCH, replacing
from leftmod.utils.limits import MAX_RANK

_BY_SUFFIX = {
    ".onnx": "onnx",
    ".pt": "rosinality",
    ".pth": "rosinality",
    ".pkl": "pickle",
    ".safetensors": "lora",
}


def export(
    generator: nn.Module,
    out: str | Path,
    format: str | None = None,
    *,
    overwrite: bool = False,
    rank: int | None = None,
    **text: Unpack[PromptOptions],
) -> Path:
    """Write the active task or blend as a plain model, which runs without leftmod.

    Args:
        generator: A generator, with or without adapters. It does not change.
        out: The file or folder to write.
        format: "rosinality", "diffusers", "onnx", or for a diffusion base, "lora". By default it
            follows from the suffix of `out`, or else from the base.
        overwrite: Whether to replace what is at `out`.
        rank: A LoRA's rank. By default it is the least that keeps the task's effect. The file's
            metadata has the `rank`, and the share of the effect that is `missed`.
        **text: As in `generate`, for the samples on which a LoRA is fitted.

    Returns:
        The path `out`.

    Raises:
        FileExistsError: `out` exists, and `overwrite` is False.
        ValueError: The format cannot express this generator.

    Examples:
        >>> path = leftmod.export(generator, "sketches.pt")
    """
    out, generator = Path(out).expanduser(), bare(generator)
    backbone = backbone_of(generator)
    format = format or _BY_SUFFIX.get(out.suffix, next(iter(backbone.writers)))
    formats = [*backbone.writers, *["lora"] * isinstance(generator, Diffusion | TextToImage)]
    if format != "lora" and any(each is not None for each in (rank, *text.values())):
        raise ValueError("A rank and a prompt are for --format lora. Pass that, or leave them out.")
    if rank is not None and not 1 <= rank <= MAX_RANK:
        raise ValueError(f"The rank must be 1 to {MAX_RANK}, not {rank}.")
    if format not in formats:
        raise ValueError(
            f"The format {format!r} does not suit {backbone.name}. "
            f"Choose {' or '.join(formats)}, with --format or the suffix of --out."
        )
    occupied = {*out.iterdir()} - {*out.glob(SCRATCH)} if out.is_dir() else out.exists()
    if occupied and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite.")
    with replacing(out) as scratch:
        if format == "lora":
            write_lora(generator, scratch, rank, **text)
        else:
            backbone.writers[format](merge(generator).cpu().float().eval(), scratch)
        if out.exists() and out.is_dir() != scratch.is_dir():
            kind = "folder" if scratch.is_dir() else "file"
            raise ValueError(
                f"The format {format!r} is a {kind}, and {out} is not. Pass another --out."
            )
    return out
