"""Many images as one picture."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from leftmod.images import to_picture

CAPTION_HEIGHT = 24


def grid(blocks: Mapping[str, Tensor], columns: int = 10) -> Image.Image:
    """Stack captioned blocks of images [n, 3, h, w] in [-1, 1], each `columns` wide."""
    height, width = next(iter(blocks.values())).shape[2:]
    columns = min(columns, max(map(len, blocks.values())))
    strip = CAPTION_HEIGHT if any(blocks) else 0
    heights = [strip + -(-len(images) // columns) * height for images in blocks.values()]
    sheet = Image.new("RGB", (columns * width, sum(heights)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    top = 0
    for (caption, images), block_height in zip(blocks.items(), heights, strict=True):
        pen.text((4, top + 5), caption, fill="#444444", font=font)
        for index, image in enumerate(images):
            row, column = divmod(index, columns)
            sheet.paste(to_picture(image), (column * width, top + strip + row * height))
        top += block_height
    return sheet
