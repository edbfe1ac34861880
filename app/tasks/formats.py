"""The formats of an answer: one table for chains, and one for zero-pair predictions.

The routes, the client and the command line all take their choices from these. Every file is built
from bare pixels, so none carries an upload's metadata.
"""

import re
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from PIL import Image

from hopmix.app.tasks import animation
from hopmix.app.tasks.map_answer import MapAnswer
from hopmix.models.files.photos import ENCODINGS, Encoding, encode


class Frames(Protocol):
    """What a chain's writer can ask for. Each frame is drawn only when it is reached."""

    @property
    def encoding(self) -> Encoding: ...

    def pictures(self) -> Iterator[Image.Image]:
        """The input, and then each frame."""

    def files(self) -> Iterator[tuple[int, bytes]]:
        """Each frame's hop, and the frame in `encoding`."""


@dataclass(frozen=True, kw_only=True)
class ChainFormat:
    write: Callable[[Frames], Iterable[bytes]] | None = None
    """Makes the file once the job has ended. A stream of events has none."""
    media_type: str | None = None
    suffix: str | None = None
    """These two are those of the frames' encoding unless given."""
    only_last: bool = False
    """Whether it needs no frame but the last."""
    in_parts: bool = False
    """Whether `write` yields several parts, which are sent as they come."""
    pictures: Callable[[int], int] | None = None
    """For so many hops, the pictures that it holds at once. They are scaled to share the limit."""
    side_by_side: bool = False
    max_side: int | None = None
    full_side: int | None = None
    """The long side for `output=full`, if a larger file would be too heavy to share."""
    opaque: bool = False
    require: Callable[[], None] = lambda: None
    """Raises if it cannot be written here."""

    @property
    def joined(self) -> bool:
        """Whether it holds the input and all frames."""
        return bool(self.pictures)


def _last(frames: Frames) -> Iterator[bytes]:
    return (data for _, data in frames.files())


def _strip(frames: Frames) -> Iterator[bytes]:
    first, *_ = pictures = list(frames.pictures())
    strip = Image.new(first.mode, (first.width * len(pictures), first.height))
    for index, each in enumerate(pictures):
        strip.paste(each, (index * first.width, 0))
    yield encode(strip, frames.encoding)


def _gif(frames: Frames) -> Iterator[bytes]:
    yield animation.write_gif([*frames.pictures()])


def _mp4(frames: Frames) -> Iterator[bytes]:
    yield animation.write_mp4([*frames.pictures()])


def _zip(frames: Frames) -> Iterator[bytes]:
    with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:  # type: ignore[call-overload]
        for hop, data in frames.files():
            name = frame_name(hop, frames.encoding)
            archive.writestr(zipfile.ZipInfo(name, time.localtime()[:6]), data)
            del data  # a large frame must not wait here on a slow caller
            yield pipe.drain()
    yield pipe.drain()


CHAIN_FORMATS = {
    "ndjson": ChainFormat(media_type="application/x-ndjson"),
    "sse": ChainFormat(media_type="text/event-stream"),
    "zip": ChainFormat(write=_zip, media_type="application/zip", suffix=".zip", in_parts=True),
    "gif": ChainFormat(
        write=_gif,
        media_type="image/gif",
        suffix=".gif",
        pictures=animation.pictures_in_gif,
        max_side=65535,
        full_side=800,
        opaque=True,
    ),
    "mp4": ChainFormat(
        write=_mp4,
        media_type="video/mp4",
        suffix=".mp4",
        pictures=lambda hops: 1 + hops,
        max_side=1920,
        full_side=1280,
        opaque=True,
        require=animation.require_video,
    ),
    "strip": ChainFormat(write=_strip, pictures=lambda hops: 1 + hops, side_by_side=True),
    "last": ChainFormat(write=_last, only_last=True),
}
CHAIN_FILES = [name for name, format in CHAIN_FORMATS.items() if format.write]


class MapFormat(NamedTuple):
    write: Callable[[MapAnswer], bytes]
    media_type: str
    suffix: str


MAP_FORMATS = {
    "png": MapFormat(MapAnswer.png, "image/png", ".png"),
    "preview": MapFormat(MapAnswer.preview, "image/png", ".png"),
    "json": MapFormat(MapAnswer.json, "application/json", ".json"),
    "npy": MapFormat(MapAnswer.npy, "application/x-npy", ".npy"),
    "npz": MapFormat(MapAnswer.npz, "application/x-npz", ".npz"),
    "ply": MapFormat(MapAnswer.ply, "application/x-ply", ".ply"),
    "coarse": MapFormat(MapAnswer.coarse_npy, "application/x-npy", ".npy"),
}


def negotiate(accept: str) -> tuple[str, str | None]:
    """The chain format, and perhaps the encoding, that an Accept header likes best."""
    offers: dict[str, tuple[str, str | None]] = {"*/*": ("ndjson", None), "image/*": ("last", None)}
    offers |= {f.media_type: (name, None) for name, f in CHAIN_FORMATS.items() if f.media_type}
    offers |= {f"image/{encoding}": ("last", encoding) for encoding in ENCODINGS}
    liked = []
    for item in accept.lower().split(","):
        media, weight = item.split(";")[0].strip(), re.search(r";\s*q=(\d(\.\d*)?)", item)
        if media in offers and (quality := float(weight[1]) if weight else 1):
            liked.append((quality, "*" not in media, media))
    return offers[max(liked, key=lambda each: each[:2])[2] if liked else "*/*"]


def frame_name(hop: int, encoding: str) -> str:
    return f"hop-{hop:02}.{encoding}"


class _Pipe:
    """A file that cannot seek, so that a ZIP archive is written straight through."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self.parts.append(data)
        return len(data)

    def flush(self) -> None:
        """zipfile asks for this."""

    def drain(self) -> bytes:
        parts, self.parts = self.parts, []
        return b"".join(parts)
