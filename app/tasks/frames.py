"""A chain's raw frames as the pictures and files that its caller asked for."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Literal

import numpy as np
from PIL import Image

from hopmix.app.tasks.formats import CHAIN_FORMATS, ChainFormat
from hopmix.app.tasks.options import ChainFormatName
from hopmix.app.tasks.search import Choice
from hopmix.app.tasks.spool import PhotoSpool
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.files.photos import Box, Encoding, Photo, encode, off_white, read_photo
from hopmix.models.files.png import write_png
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.blend import blend_in
from hopmix.models.ganhopper.framing import read_square
from hopmix.models.ganhopper.full_size import carry_back
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Hops, Inputs, RawFrame

Read = Callable[..., Photo]
"""`read_photo`, or a function that calls it elsewhere."""


class ChainOutputSpec(Schema):
    """All that any process needs, apart from the upload, to show a job's frames."""

    kind: Literal["chain"] = "chain"
    task: Hops
    to: str
    crop: Box | None
    choice: Choice | None = None
    """With `crop=auto`, in place of `crop`."""
    full: bool
    size: Size
    """The size of a frame as the caller gets it."""
    format: ChainFormatName
    encoding: Encoding
    window: Window | None
    transparent: bool

    @property
    def chain_format(self) -> ChainFormat:
        return CHAIN_FORMATS[self.format]

    @property
    def needs_upload(self) -> bool:
        return self.full or self.transparent or self.chain_format.joined

    @property
    def frame_bytes(self) -> int:
        return 3 * self.task.size[0] * self.task.size[1]

    @property
    def spooled_bytes(self) -> int:
        """The disk that its decoded photo takes between one frame and the next."""
        several = self.task.hops > 1 and not self.chain_format.only_last
        kept = self.full and (several or self.chain_format.joined)
        return (3 + self.transparent) * self.size[0] * self.size[1] if kept else 0

    @property
    def media_type(self) -> str:
        """The media type of one frame."""
        return f"image/{self.encoding}"

    @property
    def headers(self) -> dict[str, str]:
        return {"X-Digest": self.task.digest}

    def start_fields(self) -> dict[str, Any]:
        task, (width, height) = self.task, self.size
        found = self.choice.model_dump(mode="json", include={"subjects"}) if self.choice else {}
        return {
            "model": task.model,
            "digest": task.digest,
            "to": self.to,
            "hops": None if task.auto else task.hops,
            "width": width,
            "height": height,
            **found,
        }

    def reopen(self, file: IO[bytes], max_pixels: int, read: Read = read_photo) -> "PreparedChain":
        """For a replay, from the upload that the job has kept."""
        photo = None
        if self.needs_upload:
            read = partial(read, file, window=self.window, max_pixels=max_pixels)
            if self.choice:
                photo = read_square(read, self.choice.square, self.choice.bounds, self.task.size[0])
            else:
                photo = read(fit=partial(_fixed, self.task.size), crop=self.crop)
        return PreparedChain(self, file, photo)


@dataclass
class PreparedChain:
    spec: ChainOutputSpec
    file: IO[bytes]
    photo: Photo | None
    """At the working size. A replay has it only if its frames need it."""
    _whole: PhotoSpool | None = None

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
                blend_in(whole.image, spec.choice.square, before, after)
            else:
                carry_back(whole.image, spec.crop or (0, 0, *spec.size), before, after)
            after, alpha = whole.image, whole.alpha
        if alpha and not opaque:
            after.putalpha(alpha)
        return after

    def _whole_photo(self, on_white: bool) -> Photo:
        if self._whole:
            return self._whole.copy()
        photo = read_photo(self.file, window=self.spec.window, on_white=on_white)
        if self.spec.spooled_bytes:
            self._whole = PhotoSpool(photo)
        return photo

    def body(self, frame: RawFrame) -> bytes:
        """One frame as a file."""
        spec = self.spec
        if spec.encoding == "png" and not (spec.full or spec.transparent):
            return write_png(frame.values)
        return encode(self.picture(frame), spec.encoding)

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
        yield self.prepared.picture(None)
        yield from map(self.prepared.picture, self.frames)

    def files(self) -> Iterator[tuple[int, bytes]]:
        return ((frame.hop, self.prepared.body(frame)) for frame in self.frames)


def _fixed(size: Size, _: Size) -> Size:
    return size
