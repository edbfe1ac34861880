"""What every type of modality does: read, resize, show and score its maps. None needs torch."""

from abc import abstractmethod
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.files.preview import Legend, with_legend
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map
from hopmix.models.schema import Schema

Facts = dict[str, float]
"""What was assumed and found in reading a map, which an answer echoes."""
Totals = NDArray[np.float64]
"""Sums over pixels. Those of several maps can be added up, and scored as one."""


class BaseModality(Schema):
    @abstractmethod
    def read(self, file: IO[bytes]) -> Map:
        """A file of a training or test set."""

    @abstractmethod
    def read_upload(
        self, file: IO[bytes], max_pixels: int, units_per_meter: float | None = None
    ) -> tuple[Map, Facts]:
        """A file to translate, which is also checked against what the model knows."""

    def known(self, values: Map) -> NDArray[np.bool]:
        """H×W: false at holes and unlabelled pixels."""
        return np.ones(values.shape[:2], bool)

    @abstractmethod
    def resize(self, values: Map, size: Size) -> Map: ...

    @abstractmethod
    def unlikeness(self, a: Map, b: Map) -> NDArray[np.float32]:
        """A squared difference between pixels, which is 1 at the threshold of an edge."""

    @abstractmethod
    def restore(self, answer: Map, guide: Map, source: "BaseModality") -> Map:
        """A network's coarse h×w×C answer as a map of the size of `guide`, its `source` input."""

    @abstractmethod
    def to_image(self, values: Map) -> Image.Image:
        """What a PNG holds without loss."""

    def to_picture(self, values: Map) -> Image.Image:
        """In RGB, for the eye."""
        return self.to_image(values).convert("RGB")

    def legend(self, values: Map) -> Legend:
        return []

    def preview(self, values: Map) -> Image.Image:
        return with_legend(self.to_picture(values), self.legend(values))

    def summary(self, values: Map, answer: Map) -> dict[str, Any]:
        """Fields for a JSON response, from the map and the network's own `answer`."""
        return {}

    @abstractmethod
    def totals(self, predicted: Map, truth: Map) -> Totals:
        """Unlabelled pixels and holes in the truth are left out."""

    @abstractmethod
    def scores(self, totals: Totals) -> dict[str, float]: ...

    def class_scores(self, totals: Totals) -> dict[str, float]:
        return {}

    @abstractmethod
    def merit(self, totals: Totals) -> float:
        """The main score, on a scale of about 0 to 1."""
