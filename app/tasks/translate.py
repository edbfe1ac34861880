"""A hop chain as its caller sees it: options and a file to a task, and frames back to pictures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Annotated, Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator
from pydantic_core import PydanticCustomError

from hopmix.app.settings import Settings
from hopmix.app.tasks import formats
from hopmix.app.tasks.search import Choice, PreparedSearch, SearchOutputSpec
from hopmix.models.card import MAX_HOPS, MIN_SIZE, HopperCard
from hopmix.models.errors import InputError, TooManyPixels
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.files.photos import (
    MAX_SIDE,
    Box,
    Encoding,
    Photo,
    Size,
    encode,
    off_white,
    read_photo,
    with_short_side,
)
from hopmix.models.files.png import write_png
from hopmix.models.ganhopper.blend import blend_in
from hopmix.models.ganhopper.framing import read_square
from hopmix.models.ganhopper.full_size import carry_back
from hopmix.models.ganhopper.subjects import MAX_SUBJECTS, search_size
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Hops, Inputs, RawFrame, Search

Format = Literal["ndjson", "sse", "zip", "gif", "strip", "last"]
Read = Callable[..., Photo]


class ChainOptions(Schema):
    hops: Annotated[int, Field(ge=1, le=MAX_HOPS)] | Literal["auto"] | None = Field(
        None, description="`auto` stops when the image has arrived. Default: the model's"
    )
    model: str = Field("cat2dog", description="A name from /models")
    to: str | None = Field(None, description="The domain to move toward. Default: the second")
    size: int | None = Field(
        None, ge=MIN_SIZE, le=1 << 16, description="The short side to work at. Default: the model's"
    )
    crop: str | None = Field(
        None,
        max_length=64,
        description="`auto` for the subject that the model finds, `none` for the whole picture, or "
        "x,y,w,h in pixels of the upright upload. Default: auto if the model has a finder",
    )
    subject: int | None = Field(
        None, ge=1, le=MAX_SUBJECTS, description="Which one, from the most prominent. Default: 1"
    )
    output: Literal["working", "full"] = Field(
        "working", description="`full` carries each frame back onto the upload, at its own size"
    )
    format: Format | None = Field(None, description="Default: by Accept, or else ndjson")
    encoding: Encoding | None = Field(None, description="Of each frame. Default: png")

    @field_validator("hops", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise PydanticCustomError(
                "hops", "give 1 to {most}, or 'auto'", {"most": MAX_HOPS}
            ) from None

    @property
    def box(self) -> Box | None:
        if self.crop is None or self.crop in ("auto", "none"):
            return None
        try:
            x, y, width, height = map(int, self.crop.split(","))
        except ValueError:
            raise InputError("crop: give auto, none, or four whole numbers as x,y,w,h") from None
        if min(x, y) < 0 or min(width, height) < 1:
            raise InputError("crop: x and y start at 0, and the width and height at 1")
        return x, y, width, height


class ChainOutputSpec(Schema):
    """All that any process needs, beside the upload, to show a job's frames."""

    kind: Literal["chain"] = "chain"
    task: Hops
    to: str
    crop: Box | None
    choice: Choice | None = None
    """With `crop=auto`, in place of `crop`."""
    full: bool
    size: Size
    """Of a frame as the caller gets it."""
    format: Format
    encoding: Encoding
    window: Window | None
    transparent: bool

    @property
    def needs_upload(self) -> bool:
        return self.full or self.transparent or self.format in ("gif", "strip")

    @property
    def frame_bytes(self) -> int:
        return 3 * self.task.size[0] * self.task.size[1]

    @property
    def media_type(self) -> str:
        return f"image/{self.encoding}"

    @property
    def headers(self) -> dict[str, str]:
        return {"X-Digest": self.task.digest}

    def opening(self) -> dict[str, Any]:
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

    def reopen(self, file: IO[bytes], max_pixels: int, read: Read = read_photo) -> "PreparedChain":
        photo = None
        if self.needs_upload:
            read = partial(read, file, window=self.window, max_pixels=max_pixels)
            if self.choice:
                photo = read_square(read, self.choice.square, self.choice.bounds, self.task.size[0])
            else:
                photo = read(fit=partial(_fixed, self.task.size), crop=self.crop)
        return PreparedChain(self, file, photo)


@dataclass(frozen=True)
class PreparedChain:
    spec: ChainOutputSpec
    file: IO[bytes]
    photo: Photo | None

    @property
    def rereads(self) -> bool:
        """A large photo is decoded again for each frame, so that it waits on disk."""
        return self.spec.full

    @property
    def inputs(self) -> Inputs:
        assert self.photo
        return {"image": np.asarray(self.photo.image)}

    def picture(self, frame: RawFrame | None) -> Image.Image:
        """`frame` as the caller wants it or, for None, the input."""
        spec, photo = self.spec, self.photo
        if not photo:
            assert frame
            return Image.fromarray(frame.values)
        image, alpha = Image.fromarray(frame.values) if frame else photo.image.copy(), photo.alpha
        opaque = spec.encoding == "jpeg" or spec.format == "gif"
        if spec.full:
            whole = read_photo(self.file, window=spec.window, on_white=opaque)
            if spec.choice:
                before, after = photo.image, image
                if alpha and not opaque:  # as `whole` is
                    before, after = off_white(before, alpha), off_white(after, alpha)
                blend_in(whole.image, spec.choice.square, before, after)
            else:
                carry_back(whole.image, spec.crop or (0, 0, *spec.size), photo.image, image)
            image, alpha = whole.image, whole.alpha
        if alpha and not opaque:
            image.putalpha(alpha)
        return image

    def body(self, frame: RawFrame) -> bytes:
        spec = self.spec
        if spec.encoding == "png" and not (spec.full or spec.transparent):
            return write_png(frame.values)
        return encode(self.picture(frame), spec.encoding)

    def joined(self, frames: Sequence[RawFrame]) -> bytes:
        """The input and the frames in one file, as the strip or GIF that was asked for."""
        pictures = [self.picture(frame) for frame in (None, *frames)]
        return formats.joined(pictures, self.spec.format, self.spec.encoding)


