"""What a run shows of itself: a progress bar, sample grids, log.jsonl and TensorBoard events."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter
from tqdm import tqdm

from hopmix.training.run.trainer import Review

CURVE_STEPS = 10
OUTPUTS = ("log.jsonl", "samples/step-*.png", "tensorboard/events.out.*")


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
        (out / "samples").mkdir(exist_ok=True)
        # What a killed run logged past its checkpoint is about to happen again.
        self.board = SummaryWriter(str(out / "tensorboard"), purge_step=steps + 1, flush_secs=10)
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1, initial=progress, bar_format=shape, mininterval=1)

    def step(self, steps: int, progress: float, losses: Mapping[str, float]) -> None:
        for name, loss in losses.items():
            total, count = self.totals.get(name, (0, 0))
            self.totals[name] = total + loss, count + 1
            if steps % CURVE_STEPS == 1:
                self.board.add_scalar(f"loss/{name}", loss, steps)
        self.bar.set_postfix({"step": str(steps)} | self._means(), refresh=False)
        self.bar.update(progress - self.bar.n)

    def review(self, steps: int, minutes: float, review: Review) -> None:
        review.grid.save(self.out / "samples" / f"step-{steps:07}.png")
        self.board.add_image("held_out", np.asarray(review.grid), steps, dataformats="HWC")
        scores = review.scores | {"merit": review.merit}
        for name, score in scores.items():
            self.board.add_scalar(
                f"held_out/{name.replace(' ', '_').replace('+', '_and_')}", score, steps
            )
        line = {"steps": steps, "minutes": minutes, "losses": self._means(), "held_out": scores}
        with (self.out / "log.jsonl").open("a") as log:
            print(json.dumps(line), file=log)
        self.totals.clear()

    def close(self) -> None:
        self.bar.close()
        self.board.close()

    def _means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items()}
