"""Writing a model, with its active weights baked in, for other tools."""

from pathlib import Path

from torch import nn

from leftmod.adapters import bare, merge
from leftmod.backbones import backbone_of
from leftmod.utils.files import SCRATCH, replacing

_BY_SUFFIX = {
    ".onnx": "onnx",
    ".pt": "rosinality",
    ".pth": "rosinality",
    ".pkl": "pickle",
    ".safetensors": "safetensors",
}


def export(
    generator: nn.Module, out: str | Path, format: str | None = None, *, overwrite: bool = False
) -> Path:
    """Write the active task or blend as a plain model, which runs without leftmod.

    Args:
        generator: A generator, with or without adapters. It does not change.
        out: The file or folder to write.
        format: "rosinality", "diffusers" or "onnx". By default it follows from the suffix of `out`,
            or else from the base.
        overwrite: Whether to replace what is at `out`.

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
    if format not in backbone.writers:
        raise ValueError(
            f"The format {format!r} does not suit {backbone.name}. "
            f"Choose {' or '.join(backbone.writers)}, with --format or the suffix of --out."
        )
    occupied = {*out.iterdir()} - {*out.glob(SCRATCH)} if out.is_dir() else out.exists()
    if occupied and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite.")
    with replacing(out) as scratch:
        backbone.writers[format](merge(generator).cpu().float().eval(), scratch)
        if out.exists() and out.is_dir() != scratch.is_dir():
            kind = "folder" if scratch.is_dir() else "file"
            raise ValueError(
                f"The format {format!r} is a {kind}, and {out} is not. Pass another --out."
            )
    return out
