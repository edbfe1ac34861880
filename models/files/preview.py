"""A map's picture with a key to its colours."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

Legend = Sequence[tuple[str, tuple[int, int, int]]]
"""Names and their colours."""


def with_legend(image: Image.Image, legend: Legend) -> Image.Image:
    """The legend goes on the right."""
    if not legend:
        return image
    line = min(max(16, image.height // 24), 96)
    font = ImageFont.load_default(line * 0.7)
    width = image.width + 2 * line + int(max(font.getlength(name) for name, _ in legend))
    page = Image.new("RGB", (width, max(image.height, line * len(legend) + 4)), "white")
    page.paste(image)
    draw = ImageDraw.Draw(page)
    for row, (name, colour) in enumerate(legend):
        x, y = image.width + line // 3, 4 + row * line
        draw.rectangle((x, y, x + line - 4, y + line - 4), colour)
        draw.text((x + line, y - 1), name, "black", font)
    return page
