"""`hopmix crop`: find the subjects in photos and save an aligned training crop of each."""

import argparse
import asyncio
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hopmix.app.cli.batch import InputGroup, each_file
from hopmix.app.cli.device import chosen_device
from hopmix.app.cli.output_folder import Parts
from hopmix.models import folders, weights
from hopmix.models.card import FinderSpec
from hopmix.models.errors import InputError
from hopmix.models.files.listing import SUFFIXES
from hopmix.models.files.photos import encode, read_photo
from hopmix.models.ganhopper.finder import Finder, find
from hopmix.models.ganhopper.framing import Square, read_square
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.ganhopper.subjects import search_size

DEFAULT_SIZE = 256


def run(args: argparse.Namespace) -> None:
    path = folders.locate(args.model)
    spec, finder, size = _load(path)
    finder.to(chosen_device(args.device))
    size, counts = args.size or size, []

    def crops(source: Path) -> Iterator[bytes]:
        with source.open("rb") as file:
            photo = read_photo(file, search_size)
            for subject in find(finder, photo.image, spec.threshold):
                subject = subject.resized(photo.image.size, photo.original)
                if abs((square := Square.around(subject, spec.landmarks)).top) >= args.min_side:
                    bounds = square.bounds(photo.original)
                    yield encode(read_square(partial(read_photo, file), square, bounds, size).image)

    async def make(source: Path) -> Parts:
        files = await asyncio.to_thread(lambda: list(crops(source)))
        counts.append(len(files))
        for number, data in enumerate(files, 1):
            yield f"-{number}.png", data

    digest = zlib.crc32(spec.model_dump_json().encode())
    options = {"finder": digest, "size": size, "min_side": args.min_side}
    asyncio.run(
        each_file(args, [InputGroup(args.paths, make, SUFFIXES, "crop", "", args.at_once)], options)
    )
    if counts:
        print(f"{sum(counts)} subjects were found; {counts.count(0)} photos had none")


def _load(path: Path) -> tuple[FinderSpec, Finder, int]:
    """Load a model's finder or, if the folder has no model yet, the finder trained there."""
    run = path / folders.FINDER_RUN
    if not (path / folders.CARD_FILE).exists() and run.is_dir():
        return *weights.load_finder(run), DEFAULT_SIZE
    model = weights.load(path)
    if not (isinstance(model, Hopper) and model.card.finder and model.finder):
        raise InputError(f"{path} has no finder: add one with `hopmix train finder`")
    return model.card.finder, model.finder, model.card.size
