"""Loads a training recipe: a named preset, overridden by a TOML file and by single settings."""

import copy
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from hopmix.models.errors import InputError
from hopmix.models.schema import Schema, explain

RECIPES = Path(__file__).parent / "recipes"

RecipeT = TypeVar("RecipeT", bound=Schema)
Base = str | dict[str, Any]
"""The name of a preset in recipes/, or a saved run's recipe, whose defaults are already applied."""


def load_recipe(
    schema: type[RecipeT],
    base: Base,
    file: Path | None = None,
    settings: Iterable[str] = (),
    options: dict[str, Any] | None = None,
    defaults: dict[str, Any] | None = None,
) -> RecipeT:
    """Merge, in rising precedence: `base`, `defaults`, `file`, `settings` and `options`.

    Each setting is a line of TOML, such as `weights.cycle=5`.
    """
    if isinstance(base, str):
        values = _read(RECIPES / f"{base}.toml")
        _merge(values, defaults or {})
    else:
        values = copy.deepcopy(base)
    _merge(values, _read(file) if file else {})
    for setting in settings:
        try:
            _merge(values, tomllib.loads(setting))
        except ValueError as error:
            raise InputError(
                f"the setting {setting!r} is not KEY=VALUE in TOML, where text is quoted: {error}"
            ) from error
    try:
        return schema.model_validate(values | (options or {}))
    except ValidationError as error:
        preset = f", which changes the preset {base}," if isinstance(base, str) else ""
        raise InputError(f"the recipe{preset} is not valid: {explain(error)}") from error


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the recipe {path} as UTF-8 TOML: {error}") from error


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        old = base.get(key)
        if isinstance(value, dict) and isinstance(old, dict) and _same_type(old, value):
            _merge(old, value)
        else:
            base[key] = value


def _same_type(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether two tables can merge. One of another `type` has other keys, so replaces the old."""
    return not isinstance(new.get("type"), str) or new["type"] == old.get("type")
