"""Decoders for the formats that hold plain numbers: NumPy's, OpenEXR and PGM."""

import io
import re
import zipfile
import zlib
from tokenize import TokenError
from typing import IO

import numpy as np
import OpenEXR
from numpy.lib import format as npy

from hopmix.models.errors import InputError
from hopmix.models.files.decoders import HEADER_BYTES, Decoder
from hopmix.models.files.raster import Raster

DEPTH_NAME = r"(.*\.)?(z|depths?|depth_?map)"
LABELS_NAME = r"(.*\.)?(labels?|seg|segmentation|semantic)"
"""What each kind of map is called in a file that holds several arrays."""
MOST_EXR_CHANNELS = 16


class NpyDecoder(Decoder):
    def __init__(self, file: IO[bytes]) -> None:
        self.file, old = file, npy.read_magic(file) == (1, 0)
        try:
            shape, _, kind = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        except TokenError as error:
            raise ValueError("its header is cut short") from error
        sides = list(shape)
        while len(sides) > 2 and 1 in (sides[0], sides[-1]):  # a batch, or a channel, of one
            sides.pop(-1 if sides[-1] == 1 else 0)
        if kind.kind not in "fiub" or len(sides) != 2 or min(sides) < 1:
            raise InputError(
                f"the array holds {kind.name} in the shape {shape}: save one map, as H×W numbers"
            )
        self.size = sides[1], sides[0]

    def decode(self) -> Raster:
        self.file.seek(0)
        values = npy.read_array(self.file, allow_pickle=False).reshape(*self.size[::-1], 1)
        return Raster(values.astype(np.uint8) if values.dtype == bool else values)


class NpzDecoder(NpyDecoder):
    def __init__(self, name: str, file: IO[bytes]) -> None:
        try:
            archive = zipfile.ZipFile(file)
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            member = members[_the_map(list(members), name, "arrays")]
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("NumPy does not compress it in that way")  # nor is it bounded
            super().__init__(archive.open(member))
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(error) from error

    def decode(self) -> Raster:
        try:
            return super().decode()
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(error) from error


class ExrDecoder(Decoder):
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.data, self.name = file.read(), name
        exr = OpenEXR.File(io.BytesIO(self.data), header_only=True)
        header = exr.header()
        (left, top), (right, bottom) = (corner.tolist() for corner in header["dataWindow"])
        self.size = right - left + 1, bottom - top + 1
        self.names = [channel.name for channel in header["channels"] if channel.name != "A"]
        flat = header["type"] in (OpenEXR.scanlineimage, OpenEXR.tiledimage)
        if len(exr.parts) > 1 or not flat or len(self.names) > MOST_EXR_CHANNELS:
            raise InputError("the EXR has many layers or deep pixels: save its depth pass alone")

    def decode(self) -> Raster:
        rgb = sorted(self.names) == ["B", "G", "R"]  # as Blender saves a pass of one value
        names = "RGB" if rgb else [_the_map(self.names, self.name, "channels")]
        channels = OpenEXR.File(io.BytesIO(self.data), separate_channels=True).channels()
        return Raster(np.stack([channels[name].pixels for name in names], 2))


class PgmDecoder(Decoder):
    """Pillow would stretch the values by `maxval`, which changes every distance and id."""

    def __init__(self, file: IO[bytes]) -> None:
        number = rb"(?:\s|#[^\n]*\n)++(\d{1,9})"
        if not (header := re.match(rb"P([25])" + number * 3 + rb"\s", file.read(HEADER_BYTES))):
            raise ValueError("its header is incomplete")
        kind, width, height, most = map(int, header.groups())
        self.file, self.start, self.size, self.text = file, header.end(), (width, height), kind == 2
        self.dtype = np.dtype(">u2" if most > 255 else "u1")

    def decode(self) -> Raster:
        self.file.seek(self.start)
        data, count = self.file.read(), self.size[0] * self.size[1]
        if self.text:
            values = np.fromstring(data, np.uint16, sep=" ")[:count].astype(self.dtype)
        else:
            values = np.frombuffer(data, self.dtype, count)
        return Raster(values.reshape(*self.size[::-1], 1))


def _the_map(names: list[str], wanted: str, things: str) -> str:
    found = (
        names if len(names) == 1 else [name for name in names if re.fullmatch(wanted, name, re.I)]
    )
    if len(found) != 1:
        raise InputError(
            f"the file has the {things} {', '.join(repr(name[:40]) for name in names[:8])}, and "
            "which is the map is unclear: save that one alone"
        )
    return found[0]
