"""Latency, for Prometheus. A label is a served model's name, never a caller's text."""

from prometheus_client import Histogram

from hopmix.worker.protocol import Task

BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

FIRST_FRAME = Histogram(
    "hopmix_first_frame_seconds",
    "From submitting a job to its first frame",
    ["model"],
    buckets=BUCKETS,
)
LAST_FRAME = Histogram(
    "hopmix_last_frame_seconds",
    "From submitting a job to its last frame",
    ["model"],
    buckets=BUCKETS,
)


def observe(task: Task, hop: int, seconds: float) -> None:
    if hop == 1:
        FIRST_FRAME.labels(task.model).observe(seconds)
    if hop == task.hops:
        LAST_FRAME.labels(task.model).observe(seconds)
