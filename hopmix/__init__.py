"""Train and serve image translators. The folders beside this one install as its sub-packages."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopmix.app.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]


def __getattr__(name: str) -> Any:
    # Not imported above, or every command and worker would wait for the client's libraries.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hopmix.app import client

    return getattr(client, name)
