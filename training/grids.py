"""Image grids of results, for visual inspection."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from hopmix.models.tensors import as_rgb, to_bytes

TITLE_HEIGHT = 14


def hop_grid(chains: Sequence[Sequence[Tensor]]) -> Image.Image:
    """Chains side by side: a row for each image, a column for each frame (N×C×H×W)."""
    rows = min(len(chain[0]) for chain in chains)
    strips = torch.cat([as_rgb(frame[:rows]) for chain in chains for frame in chain], dim=3)
    return Image.fromarray(to_bytes(strips).flatten(0, 1).cpu().numpy())


def map_grid(rows: Sequence[Sequence[tuple[str, Image.Image]]]) -> Image.Image:
    """Rows of titled pictures, each at the first one's size, under the first row's titles."""
    width, height = rows[0][0][1].size
    grid = Image.new("RGB", (width * len(rows[0]), TITLE_HEIGHT + height * len(rows)), "white")
    for x, (title, _) in enumerate(rows[0]):
        ImageDraw.Draw(grid).text((x * width + 2, 1), title, "black")
    for y, row in enumerate(rows):
        for x, (_, image) in enumerate(row):
            cell = image.resize((width, height), Image.Resampling.NEAREST)
            grid.paste(cell, (x * width, TITLE_HEIGHT + y * height))
    return grid
