"""Many images as one picture."""

from collections.abc import Iterable, Mapping

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from leftmod.images import to_picture

CAPTION_HEIGHT = 24


def grid(blocks: Mapping[str, Tensor], columns: int = 10) -> Image.Image:
    """Lay out images as one picture, in captioned blocks.

    Args:
        blocks: For each caption, images [n, 3, h, w] in [-1, 1]. All have the same size.
        columns: The number of images in a row.

    Returns:
        The picture.

    Examples:
        >>> leftmod.grid({"sketches": leftmod.generate(generator, range(4))}).save("grid.png")
    """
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


def stacked(rows: Iterable[Tensor]) -> Image.Image:
    """Stack rows of images [n, 3, h, w] in [-1, 1], which may differ in size from row to row."""
    strips = [grid({"": images}, len(images)) for images in rows]
    size = max(strip.width for strip in strips), sum(strip.height for strip in strips)
    sheet, top = Image.new("RGB", size, "white"), 0
    for strip in strips:
        sheet.paste(strip, (0, top))
        top += strip.height
    return sheet
