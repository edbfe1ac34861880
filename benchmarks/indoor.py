"""`hopmix evaluate indoor` through the HTTP API: python -m benchmarks.indoor DATA [HOLES...]"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from harness.serving import opened, saved, serving
from hopmix.models import folders
from hopmix.models.files.depth import depth_image
from hopmix.training.mixmatch.evaluate import evaluate_maps


def predict(http, source, target, values, fov, anchor):
    files = {"image": saved(depth_image(values) if source == "depth" else values, compress_level=1)}
    if anchor is not None:
        files["rgb"] = saved(anchor, compress_level=1)
    # All is stated, so that the doubts about a map's unit and turn leave no scene unscored.
    options = {"turn": 0, "fov": fov, "units_per_meter": 1000 if source == "depth" else None}
    stated = {name: value for name, value in options.items() if value is not None}
    response = http.post(f"/zero-pair/{source}-to-{target}", files=files, params=stated)
    assert response.status_code == 200, response.text
    answer = np.asarray(opened(response.content))
    return answer / np.float32(1000) if target == "depth" else answer


def main(data, *holes):
    card = folders.read_card(folders.SHIPPED / "indoor")
    with serving() as server:
        report = evaluate_maps(card, partial(predict, server.http), data, holes)
    print(report.markdown())
    report.save(Path("runs/indoor-http"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
