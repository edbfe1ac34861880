"""H.264 in MP4, as phones and browsers play it."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer
from PIL import Image

from hopmix.models.files.raster import Size

BT709, LIMITED_RANGE = 1, 1
"""FFmpeg's codes. Untagged colours would be guessed from the size, and so shift."""


class VideoWriter:
    def __init__(self, container: OutputContainer, size: Size, rate: Fraction, tick: Fraction):
        """Frames are timed in units of `tick` seconds, so `rate` need only be the usual one."""
        self.container, self.tick = container, tick
        self.stream = container.add_stream("libx264", rate, {"crf": "20", "preset": "veryfast"})
        assert isinstance(self.stream, av.VideoStream)
        self.codec = codec = self.stream.codec_context
        codec.width, codec.height = (max(2, side - side % 2) for side in size)  # as 4:2:0 needs
        codec.pix_fmt, codec.time_base, codec.color_range = "yuv420p", tick, LIMITED_RANGE
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.thread_type = "AUTO"
        codec.max_b_frames = 0  # with them, a video of uneven rate is given the wrong length
        self.stream.time_base = tick
        self.durations: dict[int, int] = {}

    def converted(self, picture: Image.Image) -> av.VideoFrame:
        frame = av.VideoFrame.from_image(picture.crop((0, 0, self.codec.width, self.codec.height)))
        return frame.reformat(
            format="yuv420p", dst_colorspace="ITU709", dst_color_range=LIMITED_RANGE
        )

    def write(self, frame: av.VideoFrame, at: int, duration: int) -> None:
        frame.pts, frame.time_base, self.durations[at] = at, self.tick, duration
        self.encode(frame)

    def encode(self, frame: av.VideoFrame | None) -> None:
        """None gives up the frames that the encoder has held back."""
        assert isinstance(self.stream, av.VideoStream)
        for packet in self.stream.encode(frame):
            packet.duration = self.durations.pop(packet.pts or 0)
            self.container.mux(packet)


@contextmanager
def writing(path: Path, size: Size, rate: Fraction, tick: Fraction) -> Iterator[VideoWriter]:
    # With its index first, a file plays while it downloads.
    with av.open(path, "w", "mp4", container_options={"movflags": "+faststart"}) as container:
        yield (writer := VideoWriter(container, size, rate, tick))
        writer.encode(None)
