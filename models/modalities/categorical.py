"""Maps of classes, such as a segmentation."""

import colorsys
from typing import IO, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, model_validator

from hopmix.models.errors import InputError
from hopmix.models.files.labels import UNLABELLED, label_image, read_labels
from hopmix.models.files.preview import Legend
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map, resize_band, size_of
from hopmix.models.mixmatch.upsample import blocks, extremes
from hopmix.models.modalities.base import BaseModality, Facts, Totals

Level = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Level, Level, Level]


class Categorical(BaseModality):
    """A class for each pixel. A class's id is its place in `classes`."""

    type: Literal["categorical"] = "categorical"
    classes: tuple[str, ...] = Field((), max_length=UNLABELLED)
    colours: tuple[Colour, ...] = ()
    ignore: int | None = Field(None, ge=0)
    """An id that means unlabelled, as 255 always does. It is never predicted or scored."""

    @property
    def channels(self) -> int:
        return len(self.classes)

    @model_validator(mode="after")
    def _one_colour_a_class(self) -> Self:
        if self.colours and len({*self.colours}) != len(self.classes or self.colours):
            raise ValueError("each class needs a colour of its own")
        return self

    def read(self, file: IO[bytes]) -> Map:
        return read_labels(file, self.colours, self.ignore)

    def read_upload(
        self, file: IO[bytes], max_pixels: int, units_per_meter: float | None = None
    ) -> tuple[Map, Facts]:
        labels = read_labels(file, self.colours, self.ignore, max_pixels)
        if (labels == UNLABELLED).all():
            raise InputError(
                "the label map is all unlabelled: use the class ids that /models lists"
            )
        return labels, {}

    def known(self, values: Map) -> NDArray[np.bool]:
        return np.not_equal(values, UNLABELLED)

    def resize(self, values: Map, size: Size) -> Map:
        return resize_band(values, size, Image.Resampling.NEAREST)

    def unlikeness(self, a: Map, b: Map) -> NDArray[np.float32]:
        gap: NDArray[np.float32] = np.multiply(a != b, 30, dtype=np.float32)
        return gap

    def restore(self, answer: Map, guide: Map, source: BaseModality) -> Map:
        if not answer.any():
            return np.full(guide.shape[:2], UNLABELLED, np.uint8)
        answer = answer.astype(np.float32)
        coarse = answer.argmax(2).astype(np.uint8)
        labels = np.array(self.resize(coarse, size_of(guide)))
        low, high = extremes(coarse)
        rivals = np.unique(coarse)  # a class that wins no cell is not worth mixing
        for at, weights, chances in blocks(answer[..., rivals], guide, source, low != high):
            labels.reshape(-1)[at] = rivals[(weights.mT @ chances.mT).argmax(2)]
        return labels

    def to_image(self, values: Map) -> Image.Image:
        return label_image(values, self.colours)

    def legend(self, values: Map) -> Legend:
        present = np.unique(values[values != UNLABELLED]).tolist()
        return [(self.classes[index][:40], self.colours[index]) for index in present]

    def summary(self, values: Map, answer: Map) -> dict[str, Any]:
        """The classes present, largest first. Confidence is the mean probability where one won."""
        winners, counts, classes = answer.argmax(2), Image.fromarray(values).histogram(), []
        for index in sorted(
            np.flatnonzero(counts[:UNLABELLED]).tolist(), key=lambda index: -counts[index]
        ):
            won = answer[..., index][winners == index]
            confidence = won.mean(dtype=float) if won.size else answer[..., index].max()
            classes.append(
                {
                    "id": index,
                    "name": self.classes[index],
                    "colour": f"#{bytes(self.colours[index]).hex()}",
                    "share": counts[index] / sum(counts),
                    "confidence": round(float(confidence), 3),
                }
            )
        return {"classes": classes}

    def totals(self, predicted: Map, truth: Map) -> Totals:
        """The confusion matrix, with a row for each true class."""
        known, count = truth != UNLABELLED, self.channels
        pairs = truth[known].astype(np.intp) * count + predicted[known]
        return np.bincount(pairs, minlength=count**2).reshape(count, count).astype(np.float64)

    def class_scores(self, totals: Totals) -> dict[str, float]:
        """The IoU in percent, of each class that the truth holds."""
        hits, present = totals.diagonal(), totals.sum(1)
        union = present + totals.sum(0) - hits
        ids = np.flatnonzero(present).tolist()
        return {self.classes[index]: float(100 * hits[index] / union[index]) for index in ids}

    def scores(self, totals: Totals) -> dict[str, float]:
        iou = list(self.class_scores(totals).values())
        accuracy = float(100 * totals.trace() / max(1, totals.sum()))
        return {"miou": sum(iou) / max(1, len(iou)), "accuracy": accuracy}

    def merit(self, totals: Totals) -> float:
        return self.scores(totals)["miou"] / 100


def default_colours(count: int, ignore: int | None) -> tuple[Colour, ...]:
    """Hues a golden angle apart, so that any number of classes can be told from each other."""

    def colour(index: int) -> Colour:
        saturation, value = [(0.75, 0.95), (0.45, 0.9), (0.85, 0.65)][index % 3]
        red, green, blue = colorsys.hsv_to_rgb(index * 0.381966 % 1, saturation, value)
        return round(red * 255), round(green * 255), round(blue * 255)

    return tuple((0, 0, 0) if index == ignore else colour(index) for index in range(count))
