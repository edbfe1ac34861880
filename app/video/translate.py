"""A whole video through a client, a few frames at a time."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image, ImageOps
from tqdm import tqdm

from hopmix.app.client import AsyncClient, HopmixError
from hopmix.app.tasks.search import NO_SUBJECT
from hopmix.app.tasks.translate import ChainRequest
from hopmix.app.video.reader import Shot, reading
from hopmix.app.video.writer import writing
from hopmix.models.card import MIN_SIZE
from hopmix.models.errors import InputError
from hopmix.models.files.photos import require_inside, scaled_box, within
from hopmix.models.ganhopper.blend import blend_in
from hopmix.models.ganhopper.framing import Square
from hopmix.models.ganhopper.full_size import carry_back
from hopmix.models.ganhopper.subjects import search_size
from hopmix.models.ganhopper.tracking import REACH, Sighting, Tracker, steadied

A = TypeVar("A")
B = TypeVar("B")

AT_ONCE = 4
BICUBIC = Image.Resampling.BICUBIC


@dataclass
class VideoTranslation:
    client: AsyncClient
    asked: ChainRequest
    found: bool = False

    async def run(self, source: Path, target: Path) -> None:
        with reading(source) as reader:
            if not (first := next(reader.shots(), None)):
                raise InputError("the video has no frames")
        self.original, output = first.picture.size, self.asked.options.output
        self.size = within(self.original, side=output) if isinstance(output, int) else self.original
        require_inside(self.asked.options.box or (0, 0, 1, 1), self.original)

        with (
            reading(source) as reader,
            writing(target, self.size, reader.rate, reader.tick) as writer,
            tqdm(desc=source.name, total=reader.count, unit="frame", disable=None) as bar,
        ):
            # Pixels keep the meaning that they had, such as that of a phone's HDR.
            writer.codec.color_primaries = reader.codec.color_primaries
            writer.codec.color_trc = reader.codec.color_trc
            reader.copy_sound_to(writer.container)

            async def shots() -> AsyncGenerator[Shot]:
                for shot in reader.shots():
                    yield shot._replace(picture=ImageOps.pad(shot.picture, self.size))

            if self.asked.searches:
                done = _in_order(self._with_subject_changed, self._tracked(shots()))
            else:
                done = _in_order(self._changed, shots())
            async with aclosing(done):
                async for shot in done:
                    writer.write(writer.converted(shot.picture), shot.at, shot.duration)
                    bar.update()
        if self.asked.searches and not self.found:
            raise InputError(
                f"{self.asked.options.model} {NO_SUBJECT} to follow in any frame: use "
                "--crop none for the whole picture"
            )

    async def _tracked(
        self, shots: AsyncGenerator[Shot]
    ) -> AsyncGenerator[tuple[Shot, Square | None]]:
        tracker, waiting = Tracker(self.asked.options.subject or 1), deque[Shot]()
        window = deque[Sighting | None]([None] * (2 * REACH + 1), 2 * REACH + 1)
        async with aclosing(_in_order(self._searched, shots)) as searched:
            async for shot, found in searched:
                waiting.append(shot)
                window.append(tracker.follow(found))
                if len(waiting) > REACH:
                    yield waiting.popleft(), steadied([*window])
        for left in reversed(range(REACH)):
            window.append(None)
            if len(waiting) > left:
                yield waiting.popleft(), steadied([*window])

    async def _searched(self, shot: Shot) -> tuple[Shot, list[Square]]:
        small = await asyncio.to_thread(shot.picture.resize, search_size(self.size), BICUBIC)
        # Subjects come with a translation, so this asks for the cheapest.
        frames = self.client.translate(small, model=self.asked.options.model, hops=1, size=MIN_SIZE)
        try:
            (frame,) = [frame async for frame in frames]
        except HopmixError as error:
            if NO_SUBJECT not in error.detail:
                raise
            return shot, []
        corners = ([complex(*point) for point in found.corners] for found in frame.subjects)
        scale = self.size[0] / small.width
        return shot, [Square(corner=a, top=b - a).scaled(scale) for a, b, *_ in corners]

    async def _with_subject_changed(self, tracked: tuple[Shot, Square | None]) -> Shot:
        shot, square = tracked
        if square:
            self.found = True
            side, bounds = self.asked.side(), square.bounds(self.size)
            before = square.cut(square.surroundings(shot.picture, side), bounds, side)
            after = await self._last_frame(before)
            await asyncio.to_thread(blend_in, shot.picture, square, before, after)
        return shot

    async def _changed(self, shot: Shot) -> Shot:
        whole = self.asked.options.box or (0, 0, *self.original)
        x, y, width, height = box = scaled_box(whole, self.original, self.size)
        size = self.asked.working_size((width, height))
        before = shot.picture.resize(size, BICUBIC, (x, y, x + width, y + height))
        await asyncio.to_thread(
            carry_back, shot.picture, box, before, await self._last_frame(before)
        )
        return shot

    async def _last_frame(self, picture: Image.Image) -> Image.Image:
        options = self.asked.options.model_dump(include={"model", "to", "hops", "size"})
        frames = [frame async for frame in self.client.translate(picture, crop="none", **options)]
        return frames[-1].image


async def _in_order(
    work: Callable[[A], Coroutine[Any, Any, B]], items: AsyncGenerator[A]
) -> AsyncGenerator[B]:
    """Each item's result, with a few under way at once."""
    tasks: deque[asyncio.Task[B]] = deque()
    try:
        async with aclosing(items):
            async for item in items:
                tasks.append(asyncio.create_task(work(item)))
                if len(tasks) >= AT_ONCE:
                    yield await tasks.popleft()
        while tasks:
            yield await tasks.popleft()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
