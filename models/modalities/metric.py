"""Maps of lengths, such as depth."""

import math
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import PositiveFloat

from hopmix.models.files.depth import check_depth, depth_image, read_depth
from hopmix.models.files.preview import Legend
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map, resize_band, size_of
from hopmix.models.mixmatch.upsample import blocks, extremes
from hopmix.models.modalities.base import BaseModality, Facts, Totals

EDGE = 0.03
"""A difference in log depth at which two pixels stop counting as one surface."""
NEAR_TO_FAR = np.array(
    [(253, 231, 140), (240, 130, 60), (180, 50, 110), (70, 30, 130), (15, 15, 60)]
)


class Metric(BaseModality):
    """A length for each pixel, in metres. With a field of view, it is depth along the axis."""

    type: Literal["metric"] = "metric"
    units_per_meter: PositiveFloat | None = None
    """The unit of the training files, if not millimetres for integers and metres for floats."""
    span: tuple[PositiveFloat, PositiveFloat] | None = None
    """The 1st and 99th percentiles of the training data, which training fills in."""

    @property
    def channels(self) -> int:
        return 1

    def read(self, file: IO[bytes]) -> Map:
        return read_depth(file, self.units_per_meter, span=self.span)[0]

    def read_upload(
        self, file: IO[bytes], max_pixels: int, units_per_meter: float | None = None
    ) -> tuple[Map, Facts]:
        depth, units = read_depth(file, units_per_meter, max_pixels, self.span)
        median = check_depth(depth, self.span, units, stated=bool(units_per_meter))
        return depth, {"units_per_meter": units, "median_depth": round(median, 3)}

    def known(self, values: Map) -> NDArray[np.bool]:
        return values > 0

    def resize(self, values: Map, size: Size) -> Map:
        """The mean of what was measured, so that a hole does not pull its rim toward the camera."""
        total = resize_band(values, size, Image.Resampling.BOX)
        if values.min() > 0:
            return total.copy()
        share = resize_band((values > 0).astype(np.float32), size, Image.Resampling.BOX)
        return np.divide(total, share, out=np.zeros_like(total), where=share > 0)

    def unlikeness(self, a: Map, b: Map) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            gap: Map = np.log(a) / EDGE - np.log(b) / EDGE
        if not (a.all() and b.all()):
            np.putmask(gap, ~np.isfinite(gap), 1)  # a hole says nothing either way
        gap *= gap
        return gap

    def restore(self, answer: Map, guide: Map, source: BaseModality) -> Map:
        depth = np.array(resize_band(answer[..., 0], size_of(guide), Image.Resampling.BILINEAR))
        low, high = extremes(answer[..., 0])
        for at, weights, values in blocks(answer, guide, source, high > low * (1 + EDGE)):
            depth.reshape(-1)[at] = (values @ weights)[:, 0] / weights.sum(1)
        return depth

    def to_image(self, values: Map) -> Image.Image:
        return depth_image(values)

    @property
    def _scale(self) -> tuple[float, float]:
        near, far = self.span or (0.5, 10)
        return near, max(far, 1.1 * near)

    def to_picture(self, values: Map) -> Image.Image:
        """Coloured on the model's own scale, so that pictures can be compared."""
        near, far = np.log(self._scale, dtype=np.float32)
        along = (np.log(np.maximum(values, 1e-6)) - near) / (far - near)
        shades = np.where(values > 0, 1 + (254 * along.clip(0, 1)).astype(np.uint8), 0)
        stops = np.linspace(1, 255, len(NEAR_TO_FAR))
        palette = np.stack([np.interp(range(256), stops, c, left=0) for c in NEAR_TO_FAR.T], 1)
        image = Image.fromarray(shades)
        image.putpalette(palette.astype(np.uint8).tobytes())
        return image.convert("RGB")

    def legend(self, values: Map) -> Legend:
        metres = np.geomspace(*self._scale, 7, dtype=np.float32)
        colours = np.asarray(self.to_picture(metres[None]))[0].tolist()
        return [(f"{m:.1f} m", tuple(colour)) for m, colour in zip(metres, colours, strict=True)]

    def summary(self, values: Map, answer: Map) -> dict[str, Any]:
        spread = np.quantile(answer, [0, 0.5, 1]).astype(float).round(3).tolist()
        return {"metres": dict(zip(("min", "median", "max"), spread, strict=True))}

    def totals(self, predicted: Map, truth: Map) -> Totals:
        """The pixels, those within a factor 1.25 of the truth, and the squared error."""
        predicted, truth = predicted[truth > 0].astype(np.float64), truth[truth > 0]
        close = (predicted < 1.25 * truth) & (truth < 1.25 * predicted)
        return np.array([truth.size, close.sum(), np.square(predicted - truth).sum()])

    def scores(self, totals: Totals) -> dict[str, float]:
        close, squared_error = (totals[1:] / max(1, totals[0])).tolist()
        return {"delta1": close, "rmse": math.sqrt(squared_error)}

    def merit(self, totals: Totals) -> float:
        return self.scores(totals)["delta1"]
