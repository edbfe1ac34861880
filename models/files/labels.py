"""Label maps: files to class ids and back."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.errors import InputError
from hopmix.models.files.maps import read_map
from hopmix.models.files.open import LABEL_FORMATS, MAX_PIXELS, first_bytes
from hopmix.models.files.raster import Raster

Labels = NDArray[np.uint8]
"""H×W class ids, with 255 for unlabelled."""
Colours = Sequence[tuple[int, int, int]]
"""Each class's own, by id."""

UNLABELLED = 255
ALSO_UNLABELLED = -1, -100
"""As NumPy and PyTorch users write it."""
SLIVER_PIXELS = 4
BLACK, WHITE, GREY_STEP = 0x000000, 0xFFFFFF, 0x010101
VOC_VOID = 0xE0E0C0
"""The colour of unlabelled outlines in Pascal VOC's masks."""
NAMES = "a palette or grey PNG of class ids, or an RGB PNG in the model's colours"
_LOSSY = (
    "the label map is a {}, whose compression can change values at every edge, so its classes "
    f"cannot be trusted: export the original as {NAMES}"
)
_OTHER_COLOURS = (
    "Paint it in the colours that /models lists or, for training, give each class's colour in "
    "labelmap.txt"
)
_BLENDED = (
    "Anti-aliasing and smooth resizing blend classes at their edges, so such a map cannot be "
    "trusted: paint with a hard brush in the colours that /models lists"
)


def read_label_file(file: IO[bytes], max_pixels: int = MAX_PIXELS) -> Raster:
    return read_map(file, max_pixels, LABEL_FORMATS, NAMES, _LOSSY)


def read_labels(
    file: IO[bytes], colours: Colours, ignore: int | None, max_pixels: int = MAX_PIXELS
) -> Labels:
    raster, known = read_label_file(file, max_pixels), _pack(np.array(colours)).tolist()
    if raster.values.shape[2] not in (1, 3):
        raise InputError(f"the label map has {raster.values.shape[2]} bands: save it as {NAMES}")
    ids = _ids(raster, known, is_array=first_bytes(file).startswith((b"\x93NUMPY", b"PK")))
    unlabelled = np.isin(
        ids, [UNLABELLED, *ALSO_UNLABELLED, UNLABELLED if ignore is None else ignore]
    )
    if raster.alpha is not None:
        if not np.isin(raster.alpha, [0, 255]).all():
            raise InputError(f"the label map has partly transparent pixels. {_BLENDED}")
        unlabelled |= (raster.alpha == 0) & (raster.palette is None)
    if not (valid := unlabelled | np.isin(ids, range(len(colours)))).all():
        raise InputError(
            f"the label map has the unknown class ids {_some(np.unique(ids[~valid]).tolist())}; "
            f"the model's are 0 to {len(colours) - 1}, and 255 for unlabelled"
        )
    return np.where(unlabelled, np.uint8(UNLABELLED), ids).astype(np.uint8, order="C")


def _ids(raster: Raster, known: list[int], is_array: bool) -> NDArray[Any]:
    values, by_colour = raster.values[..., 0], _ids_by_colour(known)
    if raster.palette is not None:
        return _of_palette(raster.palette, values, raster.alpha, known)
    if raster.values.shape[2] == 3:
        packed = _pack(raster.values >> 8 if raster.values.dtype == np.uint16 else raster.values)
        if raster.alpha is not None:
            packed[raster.alpha == 0] = known[0]  # whatever is hidden there
        seen, counts = np.unique(packed, return_counts=True)
        if not (unknown := ~np.isin(seen, list(by_colour))).any():
            return _look_up(packed, seen, by_colour)
        if (seen % GREY_STEP).any():
            commonest = seen[unknown][np.argsort(-counts[unknown])[:6]]
            whole_regions = counts[unknown].max() > packed.size / 50
            raise InputError(
                f"the label map has {unknown.sum()} colours that are no class of the model, most "
                f"often {', '.join(f'#{colour:06x}' for colour in commonest)}. "
                + (_OTHER_COLOURS if whole_regions else _BLENDED)
            )
        values = packed // GREY_STEP  # ids, saved with three equal channels
    elif WHITE in known and values.dtype == np.uint8:  # a black and white mask
        values = np.where(values == 255, np.uint8(known.index(WHITE)), values)
    if not is_array:
        _require_hard_edges(values)
    return values


