"""Depth and label maps: files to arrays and back. Their values are never rescaled or blended."""

import math
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from PIL import Image, ImageFile

from hopmix.models.errors import InputError, TooManyPixels
from hopmix.models.files.open import (
    MAX_PIXELS,
    NPY_MAGIC,
    PHOTO_FORMATS,
    first_bytes,
    opened,
    turn_of,
    upright,
)
from hopmix.models.modalities import UNLABELLED, Categorical, Metric

Depth = NDArray[np.float32]
"""H×W in metres, with 0 for a hole."""
Labels = NDArray[np.uint8]
"""H×W class ids, with 255 for unlabelled."""

MILLIMETRES = 1000
SATURATED = 65535
SLIVER_PIXELS = 4
DEPTH_NAMES = "a 16-bit PNG, PGM or TIFF, or a float TIFF or .npy"
LABEL_NAMES = "a palette or grey PNG of class ids, or an RGB PNG in the model's colours"
_UNITS = "units_per_meter (1000 for millimetres, 5000 for TUM, 256 for KITTI, 1 for metres)"
_LOSSY = {"JPEG": "JPEG", "MPO": "JPEG", "WEBP": "WebP", "AVIF": "AVIF", "HEIF": "HEIC"}


def read_depth(
    file: IO[bytes],
    units_per_meter: float | None = None,
    max_pixels: int = MAX_PIXELS,
) -> tuple[Depth, float]:
    """The map and its unit: `units_per_meter` if given, else millimetres or, of floats, metres."""
    values, lossy, _ = _read_array(file, max_pixels, DEPTH_NAMES)
    if values.ndim == 3 or lossy:
        seen = f"a {lossy}" if lossy else f"an image with {values.shape[2]} colour channels"
        raise InputError(
            f"the depth map is {seen}, which is a picture of depth and holds no distances: send "
            f"the sensor's own values as {DEPTH_NAMES}, with {_UNITS}"
        )
    if values.itemsize == 1 and units_per_meter is None:
        raise InputError(
            f"the depth map is 8-bit, with values from {values.min():d} to {values.max():d}, so "
            f"its unit cannot be known: send {DEPTH_NAMES}, or give units_per_meter if the values "
            "are in proportion to distance"
        )
    units = units_per_meter or (1 if values.dtype.kind == "f" else MILLIMETRES)
    with np.errstate(over="ignore", invalid="ignore"):
        depth = values.astype(np.float32)
        np.putmask(depth, ~((depth > 0) & (depth < np.inf) & (depth != SATURATED)), 0)
        if not depth.any():
            raise InputError(
                "the depth map is all holes (zero, negative, NaN, infinite or 65535): "
                "send one in which the sensor measured something"
            )
        depth /= units
    return depth, units


