"""Frames and maps as the bytes that callers get. Built from bare pixels, they carry no metadata."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from PIL import Image

from hopmix.models.colours import picture, with_legend
from hopmix.models.images import Encoding, encode
from hopmix.models.maps import depth_image, label_image
from hopmix.models.modalities import Categorical, Metric, Modality
from hopmix.models.resample import Map
from hopmix.worker.protocol import Frame

MapFormat = Literal["png", "preview", "json", "npy"]
MAP_MEDIA_TYPES: dict[MapFormat, str] = {
    "png": "image/png",
    "preview": "image/png",
    "json": "application/json",
    "npy": "application/x-npy",
}


def event(name: str, **fields: object) -> bytes:
    return json.dumps({"event": name} | fields, separators=(",", ":")).encode() + b"\n"


def frame_event(frame: Frame, alpha: Image.Image | None, encoding: Encoding) -> bytes:
    image = Image.fromarray(frame.values)
    if alpha and encoding != "jpeg":
        image.putalpha(alpha)
    hybridness = None if frame.hybridness is None else round(frame.hybridness, 3)
    return event("frame", hop=frame.hop, hybridness=hybridness, **_inline(image, encoding))


def map_body(
    values: Map, answer: Map, modality: Modality, format: MapFormat, facts: Mapping[str, float]
) -> bytes:
    """`values` is the map at the upload's size, and `answer` the network's own output."""
    if format == "npy":
        file = io.BytesIO()
        np.save(file, values)
        return file.getvalue()
    if format == "preview":
        return encode(with_legend(values, modality))
    if isinstance(modality, Categorical):
        image = label_image(values, modality)
    else:
        image = depth_image(values) if isinstance(modality, Metric) else picture(values, modality)
    if format == "png":
        return encode(image)
    body: dict[str, Any] = {"width": image.width, "height": image.height, **facts}
    if isinstance(modality, Categorical):
        body["classes"] = _classes(image, answer, modality)
    elif isinstance(modality, Metric):
        spread = np.quantile(answer, [0, 0.5, 1]).astype(float).round(3).tolist()
        body["metres"] = dict(zip(("min", "median", "max"), spread, strict=True))
    return json.dumps(body | _inline(image, "png")).encode()


def _classes(labels: Image.Image, chances: Map, modality: Categorical) -> list[dict[str, Any]]:
    """The classes present, largest first. Confidence is a class's mean probability where it won."""
    winners, counts = chances.argmax(2), labels.histogram()
    classes = []
    for index in sorted(np.flatnonzero(counts).tolist(), key=lambda index: -counts[index]):
        won = chances[..., index][winners == index]
        classes.append(
            {
                "id": index,
                "name": modality.classes[index],
                "colour": f"#{bytes(modality.colours[index]).hex()}",
                "share": counts[index] / sum(counts),
                "confidence": round(
                    float(won.mean(dtype=float) if won.size else chances[..., index].max()), 3
                ),
            }
        )
    return classes


def _inline(image: Image.Image, encoding: Encoding) -> dict[str, str]:
    data = base64.b64encode(encode(image, encoding)).decode()
    return {"media_type": f"image/{encoding}", "image": data}
