"""The client's calls in the caller's own process, on the server's scheduler and engine."""

import asyncio
import io
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hopmix.app.client.results import Frame
from hopmix.app.settings import Settings
from hopmix.app.tasks.frames import PreparedChain
from hopmix.app.tasks.map_answer import MapAnswer
from hopmix.app.tasks.options import ChainOptions, PredictionOptions
from hopmix.app.tasks.search import PreparedSearch
from hopmix.app.tasks.translate import ChainRequest
from hopmix.app.tasks.zero_pair import PredictionRequest, PreparedPrediction
from hopmix.models import folders
from hopmix.models.card import Card, HopperCard, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.stored import StoredModel
from hopmix.worker.protocol import CardT, Failure, RawFrame, pick_card
from hopmix.worker.scheduler import Chain, Step

if TYPE_CHECKING:
    from hopmix.worker.in_process import InProcessWorker

T = TypeVar("T")


class InProcess:
    """A model is loaded when it is first used."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.worker: InProcessWorker | None = None
        self.loaded: dict[str, tuple[Card, Step]] = {}
        self.loading = threading.Lock()
        self.codecs = asyncio.Semaphore(min(4, settings.threads))  # each may hold a huge photo

    async def close(self) -> None:
        worker, self.worker, self.loaded = self.worker, None, {}
        if worker:
            await asyncio.to_thread(worker.close)

    async def models(self) -> dict[str, Card]:
        cards = {}
        for name, path in folders.model_folders(self.settings.models).items():
            with suppress(InputError):  # it says why when it is asked for by name
                cards[name] = folders.read_card(path)
        return cards

    async def card(self, model: str, kind: type[CardT]) -> CardT:
        if ((path := self._path(model)) / folders.CARD_FILE).exists():
            return pick_card({model: folders.read_card(path)}, model, kind)
        return pick_card(await self.models(), model, kind)

    async def frames(self, image: bytes, options: ChainOptions) -> AsyncGenerator[Frame]:
        prepared, step = await self._chain(image, options)
        found = prepared.spec.choice.subjects if prepared.spec.choice else ()
        async with aclosing(self._run(prepared, step)) as frames:
            async for frame in frames:
                as_file = prepared.spec.encoding == "tiff" or not prepared.spec.is_rgb8
                draw: Callable[[], Any] = partial(
                    prepared.body if as_file else prepared.picture, frame
                )
                picture = await self._off_loop(draw) if prepared.spec.full else draw()
                reading = frame.hybridness and round(frame.hybridness, 3)
                yield Frame(frame.hop, reading, prepared.spec.encoding, picture, found)

    async def picture(self, image: bytes, options: ChainOptions) -> bytes:
        prepared, step = await self._chain(image, options)
        frames = [frame async for frame in self._run(prepared, step)]
        parts = prepared.write(frames[-1:] if prepared.spec.chain_format.only_last else frames)
        return await self._off_loop(partial(b"".join, parts))

    async def predict(
        self, source: str, target: str, files: Mapping[str, bytes], options: PredictionOptions
    ) -> MapAnswer:
        card, step = await self._model(options.model, MixMatchCard)
        asked = PredictionRequest.check(card, source, target, options, self.settings)
        if extra := files.keys() - {"image", *asked.fusable}:
            raise InputError(f"{extra.pop()} cannot be fused on this route: leave it out")
        opened = {name: io.BytesIO(data) for name, data in files.items()}
        prepared = await self._off_loop(partial(asked.prepare, opened))
        (frame,) = [frame async for frame in self._run(prepared, step)]
        return prepared.answer(frame)

    async def _chain(self, image: bytes, options: ChainOptions) -> tuple[PreparedChain, Step]:
        card, step = await self._model(options.model, HopperCard)
        asked = ChainRequest.check(card, options, self.settings)
        file, choice = io.BytesIO(image), None
        if asked.searches:
            search = await self._off_loop(partial(asked.search, file))
            (answer,) = [frame async for frame in self._run(search, step)]
            choice = search.choose(answer)
        prepared = partial(asked.prepare, file, choice)
        return await self._off_loop(prepared), step

    async def _off_loop(self, work: Callable[[], T]) -> T:
        async with self.codecs:
            return await asyncio.to_thread(work)

    async def _run(
        self, prepared: PreparedChain | PreparedSearch | PreparedPrediction, step: Step
    ) -> AsyncGenerator[RawFrame]:
        def deliver(result: RawFrame | Failure) -> bool:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(results.put_nowait, result)
            return wanted

        if not self.worker:
            raise Failure(503, "the client has been closed")
        loop, wanted = asyncio.get_running_loop(), True
        results: asyncio.Queue[RawFrame | Failure] = asyncio.Queue()
        self.worker.submit(Chain("", prepared.spec.task, prepared.inputs, step), deliver)
        try:
            while wanted:
                if isinstance(result := await results.get(), Failure):
                    raise result
                wanted = not result.last
                yield result
        finally:
            wanted = False

    def _path(self, model: str) -> Path:
        return folders.model_folders(self.settings.models).get(model, Path(model))

    async def _model(self, name: str, kind: type[CardT]) -> tuple[CardT, Step]:
        if name not in self.loaded:
            await self.card(name, kind)
            await asyncio.to_thread(self._load, name)
        card, step = self.loaded[name]
        return pick_card({name: card}, name, kind), step

    def _load(self, name: str) -> None:
        from hopmix.worker.engine.engine import Engine
        from hopmix.worker.in_process import InProcessWorker

        with self.loading:
            if not self.worker:
                own = self.settings
                engine = Engine(own.device, own.precision, own.threads, own.cuda_graphs, own.cache)
                self.worker = InProcessWorker(engine, engine.scheduler(own.batch_pixels))
            if name not in self.loaded:
                model = StoredModel.open(self._path(name))
                self.loaded[name] = model.card, self.worker.engine.open(model)
