"""A chain as a smooth loop: from the input through each hop, and back again."""

import io
from collections.abc import Sequence
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from hopmix.models.errors import InputError

GIF_STEPS, GIF_MS = 16, 70
MP4_STEPS, MP4_RATE = 32, 30
"""About so many pictures lead from one end to the other."""
REST_MS = 700
"""How long each end is held."""
PALETTE_SIDE = 256


def pictures_in_gif(hops: int) -> int:
    return 1 + _steps(hops, GIF_STEPS)


def write_gif(keys: Sequence[Image.Image]) -> bytes:
    """All its pictures share one palette, since with one each the background would flicker."""
    last, sample = _steps(len(keys) - 1, GIF_STEPS), (PALETTE_SIDE, PALETTE_SIDE)
    sheet = Image.new("RGB", (PALETTE_SIDE * len(keys), PALETTE_SIDE))
    for index, key in enumerate(keys):
        sheet.paste(key.resize(sample, Image.Resampling.NEAREST), (index * PALETTE_SIDE, 0))
    palette = sheet.quantize(255, Image.Quantize.FASTOCTREE, kmeans=PALETTE_SIDE**2 // 8)
    pictures = [
        _between(keys, step, last).quantize(palette=palette, dither=Image.Dither.NONE)
        for step in range(last + 1)
    ]
    first, *rest = (pictures[step] for step in _there_and_back(last))
    times = [GIF_MS if step % last else REST_MS for step in _there_and_back(last)]
    first.save(
        file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=times, loop=0
    )
    return file.getvalue()


def write_mp4(keys: Sequence[Image.Image]) -> bytes:
    from hopmix.app.video.writer import writing

    last, at = _steps(len(keys) - 1, MP4_STEPS), 0
    with TemporaryDirectory() as folder:
        path = Path(folder, "loop.mp4")
        with writing(path, keys[0].size, Fraction(MP4_RATE), Fraction(1, MP4_RATE)) as writer:
            for step in _there_and_back(last):
                frame = writer.converted(_between(keys, step, last))
                # An end is held by repeating it, which keeps the frame rate constant.
                for _ in range(1 if step % last else REST_MS * MP4_RATE // 1000):
                    writer.write(frame, at, 1)
                    at += 1
        return path.read_bytes()


def require_video() -> None:
    if not find_spec("av"):
        raise InputError("video needs the video extra: in a clone, `pip install '.[video]'`")


def _steps(hops: int, about: int) -> int:
    """The steps from one end to the other: the same whole number for each hop."""
    return hops * max(1, about // hops)


def _there_and_back(last: int) -> list[int]:
    return [*range(last), *range(last, 0, -1)]


def _between(keys: Sequence[Image.Image], step: int, last: int) -> Image.Image:
    hop, part = divmod(step * (len(keys) - 1), last)
    return Image.blend(keys[hop], keys[hop + 1], part / last) if part else keys[hop]
