"""The frames of a model that is not 8-bit RGB, in its own channels and units."""

from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Self

import numpy as np
from PIL import Image

from hopmix.app.tasks.frames import PreparedChain, Read, fixed_size
from hopmix.app.tasks.output_spec import ChainOutputSpec
from hopmix.models.files.bands import Bands, from_unit, read_bands, to_picture
from hopmix.models.files.photos import encode
from hopmix.models.files.png import write_png
from hopmix.models.files.resize import resize_band, size_of
from hopmix.models.files.tiff import write_tiff
from hopmix.worker.protocol import Inputs, RawFrame


@dataclass
class PreparedBands(PreparedChain):
    bands: Bands | None = None
    """At the working size, in place of `photo`."""

    @classmethod
    def reopen(cls, spec: ChainOutputSpec, file: IO[bytes], read: Read) -> Self:
        if not spec.needs_upload:
            return cls(spec, file, None)
        fit, channels = partial(fixed_size, spec.task.size), spec.source_format.channels
        bands = read_bands(file, channels, fit, window=spec.window, crop=spec.crop)
        return cls(spec, file, None, bands=bands)

    @property
    def inputs(self) -> Inputs:
        assert self.bands
        return {"image": self.bands.values}

    def picture(self, frame: RawFrame | None) -> Image.Image:
        return to_picture(self._drawn(frame).values)

    def body(self, frame: RawFrame) -> bytes:
        spec = self.spec
        if spec.encoding not in ("png", "tiff"):
            return encode(self.picture(frame), spec.encoding)
        drawn = self._drawn(frame)
        values = from_unit(drawn.values, spec.frame_format.type, spec.frame_window)
        if spec.encoding == "tiff":
            return write_tiff(values, drawn.alpha, spec.geo_tags)
        return write_png(values, drawn.alpha)

    def _drawn(self, frame: RawFrame | None) -> Bands:
        """`frame` at the size that the caller wants or, for None, the input."""
        spec, small = self.spec, self.bands
        if not small:
            assert frame
            return Bands(frame.values, None, spec.size)
        if not spec.full or (spec.original == spec.task.size == spec.size and not spec.crop):
            return replace(small, values=frame.values) if frame else small
        fit = partial(fixed_size, spec.size)
        whole = read_bands(self.file, spec.source_format.channels, fit, window=spec.window)
        if not frame:
            return whole
        if frame.values.shape != small.values.shape:  # it shares no band with its input
            return replace(whole, values=_resized(frame.values, spec.size))
        x, y, width, height = spec.place
        part = whole.values[y : y + height, x : x + width]
        (part + _resized(frame.values - small.values, size_of(part))).clip(-1, 1, out=part)
        return whole


def _resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    bands = np.moveaxis(values, 2, 0)
    return np.stack([resize_band(band, size, Image.Resampling.BICUBIC) for band in bands], 2)
