"""Every Redis key that hopmix adds to RQ's, and every lifetime. All of the keys expire."""

from pathlib import Path

from pydantic_core import to_json
from rq.defaults import RQ_KEY_PREFIX

QUEUE = "hopmix"
NAMESPACE = "hopmix:" if RQ_KEY_PREFIX == "rq" else f"{RQ_KEY_PREFIX}:hopmix:"

# Each of these is followed by a job's id.
JOB = f"{NAMESPACE}job:"
"""A job's terms, its output spec and its outcome."""
INPUT = f"{NAMESPACE}input:"
"""Its pixels. A worker goes on only while they exist, which is until a cancel or the deadline."""
UPLOAD = f"{NAMESPACE}upload:"
"""The caller's file, if a replay needs it."""
FRAMES = f"{NAMESPACE}frames:"
"""A stream. An entry's id is its hop, so a retry cannot add one twice."""

RETRY = f"{NAMESPACE}retry:"
"""Followed by the digest of an Idempotency-Key: the job that it stands for."""
WORKER = f"{NAMESPACE}worker:"
"""Followed by a worker's name: its models and its load, for as long as it makes progress."""
WORKERS = f"{NAMESPACE}workers"
"""The names of the workers."""
OPEN = f"{NAMESPACE}open"
"""Unfinished jobs, by deadline."""
HELD = f"{NAMESPACE}held"
"""All jobs, by when their keys expire."""
COSTS = f"{NAMESPACE}costs"
"""The bytes that each job may take until then, and their total."""
EVICTABLE = f"{NAMESPACE}evictable"
"""Ended jobs, by the time from which their results give way to new jobs."""
METERS = f"{NAMESPACE}meters"
"""The totals behind /metrics."""

LEASE_SECONDS = 6
"""A worker's hold on a job, and its announcement. It renews both every second."""
RECORD_SECONDS = 10
"""RQ's record of an ended job."""
CANCELLED_SECONDS = 60
"""What is left of a cancelled job, so that its readers learn why it ended."""
SHARED_SECONDS = 3 * 86400
"""Keys that all jobs share, from their last use. No job lives as long."""

_FOR_SCRIPT = {
    "JOB": JOB,
    "INPUT": INPUT,
    "UPLOAD": UPLOAD,
    "FRAMES": FRAMES,
    "OPEN": OPEN,
    "HELD": HELD,
    "COSTS": COSTS,
    "EVICTABLE": EVICTABLE,
    "METERS": METERS,
    "CANCELLED_SECONDS": CANCELLED_SECONDS,
    "SHARED_SECONDS": SHARED_SECONDS,
}
SCRIPT = " ".join(f"local {name} = {to_json(v).decode()}" for name, v in _FOR_SCRIPT.items())
SCRIPT += " " + Path(__file__).with_name("jobs.lua").read_text()
"""jobs.lua, with the constants above."""
