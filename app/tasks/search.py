"""Subject detection, which runs before the translation when `crop=auto`."""

from dataclasses import dataclass
from typing import IO, Literal

import numpy as np

from hopmix.models.card import Landmarks
from hopmix.models.errors import InputError
from hopmix.models.files.photos import Box, Photo
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper import subjects
from hopmix.models.ganhopper.framing import Square
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Inputs, RawFrame, Search

NO_SUBJECT = "found no subject"


class Found(Schema):
    """A detected subject, as the API reports it."""

    box: Box
    """Left, top, width and height, in pixels of the upright upload."""
    score: float
    corners: tuple[tuple[float, float], ...]
    """The corners of the rotated crop, clockwise from its top left. They may lie off the image."""


class Choice(Schema):
    """The subjects of a photo, and the square around the one to translate."""

    subjects: tuple[Found, ...]
    square: Square
    bounds: Box
    """The bounding box of the square, clipped to the photo."""


class SearchOutputSpec(Schema):
    kind: Literal["search"] = "search"
    task: Search

    @property
    def needs_upload(self) -> bool:
        return False

    @property
    def frame_bytes(self) -> int:
        return subjects.to_array([]).nbytes


@dataclass(frozen=True)
class PreparedSearch:
    spec: SearchOutputSpec
    file: IO[bytes]
    photo: Photo
    landmarks: Landmarks
    number: int
    """Which subject to translate, counting from 1."""

    @property
    def inputs(self) -> Inputs:
        return {"image": np.asarray(self.photo.image)}

    def choose(self, answer: RawFrame) -> Choice:
        size: Size = self.photo.original
        found = [s.resized(self.photo.image.size, size) for s in subjects.from_array(answer.values)]
        if not found:
            raise InputError(
                f"{self.spec.task.model} {NO_SUBJECT} in the image: use crop=none for the "
                "whole picture, or crop=x,y,w,h for a part of it"
            )
        if self.number > len(found):
            raise InputError(f"subject: there is no subject {self.number} among {len(found)} found")
        squares = [Square.around(subject, self.landmarks) for subject in found]
        shown = (
            Found(
                box=square.box(size),
                score=round(subject.score, 3),
                corners=tuple((round(p.real, 1), round(p.imag, 1)) for p in square.corners),
            )
            for square, subject in zip(squares, found, strict=True)
        )
        square = squares[self.number - 1]
        return Choice(subjects=tuple(shown), square=square, bounds=square.bounds(size))
