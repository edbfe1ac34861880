"""The device and the threads of the commands that compute in torch itself."""

import torch

from hopmix.app.settings import usable_cores
from hopmix.models.tensors import pick_device


def limit_threads() -> None:
    """torch counts the machine's cores, of which a container may be allowed only a few."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))


def chosen_device(name: str) -> torch.device:
    limit_threads()
    return pick_device(name)
