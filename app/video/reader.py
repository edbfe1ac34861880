"""A video file's upright pictures and its sound, in the order in which they are stored."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer, OutputContainer
from PIL import Image

from hopmix.models.errors import InputError

CONTAINERS = "mov,matroska,avi"
"""A playlist under a video's name would make FFmpeg open other files, and other hosts."""
MAX_PIXELS = 8192 * 4352
UNTAGGED, HD_WIDTH = 2, 1280
"""Players take untagged colours to be BT.709 from this size on, and FFmpeg never does."""


class Shot(NamedTuple):
    picture: Image.Image
    at: int
    duration: int
    """These two are in the reader's ticks."""


class VideoReader:
    def __init__(self, container: InputContainer) -> None:
        self.container = container
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or not stream.codec_context:
            raise InputError("the file holds no video that can be decoded")
        self.codec = codec = stream.codec_context
        if codec.width * codec.height > MAX_PIXELS:
            raise InputError(f"at {codec.width}×{codec.height} the video is too large: shrink it")
        codec.thread_type = "AUTO"
        self.video, self.tick = stream, _fraction(stream.time_base or 1)
        self.rate = _fraction(stream.guessed_rate or stream.average_rate or 30)
        self.count = stream.frames or round((container.duration or 0) / 1e6 * self.rate) or None
        self.sounds: dict[int, av.AudioStream] = {}
        self.heard: dict[int, int] = {}
        """The time of each track's last packet."""

    def copy_sound_to(self, output: OutputContainer) -> None:
        """Have `shots` write the sound there as it goes: as it is if AAC, and else as AAC."""
        for sound in self.container.streams.audio:
            if not (codec := sound.codec_context):  # such as an iPhone's extra, spatial track
                continue
            if _is_aac(sound):
                self.sounds[sound.index] = output.add_stream_from_template(sound)
            else:
                layout = "mono" if codec.channels == 1 else "stereo"
                self.sounds[sound.index] = output.add_stream("aac", 48000, layout=layout)

    def shots(self) -> Iterator[Shot]:
        """A damaged frame is left out, as a player would, and the one before it lasts longer."""
        usual, following, last = max(1, round(1 / (self.rate * self.tick))), 0, None
        # AVI stores a rate, and no times at which to show frames.
        timed = self.container.format.name != "avi"
        for packet in self.container.demux():
            frames = []
            with suppress(av.InvalidDataError):
                if packet.stream_index in self.sounds:
                    self._copy(packet)
                elif packet.stream is self.video:
                    frames = self.video.decode(packet)
            for frame in frames:
                at = frame.pts if timed and frame.pts is not None else following
                last = at if last is None else max(at, last + 1)
                following = last + (duration := (timed and frame.duration) or usual)
                yield Shot(self._upright(frame), last, duration)

    def _upright(self, frame: av.VideoFrame) -> Image.Image:
        width = round(frame.width * _fraction(self.video.sample_aspect_ratio or 1))
        guessed = frame.colorspace == UNTAGGED and max(frame.width, frame.height) >= HD_WIDTH
        colours = "ITU709" if guessed else None
        picture = frame.to_image(width=width, height=frame.height, src_colorspace=colours)
        return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture

    def _copy(self, packet: "av.Packet[av.stream.Stream]") -> None:
        source, copy = packet.stream, self.sounds[packet.stream_index]
        assert isinstance(source, av.AudioStream)
        assert isinstance(copy.container, OutputContainer)
        packets: list[av.Packet[Any]] = [packet] if packet.size else []
        if not _is_aac(source):
            frames = [*source.decode(packet), *[None] * (not packet.size)]  # None ends it
            packets = [encoded for frame in frames for encoded in copy.encode(frame)]
        for each in packets:
            # Recorders repeat a time now and then, which MP4 cannot store.
            if each.dts is not None and each.dts > self.heard.get(source.index, -math.inf):
                self.heard[source.index], each.stream = each.dts, copy
                copy.container.mux(each)


def _is_aac(sound: av.AudioStream) -> bool:
    return sound.codec_context.codec.canonical_name == "aac"


def _fraction(value: av.AVRational | int) -> Fraction:
    return Fraction(value.numerator, value.denominator)


@contextmanager
def reading(path: Path) -> Iterator[VideoReader]:
    if not path.stat().st_size:
        raise InputError("the file is empty")
    options = {"format_whitelist": CONTAINERS}
    try:
        # By its file, since FFmpeg reads a name with a colon as an address.
        with path.open("rb") as file, av.open(file, "r", container_options=options) as container:
            yield VideoReader(container)
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # such as a full disk
            raise
        raise InputError(
            f"the video cannot be read ({error.strerror}): use a whole MP4, MOV, MKV, WebM or AVI"
        ) from error