def _of_palette(
    palette: NDArray[np.uint8],
    indices: NDArray[Any],
    alpha: NDArray[np.uint8] | None,
    known: list[int],
) -> NDArray[Any]:
    """Optimisers renumber a palette and keep its colours, so colours decide wherever they can."""
    counts = np.bincount((indices if alpha is None else indices[alpha > 0]).ravel())
    used, by_colour = np.flatnonzero(counts), _ids_by_colour(known)
    seen = dict(zip(used.tolist(), _pack(palette[used]).tolist(), strict=True))
    colours, table = set(seen.values()), np.full(len(palette), UNLABELLED, np.uint8)
    # Black and white alone say little, since many tools show the ids 0 and 1 in them.
    telling = {i: c for i, c in seen.items() if c in known and c not in (BLACK, WHITE)}
    moved = sum(counts[index] for index, colour in telling.items() if by_colour[colour] != index)
    distinct = len(colours) == len(seen)
    if distinct and colours <= {BLACK, WHITE} and len(known) == 2 and not colours <= set(known):
        table[used] = [colour == WHITE for colour in seen.values()]
    elif moved > counts.sum() / 20 or (distinct and colours <= set(known)):
        if strays := [f"#{colour:06x}" for colour in colours if colour not in by_colour]:
            raise InputError(
                f"the label map is in the model's colours, but also has {_some(strays)}. {_BLENDED}"
            )
        table[used] = [by_colour[colour] for colour in seen.values()]
    elif distinct and colours - {BLACK, WHITE} and all(_is_grey_id(c, len(known)) for c in colours):
        table[used] = [colour // GREY_STEP for colour in seen.values()]
        _require_hard_edges(table.take(indices))
    elif distinct and telling and colours <= by_colour.keys():
        table[used] = [by_colour[colour] for colour in seen.values()]
    else:
        return indices  # a transparent entry is then still an id, through which a photo shows
    return table.take(indices)


def _is_grey_id(colour: int, classes: int) -> bool:
    return colour == WHITE or (colour % GREY_STEP == 0 and colour // GREY_STEP < classes)


def _ids_by_colour(known: list[int]) -> dict[int, int]:
    return {WHITE: UNLABELLED, VOC_VOID: UNLABELLED} | {c: index for index, c in enumerate(known)}


def _look_up(packed: NDArray[Any], seen: NDArray[Any], ids: dict[int, int]) -> Labels:
    table = np.array([ids[colour] for colour in seen.tolist()], np.uint8)
    return table[np.searchsorted(seen, packed)]


def _pack(colours: NDArray[Any]) -> NDArray[np.int32]:
    """Red, green and blue along the last axis, as one number."""
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _require_hard_edges(ids: NDArray[Any]) -> None:
    """Refuse a map in which many edges pass through slivers of the ids between their sides."""
    rows = np.nan_to_num(ids[:: max(1, len(ids) // 256)]).clip(0, 255).astype(np.int16).ravel()
    steps = np.diff(rows)
    edges = np.flatnonzero(steps)
    slopes = np.sign(steps[edges])
    slivers = np.count_nonzero((slopes[1:] == slopes[:-1]) & (np.diff(edges) <= SLIVER_PIXELS))
    if slivers > max(100, len(edges) / 4) and len(edges) < len(rows) / 2:
        raise InputError(
            "the label map's ids run in ramps between its regions, as after smooth resizing or "
            "anti-aliasing, so they cannot be trusted: resize the original with nearest neighbour"
        )


def label_image(labels: Labels, colours: Colours) -> Image.Image:
    """A palette image whose index is the class id. Unlabelled pixels are white."""
    image = Image.fromarray(labels)
    # A full palette keeps the file at 8 bits, which every reader takes as plain ids.
    levels = bytes(level for colour in colours for level in colour).ljust(765, b"\0")
    image.putpalette(levels + b"\xff" * 3)
    return image


def _some(values: list[Any]) -> str:
    return ", ".join(map(str, values[:8])) + (f" and {len(values) - 8} more" * (len(values) > 8))
