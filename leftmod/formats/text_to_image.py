"""Text-to-image pipelines, as diffusers' folders and as single files. No code of theirs is run."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from leftmod.formats.source import Source
from leftmod.models.text_to_image import FAMILIES, TextToImage
from leftmod.utils.extras import optional
from leftmod.utils.files import DamagedError

INDEX_NAME = "model_index.json"
_LIBRARIES = ("diffusers", "transformers", "stable_diffusion")
# A weight that tells each family's single files, the more particular ones first.
_MARKS = {
    "model.diffusion_model.joint_blocks.": "StableDiffusion3Pipeline",
    "model.diffusion_model.label_emb.": "StableDiffusionXLPipeline",
    "model.diffusion_model.middle_block.1.transformer_blocks.": "StableDiffusionPipeline",
}


def family_of(source: Source) -> str | None:
    """Return the class of the pipeline that a folder or a file holds, if it is one of ours."""
    if source.path.suffix == ".safetensors" and source.path.is_file():
        keys = source.state()
        return next(
            (kind for mark, kind in _MARKS.items() if any(k.startswith(mark) for k in keys)), None
        )
    kind = source.json(INDEX_NAME).get("_class_name")
    return kind if isinstance(kind, str) and kind in FAMILIES else None


def read_text_to_image(source: Source) -> TextToImage:
    kind, path = getattr(optional("diffusers"), str(family_of(source))), source.path
    optional("transformers")
    for part, (library, name) in _parts(source).items():
        custom = (path / part / f"{library}.py").exists()
        if custom or library not in _LIBRARIES or re.match("Auto[A-Z]", name):
            raise ValueError(f"The {part} of {path} calls for code of its own, which is never run.")
    try:
        if path.is_file():  # It has no configs or tokenizers, so diffusers fetches those.
            return TextToImage(kind.from_single_file(str(path)))
        absent = {
            part: None for part, each in source.json(INDEX_NAME).items() if each == [None] * 2
        }
        return TextToImage(kind.from_pretrained(str(path), **absent))
    except Exception as error:  # Each part's library has errors of its own.
        if isinstance(error, MemoryError) or "leftmod.wrap" in str(error):
            raise
        raise DamagedError(
            f"diffusers cannot open {path} ({error}). Fetch it again, or load it yourself and "
            "pass the pipeline."
        ) from error


def files_of(source: Source, files: Sequence[str]) -> list[str]:
    """Choose among a repo's files each part's configs and weights, as safetensors if it can."""
    chosen = []
    for part in _parts(source):
        own = [name for name in files if name.rpartition("/")[0] == part]
        chosen += [name for name in own if re.search(r"/[^.]+\.(json|txt|model)$", name)]
        for suffix in ("safetensors", "bin"):
            if weights := [n for n in own if re.search(rf"/[^.]+\.{suffix}(\.index\.json)?$", n)]:
                chosen += weights
                break
    return chosen


def _parts(source: Source) -> dict[str, tuple[str, str]]:
    """Return each part's library and class."""
    entries = source.json(INDEX_NAME).items()
    listed = {part: each for part, each in entries if isinstance(each, list) and len(each) == 2}
    return {part: (str(a), str(b)) for part, (a, b) in listed.items() if a is not None}


def write_text_to_image(model: TextToImage, folder: Path) -> None:
    model.pipeline().save_pretrained(folder)
    for path in (folder / INDEX_NAME, *folder.glob("*/*config.json")):
        entries: dict[str, Any] = json.loads(path.read_bytes())
        for name in (
            "_name_or_path",
            "name_or_path",
        ):  # They name the folder that it was read from.
            entries.pop(name, None)
        path.write_text(json.dumps(entries, indent=1) + "\n", encoding="utf-8")