@dataclass(frozen=True)
class ChainRequest:
    """Options that suit their model."""

    card: HopperCard
    options: ChainOptions
    settings: Settings
    target: int
    hops: int

    @classmethod
    def check(cls, card: HopperCard, options: ChainOptions, settings: Settings) -> Self:
        to = options.to or card.domains[1]
        targets = {card.domains[index]: index for index in card.targets}
        if to not in targets:
            raise InputError(f"to: {options.model} moves toward {' or '.join(targets)}, not {to!r}")
        if options.hops == "auto" and not card.hybrid:
            raise InputError(
                f"hops: {options.model} has no hybrid discriminator to say when an image has "
                "arrived, so give a number"
            )
        _ = options.box
        if options.crop == "auto" and not card.finder:
            raise InputError(f"crop: {options.model} has no finder, so give none or x,y,w,h")
        hops = min(MAX_HOPS, 2 * card.hops) if options.hops == "auto" else options.hops
        request = cls(card, options, settings, targets[to], hops or card.hops)
        if options.subject and not request.searches:
            raise InputError("subject: it needs crop=auto, and a model with a finder")
        return request

    @property
    def searches(self) -> bool:
        """Whether the subject is to be found first."""
        return bool(self.card.finder) and self.options.crop in (None, "auto")

    @property
    def max_pixels(self) -> int:
        limit, full = self.settings.max_upload_pixels, self.options.output == "full"
        return min(limit, self.settings.max_answer_pixels) if full else limit

    @property
    def _window(self) -> Window | None:
        return self.card.windows[1 - self.target]

    def _side(self, max_pixels: int) -> int:
        """Of the square around a subject."""
        return self._fit(max_pixels, (self.card.size, self.card.size))[0]

    def search(self, file: IO[bytes], max_pixels: int, read: Read = read_photo) -> PreparedSearch:
        card, options = self.card, self.options
        assert card.finder
        self._side(self.max_pixels)  # too much work is refused before any is done
        photo = read(file, fit=search_size, max_pixels=max_pixels)
        task = Search(model=options.model, digest=card.digest, size=photo.image.size)
        spec = SearchOutputSpec(task=task)
        return PreparedSearch(spec, file, photo, card.finder.landmarks, options.subject or 1)

    def prepare(
        self,
        file: IO[bytes],
        max_pixels: int,
        read: Read = read_photo,
        choice: Choice | None = None,
    ) -> PreparedChain:
        """`choice` is what the search came to, if there was one."""
        card, options, full = self.card, self.options, self.options.output == "full"
        read = partial(read, file, max_pixels=max_pixels, window=self._window)
        if choice:
            photo = read_square(read, choice.square, choice.bounds, self._side(max_pixels))
        else:
            photo = read(fit=partial(self._fit, max_pixels), crop=options.box)
        task = Hops(
            model=options.model,
            digest=card.digest,
            size=photo.image.size,
            target=self.target,
            hops=self.hops,
            auto=options.hops == "auto",
            patient=card.generator.type == "morph",
            minimal_padding=card.minimal_padding,
        )
        spec = ChainOutputSpec(
            task=task,
            to=card.domains[self.target],
            crop=options.box,
            choice=choice,
            full=full,
            size=photo.original if full else task.size,
            format=options.format or "ndjson",
            encoding=options.encoding or "png",
            window=self._window,
            transparent=photo.alpha is not None,
        )
        self._check_answer(spec.size)
        return PreparedChain(spec, file, photo)

    def _fit(self, max_pixels: int, size: Size) -> Size:
        short, settings = self.options.size, self.settings
        short = short or (None if self.card.native else self.card.size)
        width, height = with_short_side(size, short or min(size))
        scale = f"size={short}" if short else "its own scale, which this model keeps,"
        seen = f"at {scale} the image would be {width}×{height}"
        area = max(width, MIN_SIZE) * max(height, MIN_SIZE)  # a sliver is padded to this
        if area > settings.max_working_pixels:
            limit = f"{settings.max_working_pixels / 1e6:g} megapixels"
            raise InputError(f"{seen}, over the working limit of {limit}: crop it, or lower size")
        if area * self.hops > settings.max_work:
            limit = f"{settings.max_work:,} pixels × hops"
            raise InputError(
                f"{seen}, and {self.hops} hops pass the limit of {limit}: lower size or hops"
            )
        if self.options.output != "full":
            self._check_answer((width, height))
        if max_pixels < (most := min(area, self.max_pixels)):  # a small upload that is enlarged
            raise TooManyPixels(most, 1, max_pixels)
        return width, height

    def _check_answer(self, size: Size) -> None:
        (width, height), format = size, self.options.format
        kind = "gif" if format == "gif" else self.options.encoding or "png"
        pictures = 1 + self.hops if format in ("gif", "strip") else 1
        if pictures * width * height > (limit := self.settings.max_answer_pixels):
            raise InputError(
                f"{pictures} pictures of {width}×{height} in one file pass the limit of "
                f"{limit / 1e6:g} megapixels: ask for separate frames, or for fewer or smaller ones"
            )
        width *= pictures if format == "strip" else 1
        if max(width, height) > MAX_SIDE[kind]:
            raise InputError(
                f"the answer would be {width}×{height}, longer than a {kind} file can be: "
                "use encoding=png"
            )


def _fixed(size: Size, _: Size) -> Size:
    return size
