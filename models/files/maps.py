"""Reading a map's own values, which unlike a photo's are never rescaled or blended."""

from typing import IO

from hopmix.models.errors import InputError
from hopmix.models.files.open import Formats, opened
from hopmix.models.files.raster import Raster, raster_of, upright_raster


def read_map(
    file: IO[bytes], max_pixels: int, formats: Formats, accepted: str, if_lossy: str
) -> Raster:
    """Upright. `if_lossy` is the refusal of such a file, with {} for its compression's name."""
    with opened(file, max_pixels, formats, accepted) as decoder:
        if decoder.lossy:
            raise InputError(if_lossy.format(decoder.lossy))
        return upright_raster(raster_of(decoder.decode()), decoder.orientation)
