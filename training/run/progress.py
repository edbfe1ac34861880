"""What a run shows of itself: a progress bar, sample grids, log.jsonl and TensorBoard events."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

from hopmix.training.run.trainer import Review

CURVE_STEPS = 10
OUTPUTS = ("log.jsonl", "samples/step-*.png", "tensorboard/events.out.*", "reviews/step-*/*")


class ProgressLog:
    def __init__(self, out: Path, steps: int, progress: float) -> None:
        self.out = out
        self.totals: dict[str, tuple[float, int]] = {}
        if steps:
            tqdm.write(f"Resuming {out} at step {steps}")
        else:
            (out / OUTPUTS[0]).write_text("")  # emptied and not removed, since it is the run's lock
            for old in (path for pattern in OUTPUTS[1:] for path in out.glob(pattern)):
                old.unlink()
        for folder in ("samples", "tensorboard"):
            (out / folder).mkdir(exist_ok=True)
        # Not SummaryWriter, whose thread dies on a full disk and leaves the run waiting for it.
        self.board = EventsWriter(str(out / "tensorboard" / "events"))
        # What a killed run logged past its checkpoint is about to happen again.
        self._event(steps + 1, file_version="brain.Event:2")
        self._event(steps + 1, session_log=SessionLog(status=SessionLog.START))
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1, initial=progress, bar_format=shape, mininterval=1)

    def step(self, steps: int, progress: float, losses: Mapping[str, float]) -> None:
        for name, loss in losses.items():
            total, count = self.totals.get(name, (0, 0))
            self.totals[name] = total + loss, count + 1
            if steps % CURVE_STEPS == 1:
                self._event(steps, summary=summary.scalar(f"loss/{name}", loss))
        self.bar.set_postfix({"step": str(steps)} | self._means(), refresh=False)
        self.bar.update(progress - self.bar.n)

    def review(self, steps: int, minutes: float, review: Review) -> None:
        review.grid.save(self.out / "samples" / f"step-{steps:07}.png")
        grid = summary.image("held_out", np.asarray(review.grid), dataformats="HWC")
        self._event(steps, summary=grid)
        scores = review.scores | {"merit": review.merit}
        for name, score in scores.items():
            tag = f"held_out/{name.replace(' ', '_').replace('+', '_and_')}"
            self._event(steps, summary=summary.scalar(tag, score))
        line = {"steps": steps, "minutes": minutes, "losses": self._means(), "held_out": scores}
        with (self.out / "log.jsonl").open("a") as log:
            print(json.dumps(line), file=log)
        self.totals.clear()

    def close(self) -> None:
        self.bar.close()
        self.board.close()

    def _event(self, steps: int, **content: Any) -> None:
        self.board.write_event(Event(step=steps, wall_time=time.time(), **content))
        self.board.flush()

    def _means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items()}
