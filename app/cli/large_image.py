"""`hopmix translate` on an image past the working limit: in tiles, and in little memory."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hopmix.app.settings import Settings
from hopmix.app.tasks.translate import ChainRequest
from hopmix.models import folders, weights
from hopmix.models.errors import InputError
from hopmix.models.files.bands import from_unit, read_raster, to_unit, window_for
from hopmix.models.files.photos import ENCODINGS, encode
from hopmix.models.files.png import write_png
from hopmix.models.files.resize import size_of
from hopmix.models.files.tiff import write_tiff
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.ganhopper.tiles import tiled_chain
from hopmix.models.tensors import best_precision, pick_device

_ONE_AT_A_TIME = threading.Lock()


def translate_large(path: Path, asked: ChainRequest, settings: Settings) -> bytes:
    """The last frame as a file."""
    with _ONE_AT_A_TIME:
        with path.open("rb") as file:
            channels, as_photo = (
                asked.source_format.channels,
                asked.card.is_rgb8 and not asked.window,
            )
            raster = read_raster(file, channels, settings.max_upload_pixels, as_photo)
        values, window = raster.values, window_for(raster, asked.window)
        if max(size := size_of(values)) > ENCODINGS[asked.encoding].max_side:
            raise InputError(f"the answer is too long for a {asked.encoding} file: use tiff")
        lossy = asked.encoding not in ("png", "tiff")
        format, units = asked.frame_format, None if lossy else asked.frame_window
        shape, type = (*values.shape[:2], format.channels), "uint8" if lossy else format.type
        same = (values.shape, values.dtype.name) == (shape, type) and values.flags.writeable
        frame = values if same else np.empty(shape, type)
        device = pick_device(settings.device)

        def read(rows: slice, columns: slice) -> torch.Tensor:
            alpha = None if raster.alpha is None else raster.alpha[rows, columns]
            unit = to_unit(values[rows, columns], window, alpha)
            return torch.from_numpy(unit).permute(2, 0, 1)[None].to(device)

        top, generator = 0, _generator(asked, settings).to(device)
        bf16 = settings.precision != "fp32" and best_precision(device) == "bf16"
        torch.set_num_threads(settings.threads)
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, bf16):
            for strip in tiled_chain(generator, read, size, asked.hops):
                for rows in strip[0].permute(1, 2, 0).split(32):
                    frame[top : top + len(rows)] = from_unit(rows.cpu().numpy(), type, units)
                    top += len(rows)
        if asked.encoding == "tiff":
            return write_tiff(frame, raster.alpha, raster.geo_tags)
        return _picture_file(frame, raster.alpha, asked)


def _generator(asked: ChainRequest, settings: Settings) -> torch.nn.Module:
    name = asked.options.model
    model = weights.load(folders.model_folders(settings.models).get(name, Path(name)))
    assert isinstance(model, Hopper)
    return model.generator(asked.target)


def _picture_file(frame: NDArray[Any], alpha: NDArray[Any] | None, asked: ChainRequest) -> bytes:
    if asked.encoding == "png":
        return write_png(frame, alpha)
    shown = frame[..., :3] if frame.shape[2] >= 3 else frame[..., 0]
    return encode(Image.fromarray(shown), asked.encoding)
