"""From a request's options and its file to the task of a hop chain."""

from dataclasses import dataclass
from functools import partial
from typing import IO, Self

from hopmix.app.settings import Settings
from hopmix.app.tasks.formats import CHAIN_FORMATS
from hopmix.app.tasks.frames import ChainOutputSpec, PreparedChain, Read
from hopmix.app.tasks.options import ChainOptions
from hopmix.app.tasks.search import Choice, PreparedSearch, SearchOutputSpec
from hopmix.models.card import MAX_HOPS, MIN_SIZE, HopperCard
from hopmix.models.errors import InputError
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.files.photos import ENCODINGS, read_photo, with_short_side
from hopmix.models.files.raster import Size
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

    def _side(self) -> int:
        """The side of the square around a subject, in pixels of the working size."""
        return self._fit((self.card.size, self.card.size))[0]

    def search(self, file: IO[bytes], read: Read = read_photo) -> PreparedSearch:
        card, options = self.card, self.options
        assert card.finder
        self._side()  # too much work is refused before any is done
        photo = read(file, fit=search_size, max_pixels=self.max_pixels)
        task = Search(model=options.model, digest=card.digest, size=photo.image.size)
        spec = SearchOutputSpec(task=task)
        return PreparedSearch(spec, file, photo, card.finder.landmarks, options.subject or 1)

    def prepare(
        self, file: IO[bytes], choice: Choice | None = None, read: Read = read_photo
    ) -> PreparedChain:
        """`choice` is the search's result, if there was a search."""
        card, options, full = self.card, self.options, self.options.output == "full"
        read = partial(read, file, max_pixels=self.max_pixels, window=self._window)
        if choice:
            photo = read_square(read, choice.square, choice.bounds, self._side())
        else:
            photo = read(fit=self._fit, crop=options.box)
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

    def _fit(self, size: Size) -> Size:
        """The working size for a picture of this size, unless that is too much work."""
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
        return width, height

    def _check_answer(self, size: Size) -> None:
        (width, height), format = size, CHAIN_FORMATS[self.options.format or "ndjson"]
        pictures = 1 + self.hops if format.joined else 1
        if pictures * width * height > (limit := self.settings.max_answer_pixels):
            raise InputError(
                f"{pictures} pictures of {width}×{height} in one file pass the limit of "
                f"{limit / 1e6:g} megapixels: ask for separate frames, or for fewer or smaller ones"
            )
        width *= pictures if format.side_by_side else 1
        encoding = self.options.encoding or "png"
        if max(width, height) > (format.max_side or ENCODINGS[encoding].max_side):
            kind = self.options.format if format.max_side else encoding
            raise InputError(
                f"the answer would be {width}×{height}, longer than a {kind} file can be: "
                "use encoding=png"
            )
