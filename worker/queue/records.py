"""What the API and the workers store for each other, and its form in Redis."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import redis.asyncio
import safetensors.numpy
from pydantic_core import from_json, to_json
from redis.client import Pipeline

from hopmix.models.schema import Schema
from hopmix.worker.protocol import Done, Failure, Inputs, RawFrame, Task
from hopmix.worker.queue import keys

FUNCTION = "hopmix.chain"
"""What RQ is told that a job calls. It is only a label: the worker imports nothing by name."""

AnyPipeline = TypeVar("AnyPipeline", Pipeline, redis.asyncio.client.Pipeline)


class JobArguments(Schema):
    """The keyword arguments of an RQ job. Its pixels are kept apart, or RQ would compress them."""

    task: Task
    request: str
    route: str
    waiting: bool
    """Whether an API process is waiting on the job, and so times it."""


class WorkerLoad(Schema):
    device: str
    chains: int
    memory: int


def add_totals(pipe: AnyPipeline, amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        pipe.hincrbyfloat(keys.METERS, name, amount)
    pipe.expire(keys.METERS, keys.SHARED_SECONDS)


def pack_inputs(arrays: Inputs) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})


def unpack_inputs(data: bytes) -> Inputs:
    return safetensors.numpy.load(data)


def pack_result(job: str, result: RawFrame | Failure) -> Sequence[Any]:
    """As `publish` in jobs.lua takes it."""
    if isinstance(result, Failure):
        return "fail", job, result.status, result.detail, b""
    values = result.values
    about = to_json([result.hop, result.readings, values.dtype.str, values.shape])
    return "last" if result.last else "frame", job, result.hop, about, values.tobytes()


def unpack_result(about: bytes, values: bytes) -> RawFrame | Done | Failure:
    if not values:
        return unpack_end(about)
    hop, readings, dtype, shape = from_json(about)
    return RawFrame(hop, np.frombuffer(values, dtype).reshape(shape), tuple(readings))


def unpack_end(about: bytes) -> Done | Failure:
    fields = from_json(about)
    return Failure(**fields) if "status" in fields else Done(**fields)
