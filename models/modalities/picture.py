"""Maps that are pictures, such as photos."""

import math
from typing import IO, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.files.open import MAX_PIXELS
from hopmix.models.files.photos import read_photo
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map, resize_band, size_of
from hopmix.models.modalities.base import BaseModality, Facts, Totals

EDGE = 24
"""A difference in levels at which two pixels stop counting as one surface."""


class Picture(BaseModality):
    """A photo: grey, its red and green channels, or RGB."""

    type: Literal["image"] = "image"
    channels: Literal[1, 2, 3] = 3
    indices: bool = False
    """Whether its decoder unpools like the others, and not with transposed convolutions."""

    def read(self, file: IO[bytes]) -> Map:
        return self.read_upload(file, MAX_PIXELS)[0]

    def read_upload(
        self, file: IO[bytes], max_pixels: int, units_per_meter: float | None = None
    ) -> tuple[Map, Facts]:
        image = read_photo(file, max_pixels=max_pixels).image
        pixels = np.atleast_3d(np.asarray(image.convert("L") if self.channels == 1 else image))
        return pixels[..., : self.channels], {}

    def resize(self, values: Map, size: Size) -> Map:
        bands = np.moveaxis(values, 2, 0)
        return np.stack([resize_band(band, size, Image.Resampling.BICUBIC) for band in bands], 2)

    def unlikeness(self, a: Map, b: Map) -> NDArray[np.float32]:
        a, b = (np.moveaxis(values, -1, 0).astype(np.float32, "C") / EDGE for values in (a, b))
        gap: NDArray[np.float32] = np.square(a - b).sum(0)
        return gap

    def restore(self, answer: Map, guide: Map, source: BaseModality) -> Map:
        return self.resize(answer, size_of(guide))

    def to_image(self, values: Map) -> Image.Image:
        if self.channels == 1:
            return Image.fromarray(values[..., 0]).convert("RGB")
        return Image.fromarray(np.pad(values, [(0, 0), (0, 0), (0, 3 - self.channels)]))

    def totals(self, predicted: Map, truth: Map) -> Totals:
        """The values, and their squared error."""
        return np.array([truth.size, np.square(predicted.astype(np.float64) - truth).sum()])

    def scores(self, totals: Totals) -> dict[str, float]:
        return {"rmse": math.sqrt(totals[1] / max(1, totals[0]))}

    def merit(self, totals: Totals) -> float:
        return 1 - self.scores(totals)["rmse"] / 64
