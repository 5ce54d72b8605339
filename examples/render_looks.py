"""Render the CC0 avatars behind the built-in translator: one folder for each look.

    python examples/render_looks.py classes seen data/looks/seen
    python examples/render_looks.py classes unseen data/looks/unseen --classes 24 --count 180
    python examples/render_looks.py samples funit/builtin

A look is a hair style, and the colours of hair, skin and clothes. A picture's name gives its pose
and expression, so the same name in two folders is a true translation.
Needs `pip install ".[avatars]"`.
"""

import colorsys
import itertools
import random
from collections.abc import Iterable
from pathlib import Path

import click
from PIL import Image, ImageColor
from render_avatars import Traits, definition, render
from tqdm import trange

STYLE = "open-peeps"
FACINGS = {"right": "none", "left": "horizontal"}
TILTS = {"anticlockwise": -12, "level": 0, "clockwise": 12}
PROPS = ("accessories", "facialHair", "mask")
SAMPLE_LOOKS = {
    "afro": {"head": "afro"},
    "bun": {"head": "grayBun", "headContrast": "#f59797"},
    "mohawk": {"head": "mohawk2", "headContrast": "#c93305"},
    "turban": {"head": "turban"},
    # Like no look in training, so there is something to sharpen.
    "martian": {"head": "bantuKnots", "skin": "#8fdc6a"},
}


def variants(component: str) -> list[str]:
    return sorted(definition(STYLE)["components"][component]["variants"])


def poses() -> list[str]:
    return ["-".join(each) for each in itertools.product(FACINGS, TILTS, variants("expression"))]


def look(rng: random.Random) -> Traits:
    """Skin and clothes take any shade, so no two looks are the same."""
    colours = definition(STYLE)["colors"]
    lighter, darker = rng.choice(list(itertools.pairwise(colours["skin"]["values"])))
    mix = rng.random()
    shades = zip(ImageColor.getrgb(lighter), ImageColor.getrgb(darker), strict=True)
    clothes = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.25, 0.75), rng.uniform(170, 255))
    return {
        "head": rng.choice(variants("head")),
        "headContrast": rng.choice(colours["headContrast"]["values"]),
        "skin": _hex(a + mix * (b - a) for a, b in shades),
        "clothing": _hex(clothes),
        **dict.fromkeys(PROPS, ""),
    }


def draw(traits: Traits, pose: str, size: int = 64) -> Image.Image:
    facing, tilt, expression = pose.split("-")
    traits = traits | {"expression": expression}
    return render(STYLE, f"{traits}{pose}", traits, size, flip=FACINGS[facing], rotate=TILTS[tilt])


def _hex(levels: Iterable[float]) -> str:
    return "#" + bytes(map(round, levels)).hex()


def write(folder: Path, traits: Traits, chosen: Iterable[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for pose in chosen:
        draw(traits, pose).save(folder / f"{pose}.png", optimize=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("classes")
@click.argument("split")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--classes", default=1000, show_default=True)
@click.option("--count", default=24, show_default=True, help="Pictures of each, of 180 poses.")
@click.option(
    "--props", is_flag=True, help="Add glasses, beards and masks, at the style's own odds."
)
def many(split: str, out: Path, classes: int, count: int, props: bool) -> None:
    """Random looks. They follow from the name of the split."""
    for number in trange(classes, disable=None):
        rng = random.Random(f"looks/{split}/{number}")
        traits = {name: each for name, each in look(rng).items() if not (props and name in PROPS)}
        write(out / f"{split}-{number:04}-{traits['head']}", traits, rng.sample(poses(), count))


@main.command()
@click.argument("out", type=click.Path(path_type=Path))
def samples(out: Path) -> None:
    """The content pictures and the looks that ship with the translator."""
    rng = random.Random("looks/samples")
    for pose in rng.sample(poses(), 10):
        write(out / "content", look(rng), [pose])
    for name, traits in SAMPLE_LOOKS.items():
        write(out / "looks" / name, look(rng) | traits, rng.sample(poses(), 10))


if __name__ == "__main__":
    main()
