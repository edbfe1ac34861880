"""How a chain's frames are to be shown, which is stored with its job."""

from typing import Any, Literal

from hopmix.app.tasks.formats import CHAIN_FORMATS, ChainFormat
from hopmix.app.tasks.options import ChainFormatName
from hopmix.app.tasks.search import Choice
from hopmix.models.files.bands import RGB8, PixelFormat
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.files.photos import Box, Encoding, scaled_box
from hopmix.models.files.raster import GeoTags, Size
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Hops


class ChainOutputSpec(Schema):
    """All that any process needs, apart from the upload, to show a job's frames."""

    kind: Literal["chain"] = "chain"
    task: Hops
    to: str
    crop: Box | None
    choice: Choice | None = None
    """With `crop=auto`, in place of `crop`."""
    full: bool
    """Whether frames are carried back onto the upload."""
    original: Size
    size: Size
    """The size of a frame as the caller gets it."""
    format: ChainFormatName
    encoding: Encoding
    window: Window | None
    transparent: bool
    source_format: PixelFormat = RGB8
    frame_format: PixelFormat = RGB8
    frame_window: Window | None = None
    """The values that a deep frame's −1 and 1 become."""
    geo_tags: GeoTags = ()

    @property
    def is_rgb8(self) -> bool:
        return self.source_format == self.frame_format == RGB8

    @property
    def chain_format(self) -> ChainFormat:
        return CHAIN_FORMATS[self.format]

    @property
    def place(self) -> Box:
        """Where the crop lies in the upload, once that has been scaled to `size`."""
        return scaled_box(self.crop or (0, 0, *self.original), self.original, self.size)

    @property
    def needs_upload(self) -> bool:
        return self.full or self.transparent or self.chain_format.joined

    @property
    def frame_bytes(self) -> int:
        each = 3 if self.is_rgb8 else 4 * self.frame_format.channels
        return each * self.task.size[0] * self.task.size[1]

    @property
    def spooled_bytes(self) -> int:
        """The disk that its decoded photo takes between one frame and the next."""
        several = self.task.hops > 1 and not self.chain_format.only_last
        kept = self.full and self.is_rgb8 and (several or self.chain_format.joined)
        return (3 + self.transparent) * self.size[0] * self.size[1] if kept else 0

    @property
    def media_type(self) -> str:
        """The media type of one frame."""
        return f"image/{self.encoding}"

    @property
    def headers(self) -> dict[str, str]:
        return {"X-Digest": self.task.digest}

    def start_fields(self) -> dict[str, Any]:
        task, (width, height) = self.task, self.size
        found = self.choice.model_dump(mode="json", include={"subjects"}) if self.choice else {}
        return {
            "model": task.model,
            "digest": task.digest,
            "to": self.to,
            "hops": None if task.auto else task.hops,
            "width": width,
            "height": height,
            **found,
        }
