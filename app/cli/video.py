"""`hopmix translate` on a video."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from hopmix.app.cli.output_folder import Parts
from hopmix.app.client import AsyncClient
from hopmix.app.tasks.animation import require_video
from hopmix.app.tasks.translate import ChainRequest
from hopmix.models.errors import InputError

SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"
PART_BYTES = 8 << 20


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def video_maker(client: AsyncClient, asked: ChainRequest) -> Callable[[Path], Parts]:
    require_video()
    from hopmix.app.video.translate import VideoTranslation

    if asked.options.format not in ("last", "mp4"):
        raise InputError("--format: a video always becomes an MP4, so translate it by itself")
    if asked.options.hops == "auto":
        raise InputError("--hops: auto would make a video flicker, so give a number")
    if not asked.card.is_rgb8:
        raise InputError(f"a video needs a model of 8-bit RGB, which {asked.options.model} is not")

    async def make(path: Path) -> Parts:
        with TemporaryDirectory() as folder:
            await VideoTranslation(client, asked).run(path, made := Path(folder, "video.mp4"))
            with made.open("rb") as file:
                while part := file.read(PART_BYTES):
                    yield "", part

    return make
