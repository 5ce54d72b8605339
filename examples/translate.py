"""Redraw ten avatars in a look that FUNIT never saw, from a few pictures of that look."""

import click
import torch

import funit
import leftmod
from funit.builtin import CONTENT, LOOKS
from leftmod.grids import grid


@click.command(help=__doc__)
@click.option("--like", default=str(LOOKS["turban"]), help="A folder of pictures of the look.")
def main(like: str) -> None:
    translator = funit.load("avatars")
    content, shots = (leftmod.load_images(folder, 64) / 127.5 - 1 for folder in (CONTENT, like))
    with torch.no_grad():
        translated = translator(content, shots)
    grid({"content": content, "shots": shots, "translated": translated}).save("translated.png")
    print("Wrote translated.png")


if __name__ == "__main__":
    main()
