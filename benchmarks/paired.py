"""Edges to photos, with and without the pairs: python -m benchmarks.paired FACES OUT

FACES holds trainA/ and testA/. Each photo is paired with a drawing of its own edges.
"""

import sys
from pathlib import Path

from PIL import Image, ImageFilter, ImageOps

from hopmix.app.cli.main import main as hopmix
from hopmix.models.files.listing import list_files

SIZE, MOST_PHOTOS, STEPS = 128, 1000, 300


def edges(photo):
    found = photo.convert("L").filter(ImageFilter.GaussianBlur(1)).filter(ImageFilter.FIND_EDGES)
    return ImageOps.invert(found.point(lambda level: min(255, 16 * level)))


def main(faces, out):
    for split in ("train", "test"):
        for path in list_files(faces / f"{split}A")[:MOST_PHOTOS]:
            with Image.open(path) as opened:
                photo = ImageOps.fit(opened.convert("RGB"), (SIZE, SIZE))
            for letter, image in {"A": edges(photo), "B": photo}.items():
                (folder := out / "data" / f"{split}{letter}").mkdir(parents=True, exist_ok=True)
                image.save(folder / f"{path.stem}.png")
    for name, flags in {"paired": ["--paired"], "unpaired": []}.items():
        data, model = str(out / "data"), str(out / name)
        flags += [f"--size={SIZE}", f"--steps={STEPS}", "--reviews=1", "--set=reversible=false"]
        assert not hopmix(["train", "ganhopper", data, "--out", model, *flags])
        scoring = "--paired", "--quick", "--inception=", f"--out={model}-test"
        assert not hopmix(["evaluate", model, data, *scoring])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
