"""A stream's events, as lines of JSON or as server-sent events."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from hopmix.worker.protocol import RawFrame

LAST_ID = "done"


def event(sse: bool, name: str, fields: Mapping[str, Any]) -> bytes:
    """An event's id is its hop. An error has none, so that a caller can resume from before it."""
    # In ASCII, since some clients also end a line at Unicode's separators.
    text = to_json({"event": name, **fields}, ensure_ascii=True).decode()
    if not sse:
        return f"{text}\n".encode()
    id = {"start": 0, "frame": fields.get("hop"), "done": LAST_ID}.get(name)
    head = "" if id is None else f"id: {id}\n"
    return f"{head}event: {name}\ndata: {text}\n\n".encode()


def frame_event(sse: bool, frame: RawFrame, media_type: str) -> tuple[bytes, bytes]:
    """What comes before the image's base64, and what comes after."""
    hybridness = None if frame.hybridness is None else round(frame.hybridness, 3)
    fields = {"hop": frame.hop, "hybridness": hybridness, "media_type": media_type, "image": "*"}
    head, _, tail = event(sse, "frame", fields).rpartition(b"*")
    return head, tail
