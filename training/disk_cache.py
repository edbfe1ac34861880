"""Decoded training data, kept on disk so that memory does not grow with the set."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hopmix.models.files.resize import Map


class DiskCache:
    """Stores arrays in an unlinked file in `folder`, which is freed however the process ends."""

    def __init__(self, folder: Path | None = None) -> None:
        self.descriptor, name = tempfile.mkstemp(dir=folder)
        Path(name).unlink()
        weakref.finalize(self, os.close, self.descriptor)

    def put(self, values: Map) -> "CachedArray":
        with open(self.descriptor, "ab", closefd=False) as file:
            offset = file.tell()
            file.write(np.ascontiguousarray(values).data)
        return CachedArray(self, offset, values.shape, values.dtype)

    def put_all(self, arrays: Mapping[str, Map]) -> Mapping[str, Map]:
        return _CachedMaps({name: self.put(values) for name, values in arrays.items()})


@dataclass(frozen=True)
class CachedArray:
    disk_cache: DiskCache
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, top: int = 0, rows: int | None = None) -> Map:
        """Read the whole array, or `rows` rows starting at `top`."""
        values = np.empty((self.shape[0] if rows is None else rows, *self.shape[1:]), self.dtype)
        os.preadv(self.disk_cache.descriptor, [values.data], self.offset + top * values[0].nbytes)
        return values


class _CachedMaps(Mapping[str, Map]):
    def __init__(self, arrays: dict[str, CachedArray]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Map:
        return self._arrays[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
