"""A zero-pair answer, and the files that it can be."""

import base64
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hopmix.models.files.photos import encode
from hopmix.models.files.resize import Map
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.mixmatch.upsample import joint_bilateral
from hopmix.models.modalities import Categorical, Metric, Modality

PLY_TYPES = {"f": "float", "B": "uchar"}


@dataclass(frozen=True, eq=False)
class MapAnswer:
    coarse: Map
    """The network's own output, h×w×C."""
    read_guide: Callable[[], Map]
    """Gives the upload's own map, whose edges the answer follows."""
    source: Modality
    target: Modality
    camera: Camera
    facts: Mapping[str, float]

    @cached_property
    def guide(self) -> Map:
        return self.read_guide()

    @cached_property
    def values(self) -> Map:
        """At the upload's size."""
        return self.target.restore(self.coarse, self.guide, self.source)

    @property
    def probabilities(self) -> Map:
        """C×H×W, of an answer in classes."""
        fine = joint_bilateral(self.coarse.astype(np.float32), self.guide, self.source)
        return np.moveaxis(fine, 2, 0).astype(np.float16, "C")

    def png(self) -> bytes:
        return encode(self.target.to_image(self.values))

    def preview(self) -> bytes:
        return encode(self.target.preview(self.values))

    def npy(self) -> bytes:
        return _npy(self.values)

    def coarse_npy(self) -> bytes:
        return _npy(self.coarse)

    def npz(self) -> bytes:
        name = {"categorical": "labels", "metric": "depth", "image": "image"}[self.target.type]
        arrays = {name: self.values, "valid": self.source.known(self.guide)}
        if isinstance(self.target, Categorical):
            arrays["probabilities"] = self.probabilities
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()

    def json(self) -> bytes:
        height, width = self.values.shape[:2]
        body = {
            "width": width,
            "height": height,
            **self.facts,
            **self.target.summary(self.values, self.coarse),
            "media_type": "image/png",
            "image": base64.b64encode(self.png()).decode(),
        }
        return json.dumps(body).encode()

    def ply(self) -> bytes:
        """One of the two maps is depth, and the other gives the points their colours."""
        maps = [(self.source, self.guide), (self.target, self.values)]
        (_, depth), (other, values) = maps if isinstance(self.source, Metric) else maps[::-1]
        seen, colours = depth > 0, np.asarray(other.to_picture(values))
        columns = dict(zip("xyz", self.camera.points(depth)[seen].T, strict=True))
        columns |= zip(("red", "green", "blue"), colours[seen].T, strict=True)
        if isinstance(other, Categorical):
            columns["class"] = values[seen]
        header = [
            "ply",
            "format binary_little_endian 1.0",
            f"element vertex {seen.sum()}",
            *(f"property {PLY_TYPES[each.dtype.char]} {name}" for name, each in columns.items()),
            "end_header\n",
        ]
        return "\n".join(header).encode() + np.rec.fromarrays([*columns.values()]).tobytes()


def _npy(values: Map) -> bytes:
    np.save(file := io.BytesIO(), values)
    return file.getvalue()
