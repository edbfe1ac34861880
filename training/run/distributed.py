"""Data-parallel training under torchrun. In a single process, nothing is communicated.

Gradients are averaged manually, because DistributedDataParallel expects one forward pass for each
backward pass.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from hopmix.models.tensors import pick_device


@contextmanager
def joined(device_name: str) -> Iterator[torch.device]:
    """Join the process group, if launched by torchrun, and yield this process's device."""
    device = pick_device(device_name)
    launched = dist.is_torchelastic_launched()
    if device.type == "cuda":
        device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}") if launched else device
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # a run uses only a few input shapes
    if not launched:
        yield device
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=12))  # rank 0 may run the teacher
    try:
        yield device
    finally:
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def barrier() -> None:
    average([torch.zeros(1)])


@contextmanager
def first_goes_first() -> Iterator[None]:
    """Run the block on rank 0 first. The other ranks enter it once rank 0 has left."""
    if rank():
        barrier()
    yield
    if not rank():
        barrier()


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor with its mean over the group."""
    if dist.is_initialized() and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        means = (flat / dist.get_world_size()).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))


def gather(value: Any) -> list[Any]:
    """Every rank's `value`."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
