"""Render the CC0 avatars behind the built-in base and tasks.

    python examples/render_avatars.py base data/portraits
    python examples/render_avatars.py shots leftmod/builtin/tasks
    python examples/render_avatars.py held-out data/held-out

Needs `pip install ".[avatars]"`. Every picture follows from its set's name and its number, so
the sets are repeatable, and the held-out pictures are drawn apart from the shots.
"""

import csv
import io
import json
import random
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import click
import resvg_py
from dicebear import Avatar, Style
from PIL import Image
from tqdm import trange

Traits = dict[str, str]
WHITE = "#ffffff"


@cache
def definition(style: str) -> dict[str, Any]:
    """Return a DiceBear style's definition, provided that it is in the public domain."""
    found: dict[str, Any] = json.loads((files("dicebear_styles") / f"{style}.json").read_bytes())
    licence = found["meta"]["license"]["name"]
    if not licence.startswith("CC0"):
        raise ValueError(f"The style {style!r} is under {licence}. Choose a CC0 style.")
    return found


@cache
def compiled(style: str) -> Style:
    return Style(definition(style))


def render(style: str, seed: str, traits: Traits, size: int, **pose: Any) -> Image.Image:
    """Draw one avatar. A trait is a colour or a component's variant; "" leaves a component out."""
    options: dict[str, Any] = {"seed": seed, **pose}
    for name, value in traits.items():
        if value.startswith("#"):
            options[f"{name}Color"] = [value]
        elif value:
            options |= {f"{name}Variant": [value], f"{name}Probability": 100}
        else:
            options[f"{name}Probability"] = 0
    svg = Avatar(compiled(style), options).to_string()
    png = resvg_py.svg_to_bytes(
        svg, width=size, height=size, background=WHITE, skip_system_fonts=True
    )
    return Image.open(io.BytesIO(png)).convert("RGB")


def portrait(rng: random.Random) -> Traits:
    """Choose one figure of the base's domain, where nobody wears sunglasses or a mask."""
    peeps = definition("open-peeps")
    variants = {name: sorted(part["variants"]) for name, part in peeps["components"].items()}
    glasses = [name for name in variants["accessories"] if name.startswith("glasses")]
    return {
        "head": rng.choice(variants["head"]),
        "expression": rng.choice(variants["expression"]),
        "accessories": rng.choice(glasses) if rng.random() < 0.15 else "",
        "facialHair": rng.choice(variants["facialHair"]) if rng.random() < 0.1 else "",
        "mask": "",
        **{
            name: rng.choice(peeps["colors"][name]["values"])
            for name in ("skin", "clothing", "headContrast")
        },
    }


def sketch(rng: random.Random) -> Traits:
    return portrait(rng) | {"skin": WHITE, "clothing": WHITE, "headContrast": WHITE}


def with_sunglasses(rng: random.Random) -> Traits:
    return portrait(rng) | {"accessories": rng.choice(["sunglasses", "sunglasses2"])}


def martian(rng: random.Random) -> Traits:
    skin = rng.choice(["#8fdc6a", "#6fcf7f", "#a8e05f"])
    return portrait(rng) | {"skin": skin, "ink": "#2a1a5e", "background": "#f2a477"}


def neon(rng: random.Random) -> Traits:
    night = dict.fromkeys(("skin", "headContrast", "background"), "#120d2e")
    return portrait(rng) | night | {"ink": "#4df3ff", "clothing": "#c4249c"}


TASKS: dict[str, tuple[str, Callable[[random.Random], Traits]]] = {
    "sketches": ("open-peeps", sketch),
    "sunglasses": ("open-peeps", with_sunglasses),
    "martians": ("open-peeps", martian),
    "neon": ("open-peeps", neon),
    "manga": ("lorelei", lambda _: {}),
}


def render_tasks(out: Path, split: str, count: int, size: int) -> None:
    for task, (style, choose) in TASKS.items():
        (out / task).mkdir(parents=True, exist_ok=True)
        for number in trange(count, desc=task, disable=None):
            seed = f"{task}/{split}/{number}"
            image = render(style, seed, choose(random.Random(seed)), size)
            image.save(out / task / f"{number:0{len(str(count))}}.png", optimize=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--count", default=30_000, show_default=True)
@click.option("--size", default=64, show_default=True)
def base(out: Path, count: int, size: int) -> None:
    """The base's training set, with each picture's traits in traits.csv."""
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in trange(count, disable=None):
        seed, name = f"portraits/{number}", f"{number:06}.png"
        traits = portrait(random.Random(seed))
        render("open-peeps", seed, traits, size).save(out / name)
        rows.append({"file_name": name, **traits})
    with (out / "traits.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@main.command()
@click.argument("out", type=click.Path(path_type=Path))
def shots(out: Path) -> None:
    """The ten pictures of each built-in task."""
    render_tasks(out, "shots", count=10, size=256)


@main.command("held-out")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--count", default=1000, show_default=True)
def held_out(out: Path, count: int) -> None:
    """More pictures of each task, to score against."""
    render_tasks(out, "held-out", count, size=256)


if __name__ == "__main__":
    main()
