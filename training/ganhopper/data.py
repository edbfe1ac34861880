"""GANHopper's two folders of photos, decoded once and then drawn from in square views."""

import random
from collections.abc import Sequence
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
from hopmix.models.files.high_bit_depth import Window, full_range, is_deep, measured
from hopmix.models.files.listing import list_files
from hopmix.models.files.open import MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES, opened
from hopmix.models.files.photos import read_photo, with_short_side
from hopmix.models.files.raster import Raster, Size
from hopmix.models.tensors import from_bytes
from hopmix.training.data import read_all, require_none, split
from hopmix.training.disk_cache import CachedArray, DiskCache
from hopmix.training.ganhopper.augment import Augment, augmented, marked

WINDOW_FILES = 300
"""A window is measured on at most this many of a domain's files."""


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

    def random_views(self, photos: Sequence[CachedArray], augment: Augment) -> Tensor:
        # Each view has a generator of its own, so the order of the threads cannot change it.
        chances = [random.Random(random.getrandbits(64)) for _ in photos]
        with ThreadPoolExecutor(get_num_threads()) as pool:
            return _stack([*pool.map(partial(self._random_view, augment), photos, chances)])

    def fixed_views(self, photos: Sequence[CachedArray], at_least: int = 0) -> Tensor:
        """Each photo's centre. At native scale, further crops make up the number `at_least`."""
        if not self.native:
            square = partial(ImageOps.fit, size=(self.size, self.size))
            return _stack([square(Image.fromarray(photo.read())) for photo in photos])
        steps = np.arange(-(-max(1, at_least) // len(photos)))[:, None]
        places = (0.5 + steps * [0.7549, 0.5698]) % 1  # spread evenly, however many there are
        return _stack([self._crop(photo, x, y) for x, y in places for photo in photos])

    def _crop(self, photo: CachedArray, x: float, y: float) -> Image.Image:
        height, width = photo.shape[:2]
        left, top = int(x * (width - self.size + 1)), int(y * (height - self.size + 1))
        return Image.fromarray(photo.read(top, self.size)[:, left : left + self.size])

    def _random_view(
        self, augment: Augment, stored: CachedArray, chance: random.Random
    ) -> Image.Image:
        if self.native:
            view = self._crop(stored, chance.random(), chance.random())
        else:
            view = augmented(Image.fromarray(stored.read()), self.size, augment, chance)
        return ImageOps.mirror(view) if chance.random() < 0.5 else view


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
    folder: Path
    paths: list[Path]
    photos: list[CachedArray]
    window: Window | None

    def split(self) -> tuple[list[CachedArray], list[CachedArray]]:
        """For training and for validation. Whole files are held out, never crops of one."""
        kept, held = split([path.relative_to(self.folder).as_posix() for path in self.paths])
        return [self.photos[i] for i in kept], [self.photos[i] for i in held]


def load_domains(
    folders: Sequence[Path],
    framing: Framing,
    disk_cache: DiskCache,
    windows: Sequence[Window | None] | None = None,
) -> list[Domain]:
    """Read every photo, or name those that cannot be. `windows` are measured if not given."""
    problems: list[str] = []
    domains = []
    for index, folder in enumerate(folders):
        paths = list_files(folder)
        if len(paths) < 2:
            problems.append(f"{folder}: it needs at least two images, and has {len(paths)}")
        window = windows[index] if windows else _measure_window(paths)
        photos = read_all(paths, partial(_read_into, framing, window, disk_cache), problems)
        domains.append(Domain(folder, paths, photos, window))
    require_none(problems)
    return domains


def _read_into(
    framing: Framing, window: Window | None, disk_cache: DiskCache, file: IO[bytes]
) -> CachedArray:
    return disk_cache.put(np.asarray(read_photo(file, framing.kept_size, window=window).image))


def _measure_window(paths: Sequence[Path]) -> Window | None:
    """Where nearly all the values of the deep files lie, unless they fill their type's range."""

    def sample(file: IO[bytes]) -> tuple[np.ndarray, float] | None:
        with opened(file, MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES) as decoder:
            raster = decoder.decode()
        if not (isinstance(raster, Raster) and is_deep(raster)):
            return None
        pixels = measured(raster)
        return pixels[:: 1 + len(pixels) // 4096 | 1].astype(float).ravel(), full_range(raster)[1]

    # Unreadable files are named when they are read again.
    samples = list(filter(None, read_all(paths[:: 1 + len(paths) // WINDOW_FILES], sample, [])))
    if not samples or not (values := np.concatenate([picked for picked, _ in samples])).size:
        return None
    black, white = np.quantile(values, [0.0005, 0.9995]).tolist()
    full = max(limit for _, limit in samples)
    fills = white - black > 0.75 * full and 0 <= values.min() <= values.max() <= full
    return None if fills or black == white else (black, white)


def _stack(views: Sequence[Image.Image]) -> Tensor:
    """N×3×H×W in [-1, 1]."""
    return from_bytes(from_numpy(np.stack([np.asarray(view) for view in views])))
