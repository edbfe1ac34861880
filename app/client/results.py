"""What the client gives back, and what it raises."""

import io
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from PIL import Image

from hopmix.app.tasks.map_answer import MapAnswer
from hopmix.app.tasks.search import Found
from hopmix.models.files.open import MAX_PIXELS, PHOTO_FORMATS, opened
from hopmix.models.files.photos import Encoding, encode
from hopmix.models.files.raster import Raster
from hopmix.models.files.resize import Map
from hopmix.models.modalities import Categorical


class HopmixError(Exception):
    """`detail` names the cause and the remedy. `status` is the HTTP one, in process too."""

    def __init__(self, detail: str, status: int) -> None:
        super().__init__(detail, status)
        self.detail, self.status = detail, status

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class Frame:
    hop: int
    hybridness: float | None
    """From 0 at the source domain to 1 at the target, if the model can tell."""
    encoding: Encoding = field(repr=False)
    _content: bytes | Image.Image = field(repr=False)
    subjects: tuple[Found, ...] = field(default=(), repr=False)
    """With `crop="auto"`: all that were found in the photo, the most prominent first."""

    @cached_property
    def image(self) -> Image.Image:
        content = self._content
        return Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content

    @cached_property
    def data(self) -> bytes:
        """A file in the encoding that was asked for."""
        content = self._content
        return content if isinstance(content, bytes) else encode(content, self.encoding)

    @property
    def array(self) -> Map:
        """H×W×3 uint8, or H×W×4 if the input had transparency.

        From a model of other channels or depth, it is H×W or H×W×C of the model's number type.
        """
        if isinstance(self._content, bytes) and self.encoding in ("png", "tiff"):
            with opened(io.BytesIO(self._content), MAX_PIXELS, PHOTO_FORMATS, "") as decoder:
                decoded = decoder.decode()
            if isinstance(decoded, Raster):
                return decoded.values[..., 0] if decoded.values.shape[2] == 1 else decoded.values
            return np.array(decoded)
        return np.array(self.image)


@dataclass(frozen=True, eq=False)
class Prediction:
    array: Map = field(repr=False)
    """At the input's size: H×W float32 metres, H×W uint8 class ids, or H×W×C uint8."""
    facts: dict[str, float]
    """What was assumed and read: `fov` and, of depth, `units_per_meter` and `median_depth`."""
    answer: MapAnswer = field(repr=False)

    @classmethod
    def of(cls, answer: MapAnswer) -> "Prediction":
        """It holds only arrays, so that it can be pickled and does not keep the upload."""
        answer = replace(answer, read_guide=answer.guide.view)
        return cls(answer.values, {**answer.facts}, answer)

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each id in a map of classes."""
        return target.classes if isinstance(target := self.answer.target, Categorical) else ()

    @property
    def confidences(self) -> dict[str, float]:
        """For each class in the map, its mean probability where it won."""
        summary = self.answer.target.summary(self.array, self.answer.coarse)
        return {each["name"]: each["confidence"] for each in summary.get("classes", ())}

    @cached_property
    def probabilities(self) -> Map | None:
        """C×H×W float16 for a map of classes, in the order of `classes`."""
        return self.answer.probabilities if self.classes else None

    @property
    def valid(self) -> Map:
        """H×W: false where the input had a hole or no label, so that the answer is a guess."""
        return self.answer.source.known(self.answer.guide)

    @property
    def image(self) -> Image.Image:
        """To save as a PNG: class ids with a palette, 16-bit millimetres, or RGB."""
        return self.answer.target.to_image(self.array)

    @property
    def preview(self) -> Image.Image:
        """In colour, with a legend."""
        return self.answer.target.preview(self.array)
