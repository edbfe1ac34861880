"""A run of depth frames whose classes are kept steady."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from hopmix.app.client.results import HopmixError
from hopmix.app.tasks.map_answer import MapAnswer
from hopmix.app.tasks.zero_pair import NOT_UPRIGHT
from hopmix.models.errors import InputError
from hopmix.models.files.open import DEPTH_FORMATS, MAX_PIXELS, opened
from hopmix.models.files.resize import size_of
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.mixmatch.sequence import Steadier
from hopmix.models.modalities import Categorical, Metric, Modality

UPRIGHT_FOR_EACH_DOUBT = 4


class Recording:
    """Give one to `predict` with each frame. Calls count in the order they began."""

    def __init__(self) -> None:
        self._steadier = Steadier()
        self._upright = self._doubted = 0
        self._last: asyncio.Event | None = None
        self.units_per_meter: float | None = None
        """As read from an earlier frame, so that a very near or far one is not doubted."""

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[asyncio.Event | None]:
        """Take the next place in line. The event is set once the frame before is done."""
        before, self._last = self._last, (done := asyncio.Event())
        try:
            yield before
        finally:
            try:
                if before:  # or a frame that failed early would let the next one pass it
                    await before.wait()
            finally:
                done.set()

    async def answer(
        self, ask: Callable[..., Awaitable[MapAnswer]], before: asyncio.Event | None
    ) -> MapAnswer:
        """A frame that looks turned is believed to be upright if nearly all before it were."""
        try:
            try:
                answer = await ask()
            finally:
                if before:
                    await before.wait()
        except HopmixError as error:
            if not error.detail.startswith(NOT_UPRIGHT):
                raise
            self._doubted += 1
            if self._doubted * UPRIGHT_FOR_EACH_DOUBT > self._upright:
                raise
            return await ask(turn=0)
        self._upright += 1
        return answer

    def steadied(self, answer: MapAnswer) -> MapAnswer:
        size, guide = size_of(answer.coarse), answer.guide
        depth, camera = answer.source.resize(guide, size), answer.camera.resized(size)
        self.units_per_meter = answer.facts["units_per_meter"]
        coarse = self._steadier(answer.coarse, depth, camera)
        return replace(answer, coarse=coarse, read_guide=guide.view)


def require_steadiable(source: Modality, target: Modality) -> None:
    if not (isinstance(source, Metric) and isinstance(target, Categorical)):
        raise InputError("a sequence is steadied by its depth: use a route from depth to classes")


def unlabelled(data: bytes, source: Modality, target: Modality, fov: float) -> MapAnswer:
    """The answer to a frame that is all holes."""
    with opened(io.BytesIO(data), MAX_PIXELS, DEPTH_FORMATS, "") as decoder:
        size = decoder.size
    coarse, holes = np.zeros((1, 1, target.channels), np.float16), np.zeros(size[::-1], np.float32)
    return MapAnswer(coarse, holes.view, source, target, Camera.with_fov(fov, size), {"fov": fov})
