"""A chain's raw frames as the pictures and files that its caller asked for."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Self

import numpy as np
from PIL import Image

from hopmix.app.tasks.output_spec import ChainOutputSpec
from hopmix.app.tasks.spool import PhotoSpool
from hopmix.models.files.photos import Encoding, Photo, encode, off_white, read_photo
from hopmix.models.files.png import write_png
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.blend import blend_in
from hopmix.models.ganhopper.framing import read_square
from hopmix.models.ganhopper.full_size import carry_back
from hopmix.worker.protocol import Inputs, RawFrame

Read = Callable[..., Photo]
"""`read_photo`, or a function that calls it elsewhere."""


@dataclass
class PreparedChain:
    spec: ChainOutputSpec
    file: IO[bytes]
    photo: Photo | None
    """At the working size. A replay has it only if its frames need it."""
    _whole: PhotoSpool | None = None

    @classmethod
    def reopen(cls, spec: ChainOutputSpec, file: IO[bytes], read: Read) -> Self:
        """For a replay, from the upload that the job has kept."""
        photo, read = None, partial(read, file, window=spec.window)
        if spec.needs_upload and spec.choice:
            photo = read_square(read, spec.choice.square, spec.choice.bounds, spec.task.size[0])
        elif spec.needs_upload:
            photo = read(fit=partial(fixed_size, spec.task.size), crop=spec.crop)
        return cls(spec, file, photo)

    @property
    def reads_later(self) -> bool:
        """Whether `file` must stay open until the answer is made."""
        return self.spec.full

    @property
    def inputs(self) -> Inputs:
        assert self.photo
        return {"image": np.asarray(self.photo.image)}

    def picture(self, frame: RawFrame | None) -> Image.Image:
        """`frame` as the caller wants it or, for None, the input."""
        spec, photo = self.spec, self.photo
        if not photo:
            assert frame
            return Image.fromarray(frame.values)
        before, alpha = photo.image, photo.alpha
        after = Image.fromarray(frame.values) if frame else before.copy()
        if not (opaque := spec.encoding == "jpeg" or spec.chain_format.opaque):
            before, after = off_white(photo, before), off_white(photo, after)
        if spec.full:
            whole = self._whole_photo(opaque)
            if spec.choice:
                square = spec.choice.square.scaled(max(spec.size) / max(spec.original))
                blend_in(whole.image, square, before, after)
            else:
                carry_back(whole.image, spec.place, before, after)
            after, alpha = whole.image, whole.alpha
        if alpha and not opaque:
            after.putalpha(alpha)
        return after

    def _whole_photo(self, on_white: bool) -> Photo:
        if self._whole:
            return self._whole.copy()
        fit = partial(fixed_size, self.spec.size)
        photo = read_photo(self.file, fit, window=self.spec.window, on_white=on_white)
        if self.spec.spooled_bytes:
            self._whole = PhotoSpool(photo)
        return photo

    def body(self, frame: RawFrame) -> bytes:
        """One frame as a file."""
        spec = self.spec
        if spec.encoding == "png" and not (spec.full or spec.transparent):
            return write_png(frame.values)
        return encode(self.picture(frame), spec.encoding, spec.geo_tags)

    def write(self, frames: Iterable[RawFrame]) -> Iterator[bytes]:
        """The parts of the one file that was asked for."""
        write = self.spec.chain_format.write
        assert write
        return iter(write(_Frames(self, frames)))


@dataclass(frozen=True)
class _Frames:
    prepared: PreparedChain
    frames: Iterable[RawFrame]

    @property
    def encoding(self) -> Encoding:
        return self.prepared.spec.encoding

    def pictures(self) -> Iterator[Image.Image]:
        for frame in chain([None], self.frames):
            picture = self.prepared.picture(frame)
            yield picture.resize(self.prepared.spec.size, Image.Resampling.BICUBIC)

    def files(self) -> Iterator[tuple[int, bytes]]:
        return ((frame.hop, self.prepared.body(frame)) for frame in self.frames)


def fixed_size(size: Size, _: Size) -> Size:
    return size
