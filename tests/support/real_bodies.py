"""A schemathesis hook: random bytes are never an image, so half of its valid cases get one."""

import itertools
from pathlib import Path

import schemathesis

STATIC = Path(__file__).parents[2] / "app" / "static"
TURNS = itertools.cycle([True, False])


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.method == "POST" and case.meta.generation.mode.is_positive and next(TURNS):
        name = "cat.jpg" if case.path == "/translate" else "room-depth.png"
        case.body, case.media_type = (STATIC / name).read_bytes(), "application/octet-stream"
        (case.query or {}).pop("model", None)
