"""Flags that stand for options: adding them to a parser, and reading back those that were typed."""

from argparse import ArgumentParser, Namespace
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

NOT_FLAGS = {"format"}
"""The command line has formats of its own."""


def option_names(options: type[BaseModel]) -> list[str]:
    return sorted(options.model_fields.keys() - NOT_FLAGS)


def add_option_flags(parser: ArgumentParser, options: type[BaseModel]) -> None:
    """Their values stay text, for the options themselves to check."""
    for name in option_names(options):
        field = options.model_fields[name]
        kinds = [kind for kind in get_args(field.annotation) if kind is not type(None)]
        kind = kinds[0] if len(kinds) == 1 else field.annotation
        choices = get_args(kind) if get_origin(kind) is Literal else None
        parser.add_argument(f"--{name.replace('_', '-')}", choices=choices, help=field.description)


def given_flags(args: Namespace, *names: str) -> dict[str, Any]:
    """Those that were typed, so that the others keep their defaults."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}
