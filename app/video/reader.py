"""A video file's upright pictures and its sound, in the order in which they are stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer, OutputContainer
from PIL import Image

from hopmix.models.errors import InputError

CONTAINERS = "mov,matroska,avi"
"""A playlist under a video's name would make FFmpeg open other files, and other hosts."""
MAX_PIXELS = 8192 * 4352
PLAYABLE_SOUND = "aac", "mp3"


class Shot(NamedTuple):
    picture: Image.Image
    at: int
    duration: int
    """These two are in the reader's ticks."""


class VideoReader:
    def __init__(self, container: InputContainer) -> None:
        self.container = container
        self.stream = container.streams.best("video")
        if not isinstance(stream := self.stream, av.VideoStream) or not stream.codec_context:
            raise InputError("the file holds no video that can be decoded")
        self.codec = codec = stream.codec_context
        if codec.width * codec.height > MAX_PIXELS:
            raise InputError(f"at {codec.width}×{codec.height} the video is too large: shrink it")
        codec.thread_type = "AUTO"
        self.video, self.tick = stream, _fraction(stream.time_base or 1)
        self.rate = _fraction(stream.guessed_rate or stream.average_rate or 30)
        self.count = stream.frames or round((container.duration or 0) / 1e6 * self.rate) or None
        self.sounds: dict[int, av.AudioStream] = {}

    def copy_sound_to(self, output: OutputContainer) -> None:
        """From now on, as pictures are read. Sound that a phone cannot play becomes AAC."""
        for sound in self.container.streams.audio:
            if not (codec := sound.codec_context):  # such as an iPhone's extra, spatial track
                continue
            if codec.codec.canonical_name in PLAYABLE_SOUND:
                self.sounds[sound.index] = output.add_stream_from_template(sound)
            else:
                layout = "mono" if codec.channels == 1 else "stereo"
                self.sounds[sound.index] = output.add_stream("aac", 48000, layout=layout)

    def shots(self) -> Iterator[Shot]:
        usual, following, last = max(1, round(1 / (self.rate * self.tick))), 0, None
        for packet in self.container.demux():
            if packet.stream_index in self.sounds:
                self._copy(packet)
            for frame in self.video.decode(packet) if packet.stream is self.video else ():
                # AVI may give no times, or give them in the order of decoding.
                timed = frame.pts is not None and (last is None or frame.pts > last)
                last = frame.pts if timed and frame.pts is not None else following
                following = last + (duration := frame.duration or usual)
                yield Shot(self._upright(frame), last, duration)

    def _upright(self, frame: av.VideoFrame) -> Image.Image:
        width = round(frame.width * _fraction(self.video.sample_aspect_ratio or 1))
        picture = frame.to_image(width=width, height=frame.height)
        return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture

    def _copy(self, packet: "av.Packet[av.stream.Stream]") -> None:
        source, copy = packet.stream, self.sounds[packet.stream_index]
        assert isinstance(source, av.AudioStream)
        assert isinstance(copy.container, OutputContainer)
        ended = not packet.size
        if source.codec_context.codec.canonical_name not in PLAYABLE_SOUND:
            for frame in [*source.decode(packet), *[None] * ended]:
                copy.container.mux(copy.encode(frame))
        elif not ended:
            packet.stream = copy
            copy.container.mux(packet)


def _fraction(value: av.AVRational | int) -> Fraction:
    return Fraction(value.numerator, value.denominator)


@contextmanager
def reading(path: Path) -> Iterator[VideoReader]:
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
