"""Frames and maps as the bytes that callers get. Built from bare pixels, they carry no metadata."""

import base64
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from PIL import Image
from pydantic_core import to_json

from hopmix.models.files.maps import depth_image, label_image
from hopmix.models.files.photos import Encoding, encode
from hopmix.models.files.preview import picture, with_legend
from hopmix.models.files.resize import Map
from hopmix.models.modalities import Categorical, Metric, Modality
from hopmix.worker.protocol import RawFrame

MapFormat = Literal["png", "preview", "json", "npy"]
MAP_MEDIA_TYPES: dict[MapFormat, str] = {
    "png": "image/png",
    "preview": "image/png",
    "json": "application/json",
    "npy": "application/x-npy",
}
CHAIN_MEDIA_TYPES = {
    "ndjson": "application/x-ndjson",
    "sse": "text/event-stream",
    "zip": "application/zip",
    "gif": "image/gif",
}
FRAME_MEDIA_TYPES = "image/png", "image/jpeg", "image/webp"
LAST_ID = "done"


def negotiate(accept: str) -> tuple[str, str | None]:
    """The format, and perhaps the encoding, that an Accept header likes best."""
    offers: dict[str, tuple[str, str | None]] = {"*/*": ("ndjson", None)}
    offers |= {media: (format, None) for format, media in CHAIN_MEDIA_TYPES.items()}
    offers |= {media: ("last", media.removeprefix("image/")) for media in FRAME_MEDIA_TYPES}
    offers["image/*"] = "last", None
    liked = []
    for item in accept.lower().split(","):
        media, weight = item.split(";")[0].strip(), re.search(r";\s*q=(\d(\.\d*)?)", item)
        if media in offers and (quality := float(weight[1]) if weight else 1):
            liked.append((quality, "*" not in media, media))
    return offers[max(liked, key=lambda each: each[:2])[2] if liked else "*/*"]


def event(sse: bool, name: str, fields: Mapping[str, Any]) -> bytes:
    """An event's id is its hop. An error has none, so that a caller can resume from before it."""
    # In ASCII, since some clients also end a line at Unicode's separators.
    text = to_json({"event": name, **fields}, ensure_ascii=True).decode()
    if not sse:
        return f"{text}\n".encode()
    id = {"start": 0, "frame": fields.get("hop"), "done": LAST_ID}.get(name)
    head = "" if id is None else f"id: {id}\n"
    return f"{head}event: {name}\ndata: {text}\n\n".encode()


def frame_event(sse: bool, frame: RawFrame, media_type: str) -> tuple[bytes, bytes]:
    """What comes before the image's base64, and what comes after."""
    hybridness = None if frame.hybridness is None else round(frame.hybridness, 3)
    fields = {"hop": frame.hop, "hybridness": hybridness, "media_type": media_type, "image": "*"}
    head, _, tail = event(sse, "frame", fields).rpartition(b"*")
    return head, tail


def joined(pictures: Sequence[Image.Image], format: str, encoding: Encoding) -> bytes:
    """The pictures as an animation that rests on its first and last, or side by side."""
    first, *rest = pictures
    if format == "gif":
        file, times = io.BytesIO(), [700, *[250] * (len(rest) - 1), 1200]
        first.save(file, "GIF", save_all=True, append_images=rest, duration=times, loop=0)
        return file.getvalue()
    strip = Image.new(first.mode, (first.width * len(pictures), first.height))
    for index, each in enumerate(pictures):
        strip.paste(each, (index * first.width, 0))
    return encode(strip, encoding)


def frame_name(hop: int, encoding: str) -> str:
    return f"hop-{hop:02}.{encoding}"


def map_image(values: Map, modality: Modality) -> Image.Image:
    """What a PNG holds without loss."""
    if isinstance(modality, Categorical):
        return label_image(values, modality)
    return depth_image(values) if isinstance(modality, Metric) else picture(values, modality)


def map_file(values: Map, modality: Modality, format: MapFormat) -> bytes:
    if format == "npy":
        np.save(file := io.BytesIO(), values)
        return file.getvalue()
    return encode((with_legend if format == "preview" else map_image)(values, modality))


def map_json(values: Map, answer: Map, modality: Modality, facts: Mapping[str, float]) -> bytes:
    """`values` is the map at the upload's size, and `answer` the network's own output."""
    image = map_image(values, modality)
    body: dict[str, Any] = {"width": image.width, "height": image.height, **facts}
    if isinstance(modality, Categorical):
        body["classes"] = _classes(image, answer, modality)
    elif isinstance(modality, Metric):
        spread = np.quantile(answer, [0, 0.5, 1]).astype(float).round(3).tolist()
        body["metres"] = dict(zip(("min", "median", "max"), spread, strict=True))
    body |= {"media_type": "image/png", "image": base64.b64encode(encode(image)).decode()}
    return json.dumps(body).encode()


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
