"""A model as it is stored, which can be checked and named without importing torch."""

import hashlib
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import safetensors

from hopmix.models.card import AnyCard, Card
from hopmix.models.errors import InputError
from hopmix.models.files.open import LFS_POINTER
from hopmix.models.folders import read_card

if TYPE_CHECKING:
    from hopmix.models.weights import Model


def digest_of(weights: bytes) -> str:
    return hashlib.sha256(weights).hexdigest()[:16]


def weights_path(folder: Path, card: AnyCard) -> Path:
    return folder / f"weights-{card.digest}.safetensors"


class WeightsFile:
    """It stays open, so it can be read even after its folder has been replaced or removed."""

    def __init__(self, folder: Path, card: AnyCard) -> None:
        self.path, self.digest = weights_path(folder, card), card.digest
        try:
            self.descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"{folder} lacks its weights: {error}") from error
        weakref.finalize(self, os.close, self.descriptor)

    def read(self) -> bytes:
        weights = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        if weights.startswith(LFS_POINTER):
            raise InputError(
                f"{self.path} is a Git LFS pointer: run `git lfs pull` to get the weights"
            )
        if digest_of(weights) != self.digest:
            raise InputError(f"{self.path} is damaged or incomplete: copy the model folder again")
        return weights


@dataclass(frozen=True)
class StoredModel:
    card: Card
    read: Callable[[], bytes]
    """Gives the weights as safetensors."""
    name: str = "the weights"
    """For errors."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        file = WeightsFile(folder, card := read_card(folder))
        file.read()  # so that a damaged one is found now
        return cls(card, file.read, str(file.path))

    @cached_property
    def network(self) -> "Model":
        """In fp32 on the CPU, and ready for inference."""
        from hopmix.models import weights

        return weights.build(self)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of values in each tensor, by its name."""
        tensors = safetensors.deserialize(self.read())
        return {name: math.prod(tensor["shape"]) for name, tensor in tensors}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.card, self.read().__bytes__, self.name)  # for a child process
