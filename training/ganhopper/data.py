"""GANHopper's two folders of photos, decoded once and then drawn from in square views."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, from_numpy, get_num_threads

from hopmix.models.errors import InputError
from hopmix.models.files.bands import RGB8, PixelFormat, read_bands
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.files.listing import list_files
from hopmix.models.files.open import MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES, opened
from hopmix.models.files.photos import read_photo, with_short_side
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map
from hopmix.models.tensors import from_bytes
from hopmix.training.data import read_all, require_none, split
from hopmix.training.disk_cache import CachedArray, DiskCache
from hopmix.training.ganhopper.augment import Augment, augmented, marked
from hopmix.training.ganhopper.pixel_formats import format_and_window


@dataclass(frozen=True)
class Framing:
    """How a photo becomes a square of `size`: resized first, or at its `native` scale."""

    size: int
    native: bool
    zoom: float = 2
    """The most that any view will be enlarged."""

    def kept_size(self, size: Size) -> Size:
        if not self.native:
            return with_short_side(size, min(round(self.size * max(1, self.zoom)), *size))
        if min(size) < self.size:
            raise InputError(
                f"at {size[0]}×{size[1]} it is smaller than a {self.size} px crop: lower --size"
            )
        return size

    def random_views(
        self, photos: Sequence[CachedArray], augment: Augment, seeds: Sequence[int] = ()
    ) -> Tensor:
        """Photos of one size get the same view from the same seed."""
        # Each view has a seed of its own, so the order of the threads cannot change it.
        seeds = seeds or [random.getrandbits(64) for _ in photos]
        with ThreadPoolExecutor(get_num_threads()) as pool:
            return _stack([*pool.map(partial(self._random_view, augment), photos, seeds)])

    def fixed_views(self, photos: Sequence[CachedArray], at_least: int = 0) -> Tensor:
        """Each photo's centre. At native scale, further crops make up the number `at_least`."""
        if not self.native:
            square = partial(ImageOps.fit, size=(self.size, self.size))
            return _stack([[*map(square, _layers(photo.read()))] for photo in photos])
        steps = np.arange(-(-max(1, at_least) // len(photos)))[:, None]
        places = (0.5 + steps * [0.7549, 0.5698]) % 1  # spread evenly, however many there are
        return _stack([self._crop(photo, x, y) for x, y in places for photo in photos])

    def _crop(self, photo: CachedArray, x: float, y: float) -> list[Image.Image]:
        height, width = photo.shape[:2]
        left, top = int(x * (width - self.size + 1)), int(y * (height - self.size + 1))
        return _layers(photo.read(top, self.size)[:, left : left + self.size])

    def _random_view(self, augment: Augment, stored: CachedArray, seed: int) -> list[Image.Image]:
        chance = random.Random(seed)
        if self.native:
            layers = self._crop(stored, chance.random(), chance.random())
        else:
            layers = []
            for layer in _layers(stored.read()):
                chance.seed(seed)  # the same view of every band
                layers.append(augmented(layer, self.size, augment, chance))
        return [*map(ImageOps.mirror, layers)] if chance.random() < 0.5 else layers


class Batch(NamedTuple):
    """N×3×H×W in [-1, 1]."""

    real: Tensor
    """What the critics take as real."""
    inputs: Tensor
    """The same views for the generators, with the augmentations that they are to undo."""


@dataclass(frozen=True)
class Sampler:
    """Draws augmented batches from one domain."""

    framing: Framing
    photos: Sequence[CachedArray]
    device: torch.device
    markings: float = 0

    def draw(self, count: int, augment: Augment) -> Batch:
        drawn = random.choices(self.photos, k=count)
        real = self.framing.random_views(drawn, augment).to(self.device)
        return Batch(real, marked(real, self.markings))


@dataclass(frozen=True)
class Domain:
    paths: list[Path]
    names: list[str]
    """What decides which files are held out. The two files of a pair have one name."""
    photos: list[CachedArray]
    """H×W×3 bytes or, for any other format, H×W×C in [-1, 1]."""
    window: Window | None
    format: PixelFormat

    def split(self) -> tuple[list[CachedArray], list[CachedArray]]:
        """For training and for validation. Whole files are held out, never crops of one."""
        kept, held = split(self.names)
        return [self.photos[i] for i in kept], [self.photos[i] for i in held]


Formats = Callable[[Sequence[PixelFormat]], Sequence[PixelFormat]]
"""From the formats that the domains' files have, those in which to read them."""


def as_rgb8(found: Sequence[PixelFormat]) -> Sequence[PixelFormat]:
    return [RGB8] * len(found)


def load_domains(
    folders: Sequence[Path],
    framing: Framing,
    disk_cache: DiskCache,
    windows: Sequence[Window | None] | None = None,
    formats: Formats = as_rgb8,
    paired: bool = False,
) -> list[Domain]:
    """Read every photo, or name those that cannot be. `windows` are measured if not given.

    If `paired` domains are one folder, they are the left and right halves of its files.
    """
    problems: list[str] = []
    listed = [_by_name(folder, paired, problems) for folder in folders]
    if paired:
        for own, other, folder in zip(listed, listed[::-1], folders[::-1], strict=True):
            unmatched = (own[name] for name in own if name not in other)
            problems += (f"{path}: no file in {folder} has its name" for path in unmatched)
    found, measured = zip(*(format_and_window([*files.values()]) for files in listed), strict=True)
    domains, halved = [], paired and folders[0] == folders[1]
    for index, (files, format) in enumerate(zip(listed, formats(found), strict=True)):
        window, paths = (windows or measured)[index], list(files.values())
        read = partial(_read, framing, format, window, index if halved else None)
        photos = read_all(paths, lambda file: disk_cache.put(read(file)), problems)  # noqa: B023
        domains.append(Domain(paths, list(files), photos, window, format))
    require_none(list(dict.fromkeys(problems)))
    if paired:
        require_none(_misaligned(*domains))
    return domains


def _by_name(folder: Path, paired: bool, problems: list[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in list_files(folder):
        name = path.relative_to(folder)
        if files.setdefault((name.with_suffix("") if paired else name).as_posix(), path) != path:
            problems.append(f"{path}: another file differs from it only in its suffix")
    if len(files) < 2:
        problems.append(f"{folder}: it needs at least two images, and has {len(files)}")
    return dict(sorted(files.items())) if paired else files


def _misaligned(a: Domain, b: Domain) -> list[str]:
    pairs = zip(a.paths, a.photos, b.paths, b.photos, strict=True)
    return [
        f"{one} and {other}: they differ in size, so they cannot be a pair"
        for one, first, other, second in pairs
        if first.shape[:2] != second.shape[:2]
    ]


def _read(
    framing: Framing, format: PixelFormat, window: Window | None, half: int | None, file: IO[bytes]
) -> Map:
    crop = None
    if half is not None:
        with opened(file, MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES) as decoder:
            width, height = decoder.size
        if width % 2:
            raise InputError(f"its width, {width}, is odd, so it is not two images side by side")
        crop = half * width // 2, 0, width // 2, height
    if format == RGB8:
        return np.asarray(read_photo(file, framing.kept_size, window=window, crop=crop).image)
    bands = read_bands(file, format.channels, framing.kept_size, window=window, crop=crop)
    return bands.values.astype(np.float16)


def _layers(values: Map) -> list[Image.Image]:
    """Pictures that Pillow can resample: one in RGB, or one of floats for each band."""
    if values.dtype == np.uint8:
        return [Image.fromarray(values)]
    return [Image.fromarray(band) for band in np.moveaxis(values.astype(np.float32), 2, 0)]


def _stack(views: Sequence[list[Image.Image]]) -> Tensor:
    """N×C×H×W in [-1, 1], from each view's layers."""
    values = from_numpy(np.stack([np.dstack([*map(np.asarray, layers)]) for layers in views]))
    if values.dtype == torch.uint8:
        return from_bytes(values)
    return values.permute(0, 3, 1, 2).clamp(-1, 1)
