import importlib
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from harness import toys
from harness.serving import opened, saved, submit, translate, wait_for
from hopmix.app.api.schemas import Event, PredictionJson, Status

DEPTH = saved(toys.room()["depth"])
SETTINGS = {
    "package_name_override": "generated",
    "content_type_overrides": {"image/png": "application/octet-stream"},
    "post_hooks": [f"{Path(sys.executable).with_name('ruff')} format ."],
}


def test_a_generated_client_does_a_job_from_start_to_end(
    server, cat, tmp_path, monkeypatch, request
):
    (tmp_path / "spec.json").write_text(server.http.get("/openapi.json").text)
    (tmp_path / "settings.json").write_text(json.dumps(SETTINGS))
    command = Path(sys.executable).with_name("openapi-python-client"), "generate", "--meta=none"
    flags = "--path=spec.json", "--config=settings.json", "--fail-on-warning"
    ran = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    monkeypatch.syspath_prepend(tmp_path)
    generated, models, types = (
        importlib.import_module(f"generated{name}") for name in ("", ".models", ".types")
    )
    client = generated.Client(server.url, raise_on_unexpected_status=True)
    request.addfinalizer(client.get_httpx_client().close)

    def call(operation, *path, **options):
        module = importlib.import_module(f"generated.api.default.{operation}")
        return module.sync_detailed(*path, client=client, **options).parsed

    def file(data):
        return types.File(io.BytesIO(data), "upload")

    cards = {card.name: card for card in call("list_models")}
    assert (cards["toy"].domains, cards["indoor"].kind) == (["day", "night"], "mixmatch")
    body = models.TranslateFilesBody(image=file(cat))
    job = call("translate", body=body, model="toy", hops=2, prefer="respond-async").job
    wait_for(lambda: call("get_job", job).status == "done")
    assert opened(call("get_frame", job, 2).payload.read()).size == (48, 32)
    lines = call("get_result", job).payload.read().splitlines()
    assert models.FrameEvent.from_dict(json.loads(lines[2])).hop == 2
    call("delete_job", job)
    assert call("get_job", job).status == 404
    labels = call("zero_pair", "depth", "seg", body=file(DEPTH))
    assert np.shape(opened(labels.payload.read())) == (64, 96)
    assert "no modality" in call("zero_pair", "heat", "seg", body=file(DEPTH)).detail


def test_the_schemas_name_every_field_that_is_sent(http, cat):
    def check(schema, sent):
        parsed = TypeAdapter(schema).validate_python(sent)
        assert parsed.model_dump(mode="json", exclude_unset=True) == sent

    events = [*translate(http, cat, hops=1), *translate(http, cat, model="broken")]
    assert {event["event"] for event in events} == {"start", "frame", "done", "error"}
    for event in events:
        check(Event, event)
    for url, body in [("depth-to-seg", DEPTH), ("rgb-to-depth", cat)]:
        check(PredictionJson, http.post(f"/zero-pair/{url}?format=json", content=body).json())
    later = {"prefer": "respond-async"}
    check(Status, http.post("/zero-pair/depth-to-seg", content=DEPTH, headers=later).json())
    job = submit(http, cat, hops=1)
    http.get(f"{job}/result")
    assert {"subjects", "total_ms"} < http.get(job).json().keys()


def test_the_blank_second_file_that_docs_sends_is_ignored_on_any_route(http, cat):
    for route, image in [("rgb-to-seg", cat), ("depth-to-seg", DEPTH)]:
        sent = http.post(f"/zero-pair/{route}", files={"image": image, "rgb": (None, "")})
        assert sent.content == http.post(f"/zero-pair/{route}", content=image).content
