"""Finding the photo that belongs to each map, for `hopmix predict --rgb`."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hopmix.app.client import HopmixError
from hopmix.models.errors import InputError
from hopmix.models.files.listing import list_files


class Partners:
    """Paths match but for the suffix, and for a word such as `depth` or `color` in the name."""

    def __init__(self, folder: Path, source: str, inputs: Sequence[Path]) -> None:
        if not folder.is_dir():
            raise InputError(f"--rgb: {folder} is not a folder")
        words = f"{re.escape(source)}|rgb|colou?r"
        self.folder, self.kinds = folder, re.compile(rf"[._-]?({words})[._-]?", re.IGNORECASE)
        self.roots = [path for path in inputs if path.is_dir()]
        self.photos: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for path in list_files(folder):
            if source.lower() not in path.stem.lower():  # the maps may lie in the same folder
                self.photos[self._key(path, folder)].append(path)

    def _key(self, path: Path, root: Path) -> tuple[Path, str]:
        return path.parent.relative_to(root), self.kinds.sub("", path.stem)

    def of(self, path: Path) -> Path:
        root = next(filter(path.is_relative_to, self.roots), path.parent)
        found = [p for p in self.photos.get(self._key(path, root), ()) if not p.samefile(path)]
        if len(found) != 1:
            raise HopmixError(f"{len(found)} photos in {self.folder} have its name, not one", 422)
        return found[0]

    def digest(self) -> str:
        """A hash of all the photos. If any has changed, the results are made again."""
        digest = hashlib.sha256()
        for key, paths in sorted(self.photos.items()):
            digest.update(repr(key).encode() + b"".join(path.read_bytes() for path in paths))
        return digest.hexdigest()[:16]
