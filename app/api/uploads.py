"""Request bodies: received within the limits, and decoded within a bounded memory."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from io import BytesIO
from multiprocessing import get_context
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

import anyio
from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from hopmix.app.settings import Settings
from hopmix.app.tasks.frames import Read
from hopmix.app.tasks.spool import IN_MEMORY_BYTES
from hopmix.models.errors import InputError, TooLarge
from hopmix.models.files.open import MAX_PIXELS, first_bytes, pixels_in
from hopmix.models.files.photos import Photo, read_photo
from hopmix.worker.protocol import Failure

T = TypeVar("T")
Files = dict[str, IO[bytes]]

IDLE_SECONDS = 30
LANES = {1_100_000: 4, 16_000_000: 2, MAX_PIXELS: 1}
"""Pixels, and how many images up to that size are decoded at once: small never waits for large."""


class Uploads:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lanes = {pixels: anyio.CapacityLimiter(width) for pixels, width in LANES.items()}
        self.spooled = 0

    async def run(self, pixels: int, work: Callable[[], T]) -> T:
        """Do `work` on an image of this size, off the event loop."""
        return await anyio.to_thread.run_sync(work, limiter=self._lane(pixels))

    async def measure(self, files: Iterable[IO[bytes]]) -> int:
        """The pixels of the largest file, by its header."""
        return await self.run(0, lambda: max(map(pixels_in, files)))

    async def decode(self, pixels: int, read: Callable[[], T]) -> T:
        """`run`, unless too many images of this size are waiting already."""
        if self._lane(pixels).statistics().tasks_waiting >= self.settings.max_queue:
            raise Failure(429, "too many images are waiting to be read: try again shortly")
        return await self.run(pixels, read)

    def _lane(self, pixels: int) -> anyio.CapacityLimiter:
        return self.lanes[next((limit for limit in LANES if pixels <= limit), MAX_PIXELS)]

    def reserve(self, size: int, cleanup: AsyncExitStack) -> None:
        """Count so many bytes of the temporary folder against its limit, until `cleanup`."""
        if size > IN_MEMORY_BYTES and self.spooled + size > self.settings.max_spooled_bytes:
            raise Failure(429, _NO_ROOM)
        self.spooled += size
        cleanup.callback(self._give_back, lambda: size)

    def _give_back(self, size: Callable[[], int]) -> None:
        self.spooled -= size()

    @asynccontextmanager
    async def receive(self, request: Request, optional: Sequence[str] = ()) -> AsyncIterator[Files]:
        """The raw body as `image`, or the multipart files `image` and any of `optional`."""
        self._check_size(int(request.headers.get("content-length", 0)))
        async with AsyncExitStack() as cleanup:
            chunks = self.counted(request.stream(), cleanup)
            cleanup.push_async_callback(chunks.aclose)
            head = await anext(chunks, b"")
            declared = request.headers.get("content-type", "").lower().startswith("multipart/")
            if declared and head.lstrip(b"\r\n")[:1] in (b"-", b""):
                try:
                    form = await MultiPartParser(
                        request.headers, _joined(head, chunks), max_files=8, max_fields=8
                    ).parse()
                except MultiPartException as error:
                    raise InputError(
                        f"the form cannot be read ({error.message}): {_HOW}"
                    ) from error
                cleanup.push_async_callback(form.close)
                yield _files_of(form, optional)
            else:
                with SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
                    body = UploadFile(file)  # type: ignore[arg-type]
                    async for chunk in _joined(head, chunks):
                        await body.write(chunk)
                    yield {"image": file}

    async def counted(
        self, stream: AsyncIterator[bytes], cleanup: AsyncExitStack
    ) -> AsyncGenerator[bytes]:
        """An upload's chunks, counted against the limits until `cleanup`."""
        size = 0
        cleanup.callback(self._give_back, lambda: size)
        while True:
            try:
                with anyio.fail_after(IDLE_SECONDS):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise Failure(
                    408, f"the upload stalled for {IDLE_SECONDS} s: send it again"
                ) from None
            if chunk is None:
                return
            size, self.spooled = size + len(chunk), self.spooled + len(chunk)
            self._check_size(size)
            if self.spooled > self.settings.max_spooled_bytes and size > IN_MEMORY_BYTES:
                raise Failure(429, _NO_ROOM)
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > (limit := self.settings.max_upload_bytes):
            raise TooLarge(
                f"the upload is over the limit of {limit / 2**20:g} MiB: shrink or compress it"
            )


def reader_for(file: IO[bytes], pixels: int) -> Read:
    """`read_photo`, or for a very large WebP the same in a child process."""
    is_huge_webp = pixels > list(LANES)[-2] and first_bytes(file)[8:12] == b"WEBP"
    return _read_in_child if is_huge_webp else read_photo


def _read_in_child(file: IO[bytes], **options: Any) -> Photo:
    file.seek(0)
    # Pillow holds the GIL while it decodes a WebP, which at this size takes over a second.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(read_photo, BytesIO(file.read()), **options).result()


_NO_ROOM = "too many large uploads are waiting: try again shortly"
_HOW = "send the file as the raw body, or as a field named image (curl -F image=@FILE)"


async def _joined(head: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    yield head
    async for chunk in rest:
        yield chunk


def _files_of(form: FormData, optional: Sequence[str]) -> Files:
    files: Files = {}
    for name, value in form.multi_items():
        # A file input that was left blank comes as empty text, or as an empty file with no name.
        if not (value.size or value.filename if isinstance(value, UploadFile) else value):
            continue
        if name not in (allowed := ("image", *optional)):
            raise InputError(
                f"the form has the field {name[:40]!r}, but only {' and '.join(allowed)} can be "
                f"used, and options go in the URL: {_HOW}"
            )
        if name in files:
            raise InputError(f"the form has two fields named {name}: send one image a request")
        if not isinstance(value, UploadFile):
            raise InputError(f"the field {name} is text, not a file (is the @ missing?): {_HOW}")
        files[name] = value.file
    if "image" not in files:
        raise InputError(f"the form has no complete file named image: {_HOW}")
    return files
