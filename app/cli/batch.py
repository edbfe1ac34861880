"""`hopmix translate`, `predict` and `models`: the client, on files and folders."""

import argparse
import asyncio
import errno
import os
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from hopmix.app.cli.flags import given_flags, option_names
from hopmix.app.cli.output_folder import Item, OutputFolder, Parts, open_output_folder
from hopmix.app.cli.partners import Partners
from hopmix.app.cli.video import is_video, video_maker
from hopmix.app.client import AsyncClient, HopmixError
from hopmix.app.client.recording import Recording, require_steadiable
from hopmix.app.settings import Settings, load_settings, usable_cores
from hopmix.app.tasks import formats
from hopmix.app.tasks.options import ChainOptions, PredictionOptions
from hopmix.app.tasks.translate import ChainRequest
from hopmix.app.tasks.zero_pair import PredictionRequest, split_route
from hopmix.models.card import Card, HopperCard, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.files.listing import MAP_SUFFIXES, SUFFIXES
from hopmix.models.files.open import pixels_in
from hopmix.models.files.photos import ENCODINGS
from hopmix.models.schema import validated
from hopmix.worker.protocol import Failure

Make = Callable[[Path], Parts]

AT_ONCE = 4
"""Files in flight for each core, which fills a GPU's batch on a machine that can feed it."""


class InputGroup(NamedTuple):
    """Inputs whose results are of one kind."""

    paths: Sequence[Path]
    make: Make
    suffixes: Set[str]
    """Of the files to take from a folder."""
    kind: str
    suffix: str
    at_once: int | None
    pattern: str = "*"


def run(args: argparse.Namespace) -> None:
    async def main() -> None:
        setup: dict[str, Any] = {name: vars(args).get(name) for name in ("models", "device")}
        async with AsyncClient(args.url, **setup) as client:
            await COMMANDS[args.command](client, args)

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's would spin on the codecs' cores
    sys.setswitchinterval(0.0002)  # or the engine waits 5 ms for the GIL after a 2 ms hop
    try:
        asyncio.run(main())
    except (HopmixError, Failure) as error:
        raise InputError(error.detail) from error


