"""Sends encoded files in bounded memory, however slowly the client reads."""

import io
from collections.abc import Iterator, Mapping
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import pybase64
from fastapi import Response
from fastapi.responses import StreamingResponse

CHUNK = 3 << 18
"""Bytes sent at a time: a multiple of 3, so that base64 needs no padding between them."""


def spooled(body: bytes) -> IO[bytes]:
    """Wrap `body` as a file: in memory if it is small, and otherwise on disk."""
    if len(body) <= CHUNK:
        return io.BytesIO(body)
    file = TemporaryFile()  # noqa: SIM115 `chunks` closes it
    file.write(body)
    file.seek(0)
    return file


def chunks(body: IO[bytes]) -> Iterator[bytes]:
    with body:
        yield from iter(partial(body.read, CHUNK), b"")


def in_base64(head: bytes, body: IO[bytes], tail: bytes) -> Iterator[bytes]:
    """Yield `head`, the body in base64 and `tail`, as one chunk if the body is small."""
    pieces = map(pybase64.b64encode, chunks(body))
    held = head + next(pieces)
    for piece in pieces:
        yield held
        held = piece
    yield held + tail


def response(body: IO[bytes], media_type: str, headers: Mapping[str, str]) -> Response:
    if isinstance(body, io.BytesIO):
        return Response(body.getvalue(), 200, headers, media_type)
    length = {"Content-Length": str(body.seek(0, io.SEEK_END))}
    body.seek(0)
    return StreamingResponse(chunks(body), 200, {**headers, **length}, media_type)
