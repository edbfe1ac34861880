"""Train and serve image translators. The folders beside this one install as its sub-packages."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopmix.app.client import AsyncClient, Client, Recording
    from hopmix.models.weights import Model

__all__ = ["AsyncClient", "Client", "Recording", "load"]


def load(model: str | os.PathLike[str]) -> "Model":
    """A shipped model or a model folder as an `nn.Module`: in fp32, frozen and on the CPU."""
    from hopmix.models import folders, weights

    return weights.load(folders.locate(os.fspath(model)))


def __getattr__(name: str) -> Any:
    # Not imported above, or every command and worker would wait for the client's libraries.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hopmix.app import client

    return getattr(client, name)
