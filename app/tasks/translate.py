"""From a request's options and its file to the task of a hop chain."""

import math
from dataclasses import dataclass
from functools import partial
from typing import IO, Self

from hopmix.app.settings import Settings
from hopmix.app.tasks.band_frames import PreparedBands
from hopmix.app.tasks.formats import CHAIN_FORMATS, ChainFormat
from hopmix.app.tasks.frames import PreparedChain, Read
from hopmix.app.tasks.options import ChainOptions
from hopmix.app.tasks.output_spec import ChainOutputSpec
from hopmix.app.tasks.search import Choice, PreparedSearch, SearchOutputSpec
from hopmix.models.card import MAX_HOPS, MIN_SIZE, HopperCard
from hopmix.models.errors import InputError
from hopmix.models.files.bands import PixelFormat, read_bands
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.files.photos import ENCODINGS, Encoding, read_photo, with_short_side, within
from hopmix.models.files.raster import GeoTags, Size
from hopmix.models.files.resize import size_of
from hopmix.models.ganhopper.framing import read_square
from hopmix.models.ganhopper.subjects import search_size
from hopmix.worker.protocol import Hops, Search


@dataclass(frozen=True)
class ChainRequest:
    """Options that have been checked against their model."""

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
        if request.hops > 1 and len(set(card.channels(request.target))) > 1:
            raise InputError(f"hops: {options.model} changes the number of channels, so it takes 1")
        request.format.require()
        if request.encoding == "png" and not (
            request.frame_format.fits_png or request.format.joined
        ):
            raise InputError(f"encoding: a PNG cannot hold the frames of {options.model}: use tiff")
        if options.subject and not request.searches:
            raise InputError("subject: it needs crop=auto, and a model with a finder")
        return request

    @property
    def format(self) -> ChainFormat:
        return CHAIN_FORMATS[self.options.format or "ndjson"]

    @property
    def searches(self) -> bool:
        """Whether the subject is to be found first."""
        return bool(self.card.finder) and self.options.crop in (None, "auto")

    @property
    def max_pixels(self) -> int:
        limit = self.settings.max_upload_pixels
        unscaled = self.options.output == "full" and not self.format.joined
        return min(limit, self.settings.max_answer_pixels) if unscaled else limit

    @property
    def window(self) -> Window | None:
        return self.card.windows[1 - self.target]

    @property
    def source_format(self) -> PixelFormat:
        return self.card.formats[1 - self.target]

    @property
    def _units_domain(self) -> int:
        """A frame is in its input's units, unless it has other channels or more bits than that."""
        same = len(set(self.card.channels(self.target))) == 1
        return 1 - self.target if same and self.source_format.type != "uint8" else self.target

    @property
    def frame_format(self) -> PixelFormat:
        return self.card.formats[self._units_domain]

    @property
    def frame_window(self) -> Window | None:
        return None if self.frame_format.type == "uint8" else self.card.windows[self._units_domain]

    @property
    def encoding(self) -> Encoding:
        shown = self.frame_format.fits_png or self.format.joined
        return self.options.encoding or ("png" if shown else "tiff")

    @property
    def may_tile(self) -> bool:
        """Whether an image past the working limit is translated in tiles, or refused."""
        return self.card.native and not self.options.size

    def side(self) -> int:
        """The side of the square around a subject, in pixels of the working size."""
        return self.working_size((self.card.size, self.card.size))[0]

    def search(self, file: IO[bytes], read: Read = read_photo) -> PreparedSearch:
        card, options = self.card, self.options
        assert card.finder
        self.side()  # too much work is refused before any is done
        photo = read(file, fit=search_size, max_pixels=self.max_pixels)
        task = Search(model=options.model, digest=card.digest, size=photo.image.size)
        spec = SearchOutputSpec(task=task)
        return PreparedSearch(spec, file, photo, card.finder.landmarks, options.subject or 1)

    def prepare(
        self, file: IO[bytes], choice: Choice | None = None, read: Read = read_photo
    ) -> PreparedChain:
        """`choice` is the search's result, if there was a search."""
        options, limits = self.options, {"max_pixels": self.max_pixels, "window": self.window}
        if not self.card.is_rgb8:
            channels = self.source_format.channels
            bands = read_bands(
                file, channels, self.working_size, self.max_pixels, self.window, options.box
            )
            about = bands.original, bands.alpha is not None, bands.geo_tags
            spec = self._spec(size_of(bands.values), *about, None)
            return PreparedBands(spec, file, None, bands=bands)
        read = partial(read, file, **limits)
        if choice:
            photo = read_square(read, choice.square, choice.bounds, self.side())
        else:
            photo = read(fit=self.working_size, crop=options.box)
        about = photo.original, photo.alpha is not None, photo.geo_tags
        return PreparedChain(self._spec(photo.image.size, *about, choice), file, photo)

    def _spec(
        self,
        size: Size,
        original: Size,
        transparent: bool,
        geo_tags: GeoTags,
        choice: Choice | None,
    ) -> ChainOutputSpec:
        """For an upload of the `original` size that is translated at `size`."""
        card, options, full = self.card, self.options, self.options.output != "working"
        task = Hops(
            model=options.model,
            digest=card.digest,
            size=size,
            target=self.target,
            hops=self.hops,
            auto=options.hops == "auto",
            patient=card.draws_destinations,
            minimal_padding=card.minimal_padding,
            tiled=size[0] * size[1] > self.settings.max_working_pixels,
        )
        shown = self._answer_size(original if full else size)
        in_place = shown == original and (full or not (choice or options.box))
        return ChainOutputSpec(
            task=task,
            to=card.domains[self.target],
            crop=options.box,
            choice=choice,
            full=full,
            original=original,
            size=shown,
            format=options.format or "ndjson",
            encoding=self.encoding,
            window=self.window,
            transparent=transparent,
            source_format=self.source_format,
            frame_format=self.frame_format,
            frame_window=self.frame_window,
            geo_tags=geo_tags if in_place and self.encoding == "tiff" else (),
        )

    def working_size(self, size: Size) -> Size:
        """The working size for a picture of this size, unless that is too much work."""
        short, settings = self.options.size, self.settings
        short = short or (None if self.card.native else self.card.size)
        width, height = with_short_side(size, short or min(size))
        scale = f"size={short}" if short else "its own scale, which this model keeps,"
        seen = f"at {scale} the image would be {width}×{height}"
        area = max(width, MIN_SIZE) * max(height, MIN_SIZE)  # a sliver is padded to this
        if area > settings.max_working_pixels and not self.may_tile:
            limit = f"{settings.max_working_pixels / 1e6:g} megapixels"
            raise InputError(f"{seen}, over the working limit of {limit}: crop it, or lower size")
        if area * self.hops > settings.max_work:
            limit = f"{settings.max_work:,} pixels × hops"
            raise InputError(
                f"{seen}, and {self.hops} hops pass the limit of {limit}: lower size or hops"
                + ", or use `hopmix translate` with no --url" * self.may_tile
            )
        if self.options.output == "working":
            self._answer_size((width, height))
        return width, height

    def _answer_size(self, size: Size) -> Size:
        """The size at which a picture is shown, unless that is too large."""
        format, output, limit = self.format, self.options.output, self.settings.max_answer_pixels
        side = output if isinstance(output, int) else format.full_side if output == "full" else None
        width, height = size = within(size, side or math.inf)
        longest = format.max_side or ENCODINGS[self.encoding].max_side
        if format.pictures:
            count = format.pictures(self.hops)
            row = longest // count * max(size) / width if format.side_by_side else longest
            return within(size, min(row, longest), limit / count)
        if width * height > limit:
            raise InputError(
                f"the answer would be {width}×{height}, over the limit of {limit / 1e6:g} "
                "megapixels: ask for a smaller one"
            )
        if max(size) > longest:
            raise InputError(
                f"the answer would be {width}×{height}, longer than a {self.encoding} file can be: "
                "use encoding=png"
            )
        return size