def check_depth(depth: Depth, modality: Metric, units: float, stated: bool) -> float:
    """The median depth. A map far from what the model knows is refused: its unit is in doubt.

    A caller who has `stated` the unit is believed unless the result is absurd.
    """
    stride = max(1, math.isqrt(depth.size // 60_000))
    sample = depth[::stride, ::stride]
    # A whole sort is several times faster than numpy's quantile on so many equal values.
    ranked = np.sort(sample[sample > 0] if sample.any() else depth[depth > 0])
    median, far = (ranked[round(q * (len(ranked) - 1))] if len(ranked) else 0 for q in (0.5, 0.95))
    near_known, far_known = modality.span or (0, math.inf)
    if stated:
        plausible = near_known / 30 <= median <= far_known * 30
    else:
        plausible = near_known / 3 <= median <= far_known * 1.5 and far <= far_known * 2
    if plausible:
        return float(median)
    remedy = f"set {_UNITS}"
    if units < 1:
        remedy = f"{units:g} is metres per unit, the inverse: use units_per_meter={1 / units:g}"
    raise InputError(
        f"read at {units:g} units a metre, the depth map has a median of {median:.4g} m and "
        f"reaches {far:.4g} m, but the model knows {near_known:g} to {far_known:g} m: {remedy}"
    )


def read_labels(file: IO[bytes], modality: Categorical, max_pixels: int = MAX_PIXELS) -> Labels:
    values, lossy, grey = _read_array(file, max_pixels, LABEL_NAMES, palette=True)
    if lossy:
        raise InputError(
            f"the label map is a {lossy}, whose compression can change values at every edge, so "
            f"its classes cannot be trusted: export the original as {LABEL_NAMES}"
        )
    if values.ndim == 3:
        values = _ids_of_colours(values, modality)
    valid = np.isin(values, [*range(modality.channels), UNLABELLED, modality.ignore or 0])
    if not valid.all():
        raise InputError(
            f"the label map has the unknown class ids {_some(np.unique(values[~valid]).tolist())}; "
            f"the model's are 0 to {modality.channels - 1}, and 255 for unlabelled"
        )
    labels = np.where(values == modality.ignore, UNLABELLED, values).astype(np.uint8)
    if grey and _interpolated(values):
        raise InputError(
            "the label map's ids run in ramps between its regions, as after smooth resizing or "
            "anti-aliasing, so they cannot be trusted: resize the original with nearest neighbour"
        )
    return labels


def depth_image(depth: Depth) -> Image.Image:
    """16-bit millimetres."""
    millimetres = np.clip(np.rint(depth * MILLIMETRES), 0, SATURATED - 1)
    return Image.fromarray(millimetres.astype(np.uint16))


def label_image(labels: Labels, modality: Categorical) -> Image.Image:
    """A palette image whose index is the class id."""
    image = Image.fromarray(labels)
    # A full palette keeps the file at 8 bits, which every reader takes as plain ids.
    image.putpalette(
        bytes(level for colour in modality.colours for level in colour).ljust(768, b"\0")
    )
    return image


class _Stored(NamedTuple):
    values: NDArray[Any]
    """Upright, and otherwise as the file has them."""
    lossy: str | None = None
    """The name of the file's compression, if it may have changed values."""
    grey: bool = False
    """Whether an editor would take the values for shades, and blend them."""


def _read_array(file: IO[bytes], max_pixels: int, accepted: str, palette: bool = False) -> _Stored:
    if first_bytes(file).startswith(NPY_MAGIC):
        return _Stored(_read_npy(file, max_pixels))
    with opened(file, max_pixels, (*PHOTO_FORMATS, "PPM"), accepted) as source:
        in_tiff = "JPEG" if "jpeg" in str(source.info.get("compression")) else None
        if lossy := _LOSSY.get(source.format or "", in_tiff):
            return _Stored(np.empty((0, 0)), lossy)
        if source.format == "PPM" and source.mode in ("L", "I"):
            assert isinstance(source, ImageFile.ImageFile)
            _keep_pgm_values(source)
        source.load()
        image = upright(source, turn_of(source))
        if image.mode not in ("1", "L", "F", "RGB", "RGBA") and not image.mode.startswith("I"):
            # Programs renumber the palette of a GIF or BMP as they save it, and keep its colours.
            by_index = palette and image.mode == "P" and source.format in ("PNG", "TIFF")
            image = image if by_index else image.convert("RGBA")
        values = np.asarray(image)
        values = (values != 0).astype(np.uint8) if image.mode == "1" else values
        return _Stored(values, grey=values.ndim == 2 and image.mode != "P")


def _keep_pgm_values(image: ImageFile.ImageFile) -> None:
    """Pillow stretches a PGM by its `maxval`, which would change every distance and id."""
    tile, deep = image.tile[0], image.mode == "I"
    if tile.codec_name == "ppm":
        image.tile = [tile._replace(codec_name="raw", args="I;16B" if deep else "L")]
    elif tile.codec_name == "ppm_plain":
        image.tile = [tile._replace(args=("L", SATURATED if deep else 255))]


def _read_npy(file: IO[bytes], max_pixels: int) -> NDArray[Any]:
    try:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if (
            dtype.kind not in "fiu"
            or len(shape) < 2
            or shape[2:] not in ((), (1,))
            or min(shape) < 1
        ):
            raise InputError(
                f"the .npy holds {dtype.name} in the shape {shape}: save numbers as H×W or H×W×1"
            )
        if shape[0] * shape[1] > max_pixels:
            raise TooManyPixels(shape[1], shape[0], max_pixels)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False).reshape(shape[:2])
    except InputError:
        raise
    except (ValueError, SyntaxError, TypeError, TokenError) as error:
        raise InputError(f"the .npy is truncated or damaged ({error}): save it again") from error


def _ids_of_colours(pixels: NDArray[np.uint8], modality: Categorical) -> NDArray[np.uint8]:
    blended = (
        "Anti-aliasing and smooth resizing blend classes at their edges, so such a map cannot be "
        "trusted: paint with a hard brush in the colours that /models lists"
    )
    red, green, blue = (pixels[..., channel] for channel in range(3))
    packed = red.astype(np.uint32) << 16 | green.astype(np.uint32) << 8 | blue
    white = 0xFFFFFF
    if pixels.shape[2] == 4:
        if not np.isin(pixels[..., 3], [0, 255]).all():
            raise InputError(f"the label map has partly transparent pixels. {blended}")
        packed[pixels[..., 3] == 0] = 1 << 24
    ids = {white: UNLABELLED, 1 << 24: UNLABELLED}
    ids |= {r << 16 | g << 8 | b: index for index, (r, g, b) in enumerate(modality.colours)}
    colours, counts = np.unique(packed, return_counts=True)
    if not np.isin(colours, list(ids)).all():
        greys = {0x010101 * index: index for index in range(modality.channels)}
        if np.isin(colours, [*greys, white, 1 << 24]).all():
            ids |= greys  # grey ids, saved with three equal channels
    unknown = ~np.isin(colours, list(ids))
    if unknown.any():
        commonest = colours[unknown][np.argsort(-counts[unknown])[:6]]
        raise InputError(
            f"the label map has {unknown.sum()} colours that are no class of the model, most often "
            f"{', '.join(f'#{colour:06x}' for colour in commonest)}. {blended}"
        )
    table = np.array([ids[colour] for colour in colours.tolist()], np.uint8)
    return table[np.searchsorted(colours, packed)]


def _interpolated(ids: NDArray[Any]) -> bool:
    """Whether many edges pass through slivers of the ids between their sides, all of them valid."""
    rows = ids[:: max(1, len(ids) // 256)].astype(np.int16).ravel()
    steps = np.diff(rows)
    edges = np.flatnonzero(steps)
    slopes = np.sign(steps[edges])
    slivers = np.count_nonzero((slopes[1:] == slopes[:-1]) & (np.diff(edges) <= SLIVER_PIXELS))
    return bool(slivers > max(100, len(edges) / 4) and len(edges) < len(rows) / 2)


def _some(values: list[Any]) -> str:
    return ", ".join(map(str, values[:8])) + (f" and {len(values) - 8} more" * (len(values) > 8))
