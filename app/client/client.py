"""The Python client: the same calls on a server, or in this process when there is no URL.

A call's `options` are those of its HTTP route: the fields of `ChainOptions` or `PredictionOptions`.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from typing import Any, Self, TypedDict, TypeVar, Unpack

from hopmix.app.client.in_process import InProcess
from hopmix.app.client.inputs import Source, read_source
from hopmix.app.client.recording import Recording, require_steadiable, unlabelled
from hopmix.app.client.remote import Remote
from hopmix.app.client.results import Frame, HopmixError, Prediction
from hopmix.app.settings import Settings, load_settings
from hopmix.app.tasks.formats import CHAIN_FILES
from hopmix.app.tasks.map_answer import MapAnswer
from hopmix.app.tasks.options import ChainOptions, PredictionOptions
from hopmix.app.tasks.zero_pair import PredictionRequest, split_route
from hopmix.models.card import Card, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.files.depth import ALL_HOLES
from hopmix.models.schema import validated
from hopmix.worker.protocol import CardT, Failure

T = TypeVar("T")


class Setup(TypedDict, total=False):
    key: str | None
    """A server's; by default HOPMIX_API_KEY."""
    patience: float
    """Seconds to go on trying a server that is busy or has gone away; 120 by default."""
    models: str | os.PathLike[str] | None
    """In process: a folder of model folders."""
    device: str | None
    precision: str | None


class AsyncClient:
    def __init__(self, url: str | None = None, **setup: Unpack[Setup]) -> None:
        own = {name: setup.get(name) for name in ("models", "device", "precision")}
        with _as_hopmix_errors():
            if unknown := setup.keys() - Setup.__annotations__.keys():
                raise TypeError(f"no such option: {unknown.pop()}")
            if url and any(own.values()):
                raise InputError("a server has its own models, device and precision: drop them")
            key = setup.get("key") or os.environ.get("HOPMIX_API_KEY")
            self._transport = (
                Remote(url, key, setup.get("patience", 120))
                if url
                else InProcess(load_settings(own))
            )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def models(self) -> dict[str, Card]:
        with _as_hopmix_errors():
            return await self._transport.models()

    async def card(self, model: str, kind: type[CardT]) -> CardT:
        with _as_hopmix_errors():
            return await self._transport.card(model, kind)

    async def translate(self, image: Source, **options: Any) -> AsyncGenerator[Frame]:
        """Each hop's frame, as soon as it is made. Stopping early cancels the rest."""
        with _as_hopmix_errors():
            asked, data = _chain_options(options), await _read(image, is_photo=True)
            async with aclosing(self._transport.frames(data, asked)) as frames:
                async for frame in frames:
                    yield frame

    async def render(self, image: Source, format: str = "last", **options: Any) -> bytes:
        """One file: the `last` frame, a `strip`, `gif` or `mp4` of the hops, or a `zip`."""
        with _as_hopmix_errors():
            if format not in CHAIN_FILES:
                raise InputError(f"format: choose from {', '.join(CHAIN_FILES)}, not {format!r}")
            asked = _chain_options(options, format)
            return await self._transport.picture(await _read(image, is_photo=True), asked)

    async def predict(
        self,
        route: str,
        image: Source,
        *,
        fuse: Source | None = None,
        recording: Recording | None = None,
        **options: Any,
    ) -> Prediction:
        """Along a route such as `depth-to-seg`. `fuse` is an aligned photo of the same view."""
        async with recording.turn() if recording else nullcontext() as before:
            with _as_hopmix_errors():
                names, asked = split_route(route), validated(PredictionOptions, options)
                card = await self.card(asked.model, MixMatchCard)
                PredictionRequest.check(card, *names, asked, Settings.model_construct())
                source, target = (card.modalities[name] for name in names)
                if recording:
                    require_steadiable(source, target)
                    units = asked.units_per_meter or recording.units_per_meter
                    asked = asked.model_copy(update={"units_per_meter": units})
                files = {"image": await _read(image, is_photo=False)}
                if fuse is not None:
                    files[card.anchor] = await _read(fuse, is_photo=True)

            async def ask(**changes: Any) -> MapAnswer:
                with _as_hopmix_errors():
                    return await self._transport.predict(
                        *names, files, asked.model_copy(update=changes)
                    )

            try:
                answer = await (recording.answer(ask, before) if recording else ask())
            except HopmixError as error:
                if not (recording and error.detail.startswith(ALL_HOLES)):
                    raise
                answer, recording = unlabelled(files["image"], source, target, card.fov), None
            if recording:
                answer = await asyncio.to_thread(recording.steadied, answer)
        return await asyncio.to_thread(Prediction.of, answer)


class Client:
    """`AsyncClient` on a loop of its own, so it works from any thread, and in a notebook."""

    def __init__(self, url: str | None = None, **setup: Unpack[Setup]) -> None:
        self._client, self._loop = AsyncClient(url, **setup), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        async def finish() -> None:
            await self._client.close()
            await self._loop.shutdown_asyncgens()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:  # of threads that still wait, and of dropped generators
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        if self._thread.is_alive():
            self._wait(finish())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def models(self) -> dict[str, Card]:
        return self._wait(self._client.models())

    def translate(self, image: Source, **options: Any) -> Generator[Frame]:
        """Each hop's frame, as soon as it is made. Stopping early cancels the rest."""
        frames = self._client.translate(image, **options)

        async def following() -> Frame | None:
            return await anext(frames, None)

        # Once dropped, `frames` is closed by its loop.
        while frame := self._wait(following()):
            yield frame

    def render(self, image: Source, format: str = "last", **options: Any) -> bytes:
        """One file: the `last` frame, a `strip`, `gif` or `mp4` of the hops, or a `zip`."""
        return self._wait(self._client.render(image, format, **options))

    def predict(self, route: str, image: Source, **options: Any) -> Prediction:
        """Along a route such as `depth-to-seg`. It also takes `fuse` and `recording`."""
        return self._wait(self._client.predict(route, image, **options))

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        if not self._thread.is_alive():
            call.close()
            raise RuntimeError("this Client is closed, or was made before a fork: make a new one")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C


def _chain_options(options: dict[str, Any], format: str | None = None) -> ChainOptions:
    if "format" in options:
        raise TypeError("translate gives frames: for a strip or a GIF, call render")
    return validated(ChainOptions, {**options, "format": format})


async def _read(source: Source, is_photo: bool) -> bytes:
    if isinstance(source, bytes):
        return source
    return await asyncio.to_thread(read_source, source, is_photo)


@contextmanager
def _as_hopmix_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, Failure) as error:
        raise HopmixError(str(error), error.status) from None
