"""What FastAPI cannot infer about routes that read their own bodies and write their own answers."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from hopmix.app.api.errors import MEDIA_TYPE, Problem
from hopmix.app.api.schemas import Event, PredictionJson, Status
from hopmix.app.api.submit import MAX_KEY

Responses = dict[int | str, dict[str, Any]]

REFERENCE = "#/components/schemas/{model}"
FILE = {"type": "string", "format": "binary"}
DESCRIBED = {
    "application/x-ndjson": Event,
    "application/json": PredictionJson,
    MEDIA_TYPE: Problem,
}


def _content(*media_types: str) -> dict[str, Any]:
    named = {m: {"$ref": REFERENCE.format(model=kind.__name__)} for m, kind in DESCRIBED.items()}
    data = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": named["application/x-ndjson"],
    }
    events = {"itemSchema": {"type": "object", "required": ["data"], "properties": {"data": data}}}
    return {
        media: events if media == "text/event-stream" else {"schema": named.get(media, FILE)}
        for media in media_types
    }


def problems(*statuses: int) -> Responses:
    about = {"description": "The detail names the cause and the remedy"}
    return {status: about | {"content": _content(MEDIA_TYPE)} for status in statuses}


def answers(*media_types: str, accepted: bool = False) -> Responses:
    later: Responses = {202: {"model": Status, "description": "With Prefer: respond-async"}}
    return {200: {"content": _content(*media_types)}, **(later if accepted else {})}


def complete(app: FastAPI) -> None:
    """Add the schemas that `problems` and `answers` refer to."""
    infer = app.openapi

    def document() -> dict[str, Any]:
        if not app.openapi_schema:
            models = [(model, "serialization") for model in DESCRIBED.values()]
            _, found = models_json_schema(models, ref_template=REFERENCE)  # type: ignore[arg-type]
            components = infer()["components"]
            components["schemas"] = found["$defs"] | components["schemas"]
        return infer()

    app.openapi = document  # type: ignore[method-assign]


def upload_schema(**fields: str) -> dict[str, Any]:
    """The body and the headers of a POST."""
    properties = {name: FILE | {"description": text} for name, text in fields.items()}
    form = {"type": "object", "required": ["image"], "properties": properties}
    content = {
        "multipart/form-data": {"schema": form},
        "application/octet-stream": {"schema": FILE},
    }
    headers = {
        "Prefer": ("`respond-async` answers 202 once the job is queued, with its Location", {}),
        "Idempotency-Key": (
            "A repeat of the request gets the first one's job, which outlives a hang-up",
            {"minLength": 1, "maxLength": MAX_KEY},
        ),
    }
    parameters = [
        {"name": name, "in": "header", "description": text, "schema": {"type": "string"} | bounds}
        for name, (text, bounds) in headers.items()
    ]
    return {"requestBody": {"required": True, "content": content}, "parameters": parameters}
