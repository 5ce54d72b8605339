"""Remake the docs' pictures of the built-in translator, and of the one that saw no pairs.

python examples/remake_translations.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from remake_pictures import save
from torch import Tensor

import funit
from funit.builtin import CONTENT, LOOKS
from funit.networks import Translator
from leftmod.images import find_images, read_images, to_float

K = 5
UNPAIRED = Path(__file__).parents[1] / "benchmarks" / "bases" / "funit-unpaired"


def row(translator: Translator, look: str, k: int = K) -> Tensor:
    """Two of the shots, a gap, and the translations."""
    shots = find_images(LOOKS[look])[:k]
    drawn = torch.stack([*funit.translate(translator, CONTENT, shots)])
    shown = to_float(read_images([shots[0], shots[-1]], translator.resolution))
    return torch.cat([shown, torch.ones_like(drawn[:1]), drawn])


def main() -> None:
    translator = funit.load()
    content = to_float(read_images(find_images(CONTENT), translator.resolution))
    top = torch.cat([torch.ones_like(content[:3]), content])
    caption = f"two of {K} shots of a look that it never saw, and the content redrawn in that look"
    for name, model in {"funit": translator, "funit-unpaired": funit.load(UNPAIRED)}.items():
        rows = torch.cat([row(model, look) for look in LOOKS if look != "martian"])
        save(name, {"content": top, caption: rows}, len(top))

    before = row(translator, "martian", 10)
    with TemporaryDirectory() as store:
        after = row(funit.sharpen("martian", "martian", translator, store=store), "martian", 10)
    save("sharpen", {"content": top, "before": before, "after funit sharpen": after}, len(top))


if __name__ == "__main__":
    main()