async def _models(client: AsyncClient, args: argparse.Namespace) -> None:
    rows = [
        (name, _routes(card), card.description) for name, card in (await client.models()).items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, routes, description in rows:
        print(f"{name:{widths[0]}}  {routes:{widths[1]}}  {description}".rstrip())


def _routes(card: Card) -> str:
    match card:
        case MixMatchCard():
            return f"predict {', '.join(card.modalities)}"
        case HopperCard():
            domains = (" ↔ " if card.reversible else " → ").join(card.domains)
            return f"translate {domains}, {card.hops} × {card.size} px"


async def _translate(client: AsyncClient, args: argparse.Namespace) -> None:
    given = given_flags(args, *option_names(ChainOptions))
    options = validated(ChainOptions, given)
    card = await client.card(options.model, HopperCard)
    if args.format != "frames":
        options = options.model_copy(update={"format": args.format})
    asked = ChainRequest.check(card, options, Settings.model_construct())
    encoding = asked.encoding
    whole = asked.may_tile and not (options.box or asked.searches or options.hops == "auto")
    whole &= not isinstance(options.output, int)

    async def frames(path: Path) -> Parts:
        async for frame in client.translate(path, **given):
            yield f"/{formats.frame_name(frame.hop, encoding)}", frame.data

    async def picture(path: Path) -> Parts:
        if whole and args.format == "last" and not args.url:
            settings = load_settings(vars(args))
            with path.open("rb") as file:
                pixels = pixels_in(file)
            if pixels > settings.max_working_pixels:
                yield "", await asyncio.to_thread(_translate_large, path, asked, settings)
                return
        yield "", await client.render(path, args.format, **given)

    make, suffix = frames, ""
    if format := formats.CHAIN_FORMATS.get(args.format):
        make, suffix = picture, format.suffix or ENCODINGS[encoding].suffix
    groups, kind = [], f"translate {args.format}{suffix}"
    if photos := [path for path in args.paths if not is_video(path)]:
        groups.append(InputGroup(photos, make, SUFFIXES, kind, suffix, args.at_once))
    if clips := [path for path in args.paths if is_video(path)]:
        video = video_maker(client, replace(asked, settings=load_settings({})))
        groups.append(InputGroup(clips, video, set(), "video", ".mp4", at_once=1))
    await each_file(args, groups, given | _made_by(card))


def _translate_large(path: Path, asked: ChainRequest, settings: Settings) -> bytes:
    from hopmix.app.cli.large_image import translate_large  # which imports torch

    return translate_large(path, asked, settings)


async def _predict(client: AsyncClient, args: argparse.Namespace) -> None:
    given = given_flags(args, *option_names(PredictionOptions))
    options = validated(PredictionOptions, given)
    card = await client.card(options.model, MixMatchCard)
    options = options.model_copy(update={"format": args.format})
    source, target = split_route(args.route)
    asked = PredictionRequest.check(card, source, target, options, Settings.model_construct())
    if args.sequence:
        require_steadiable(card.modalities[source], card.modalities[target])
    if args.rgb and not asked.fusable:
        raise InputError(f"--rgb: {card.anchor} cannot be fused on this route, so leave it out")
    photos = Partners(args.rgb, source, args.paths) if args.rgb else None
    format, recordings = formats.MAP_FORMATS[args.format], defaultdict[Path, Recording](Recording)

    async def make(path: Path) -> Parts:
        fuse = photos.of(path) if photos else None
        recording = recordings[path.parent] if args.sequence else None
        found = await client.predict(args.route, path, fuse=fuse, recording=recording, **given)
        asked.require_fits(found.answer.camera.size)
        yield "", await asyncio.to_thread(format.write, found.answer)

    kind = f"{args.route} {args.format}{format.suffix}"
    group = InputGroup(
        args.paths, make, MAP_SUFFIXES, kind, format.suffix, args.at_once, args.match
    )
    extras = {"sequence": args.sequence, "rgb": photos and photos.digest()}
    await each_file(args, [group], given | _made_by(card) | {k: v for k, v in extras.items() if v})


def _made_by(card: Card) -> dict[str, Any]:
    """The model and precision, recorded so that changing either redoes the output."""
    idle = {"description", "training", "quality"}
    model = card.model_dump_json(exclude=idle).encode()
    return {"card": zlib.crc32(model), "precision": os.environ.get("HOPMIX_PRECISION", "auto")}


async def each_file(
    args: argparse.Namespace, groups: Sequence[InputGroup], options: object
) -> None:
    if missing := [path for path in args.paths if not path.exists()]:
        raise InputError(f"there is no file or folder {missing[0]}")
    tried = failed = skipped = 0
    with open_output_folder(args.out) as outputs:
        for paths, make, suffixes, kind, suffix, at_once, pattern in groups:
            if not (items := outputs.plan(paths, suffixes, kind, suffix, options, pattern)):
                named = "" if pattern == "*" else f" named {pattern}"
                raise InputError(f"there are no images{named} in {', '.join(map(str, paths))}")
            waiting = sorted((item for item in items if not item.finished), key=_in_time)
            at_once = at_once or min(64, AT_ONCE * usable_cores())
            failed += await _work(waiting, make, outputs, at_once)
            tried, skipped = tried + len(waiting), skipped + len(items) - len(waiting)
    summary = f"{tried - failed} written to {args.out}"
    if skipped:
        summary += f", {skipped} already there"
    if failed:
        raise InputError(f"{failed} failed, as named above; {summary}")
    print(summary)


def _in_time(item: Item) -> list[str | int]:
    """A sort key that puts frame 9 before frame 10."""
    parts = re.split(r"([0-9]+)", str(item.source))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


async def _work(items: Sequence[Item], make: Make, outputs: OutputFolder, at_once: int) -> int:
    """The number of files that failed."""
    queue, failed = iter(items), 0

    async def take_turns() -> None:
        nonlocal failed
        for item in queue:
            try:
                await outputs.write(item, make(item.source))
            except (HopmixError, InputError, OSError) as error:
                if not _is_about_one_file(error):
                    raise
                failed += 1
                bar.write(f"{item.source}: {error}", sys.stderr)
            bar.update()

    with tqdm(total=len(items), unit="file", disable=None, leave=False) as bar:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(take_turns())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return failed


def _is_about_one_file(error: HopmixError | InputError | OSError) -> bool:
    """Any other error would meet every file, and so ends the run."""
    if isinstance(error, OSError):
        return error.errno not in (errno.ENOSPC, errno.EDQUOT)
    return error.status in (413, 415, 422, 500, 504)


COMMANDS = {"translate": _translate, "predict": _predict, "models": _models}
