"""Pixels that wait on disk while an answer is made, so that memory holds one picture at a time."""

import io
import weakref
from collections.abc import Iterator
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import IO

import numpy as np
from PIL import Image

from hopmix.models.files.photos import Photo
from hopmix.worker.protocol import RawFrame

IN_MEMORY_BYTES = 1 << 20
ROWS = 128
"""Copied at a time, so that a large picture is never in memory twice."""


def _temporary_file(owner: object) -> IO[bytes]:
    file = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 it is closed with its owner
    weakref.finalize(owner, file.close)
    return file


class FrameSpool:
    """A job's frames, in order."""

    def __init__(self) -> None:
        self.file = _temporary_file(self)
        self.frames: list[RawFrame] = []
        """Without their pixels."""

    def add(self, frame: RawFrame) -> None:
        self.file.seek(0, io.SEEK_END)
        np.save(self.file, frame.values)
        self.frames.append(replace(frame, values=np.empty(0)))

    def __iter__(self) -> Iterator[RawFrame]:
        self.file.seek(0)
        return (replace(frame, values=np.load(self.file)) for frame in self.frames)


class PhotoSpool:
    """A decoded photo, of which each frame takes a fresh copy to draw on."""

    def __init__(self, photo: Photo) -> None:
        self.file, self.original = _temporary_file(self), photo.original
        self.modes = [image.mode for image in (photo.image, photo.alpha) if image]
        width, height = photo.original
        for image in filter(None, [photo.image, photo.alpha]):
            for top in range(0, height, ROWS):
                self.file.write(image.crop((0, top, width, min(height, top + ROWS))).tobytes())

    def copy(self) -> Photo:
        self.file.seek(0)
        image, *alpha = map(self._read, self.modes)
        return Photo(image, alpha[0] if alpha else None, self.original)

    def _read(self, mode: str) -> Image.Image:
        image, (width, height) = Image.new(mode, self.original, None), self.original
        for top in range(0, height, ROWS):
            rows = min(ROWS, height - top)
            data = self.file.read(rows * width * len(mode))
            image.paste(Image.frombytes(mode, (width, rows), data), (0, top))
        return image
