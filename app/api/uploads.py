"""Request bodies: received within the limits, and decoded within a bounded memory."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from io import BytesIO
from multiprocessing import get_context
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

import anyio
from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from hopmix.app.settings import Settings
from hopmix.models.errors import InputError, TooLarge, TooManyPixels
from hopmix.models.files.open import MAX_PIXELS, first_bytes
from hopmix.models.files.photos import Photo, read_photo
from hopmix.worker.protocol import Failure

T = TypeVar("T")
Files = dict[str, IO[bytes]]

IN_MEMORY_BYTES = 1 << 20
IDLE_SECONDS = 30
QUICK_PIXELS, QUICK_BYTES = 256 * 128, 1 << 16
"""Such an image is read or written in less time than it takes to hand it to a thread."""
LANES = {1_100_000: 4, 16_000_000: 2, MAX_PIXELS: 1}
"""Pixels, and how many images up to that size are decoded at once: small never waits for large."""


class Uploads:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lanes = {pixels: anyio.CapacityLimiter(width) for pixels, width in LANES.items()}
        self.spooled = 0

    def lane(self, pixels: int) -> anyio.CapacityLimiter:
        """To be held while an image of this size is in memory."""
        return self.lanes[self._lane(pixels)]

    async def run(self, pixels: int, work: Callable[[], T]) -> T:
        """Do `work` on an image of this size, off the event loop."""
        return await anyio.to_thread.run_sync(work, limiter=self.lane(pixels))

    async def decode(self, read: Callable[[int], T], max_pixels: int) -> T:
        """Call `read` with a limit on pixels; a header that passes it names the lane to use."""
        lane = self._lane(0)
        while True:
            if self.lanes[lane].statistics().tasks_waiting >= self.settings.max_queue:
                raise Failure(429, "too many images are waiting to be read: try again shortly")
            try:
                return await self.run(lane, partial(read, min(lane, max_pixels)))
            except TooManyPixels as error:
                if error.pixels > max_pixels:
                    raise TooManyPixels(*error.size, max_pixels) from None
                lane = self._lane(error.pixels)

    def _lane(self, pixels: int) -> int:
        return next((limit for limit in LANES if pixels <= limit), MAX_PIXELS)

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

        def give_back() -> None:
            self.spooled -= size

        cleanup.callback(give_back)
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
                raise Failure(429, "too many large uploads are waiting: try again shortly")
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > (limit := self.settings.max_upload_bytes):
            raise TooLarge(
                f"the upload is over the limit of {limit / 2**20:g} MiB: shrink or compress it"
            )


def is_quick(file: IO[bytes]) -> bool:
    """Whether it can be read on the event loop, if its header says that its pixels are few.

    Only a JPEG of one scan and a short header: more scans, metadata or PNG chunks can be slow.
    """
    file.seek(0)
    data, scan = file.read(QUICK_BYTES + 1), b"\xff\xda"
    small = len(data) <= QUICK_BYTES and data.startswith(b"\xff\xd8\xff")
    return small and data.count(scan) == 1 and scan in data[:1024]


def read_upload(file: IO[bytes], max_pixels: int, **options: Any) -> Photo:
    """`read_photo`, kept from holding up the other streams."""
    if max_pixels <= list(LANES)[-2] or first_bytes(file)[8:12] != b"WEBP":
        return read_photo(file, max_pixels=max_pixels, **options)
    # Pillow holds the GIL while it decodes a WebP, which at this size takes over a second.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(
            read_photo, BytesIO(file.read()), max_pixels=max_pixels, **options
        ).result()


_HOW = "send the file as the raw body, or as a field named image (curl -F image=@FILE)"


async def _joined(head: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    yield head
    async for chunk in rest:
        yield chunk


def _files_of(form: FormData, optional: Sequence[str]) -> Files:
    files: Files = {}
    for name, value in form.multi_items():
        if name not in (allowed := ("image", *optional)):
            raise InputError(
                f"the form has the field {name[:40]!r}, but only {' and '.join(allowed)} can be "
                f"used, and options go in the URL: {_HOW}"
            )
        if name in files:
            raise InputError(f"the form has two fields named {name}: send one image a request")
        if isinstance(value, UploadFile):
            # A browser sends a file input that was left blank as an empty file with no name.
            if value.size or value.filename:
                files[name] = value.file
        elif value:
            raise InputError(f"the field {name} is text, not a file (is the @ missing?): {_HOW}")
    if "image" not in files:
        raise InputError(f"the form has no complete file named image: {_HOW}")
    return files
