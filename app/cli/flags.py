"""Parsed command-line flags, for the commands that pass them on as options."""

from argparse import Namespace
from typing import Any


def given_flags(args: Namespace, *names: str) -> dict[str, Any]:
    """Those that were typed, so that the others keep their defaults."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}
