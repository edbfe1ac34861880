"""Colour spaces: a photo's own colours to sRGB."""

import io
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms

from hopmix.models.errors import InputError

DISPLAY_GAMMA = 2.2
_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_D65, _D50_XYZ = (0.3127, 0.3290), (0.9642, 1, 0.8249)
_SRGB_XY = (*_D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)

# By their numbers in ITU-T H.273. Other primaries and curves are close to sRGB's.
_PRIMARIES = {
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # DCI-P3
    12: (*_D65, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
}
_GAMMAS = {5: 2.8, 8: 1}
_HDR_CURVES = {16: "PQ", 18: "HLG"}


class ColourSpace(NamedTuple):
    profile: bytes | None = None
    exponent: float = 1
    """The power that brings values in [0, 1] to a display's gamma, before the profile applies."""


def colour_space_of(info: Mapping[Any, Any]) -> ColourSpace:
    """From a Pillow image's or a HEIC's `info`."""
    if profile := info.get("icc_profile"):
        return ColourSpace(bytes(profile))
    if tag := info.get("nclx_profile"):
        return from_cicp(tag.get("color_primaries", 0), tag.get("transfer_characteristics", 0))
    if "srgb" in info:  # which overrides a PNG's other two chunks
        return ColourSpace()
    exponent = 1 / (DISPLAY_GAMMA * info["gamma"]) if info.get("gamma") else 1
    return ColourSpace(
        _profile(info.get("chromaticity", _SRGB_XY)), 1 if abs(exponent - 1) < 0.02 else exponent
    )


def from_cicp(primaries: int, curve: int) -> ColourSpace:
    if name := _HDR_CURVES.get(curve):
        raise InputError(
            f"the photo is HDR ({name}), which would look washed out: export it as SDR"
        )
    exponent = _GAMMAS.get(curve, DISPLAY_GAMMA) / DISPLAY_GAMMA
    return ColourSpace(_profile(_PRIMARIES.get(primaries, _SRGB_XY)), exponent)


def _profile(chromaticities: Sequence[float]) -> bytes | None:
    """sRGB's profile with another white, red, green and blue, each given as x and y."""
    if len(chromaticities) != 8 or np.allclose(chromaticities, _SRGB_XY, atol=0.002):
        return None
    x, y = np.reshape(chromaticities, (4, 2)).T
    made = bytearray(_SRGB.tobytes())
    try:  # a broken tag is ignored, as a broken profile is
        with np.errstate(all="raise"):
            white, primaries = np.hsplit(_BRADFORD @ (np.stack([x, y, 1 - x - y]) / y), [1])
            adapted = primaries * np.linalg.solve(primaries, white).T / white
            columns = np.linalg.solve(_BRADFORD, adapted * (_BRADFORD @ _D50_XYZ)[:, None]).T
        for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), columns, strict=True):
            (offset,) = struct.unpack_from(">I", made, made.index(name) + 4)
            struct.pack_into(">3i", made, offset + 8, *(round(value * 65536) for value in xyz))
    except (ArithmeticError, ValueError, struct.error):
        return None
    return bytes(made)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        # As in a browser, a profile that is broken or made for other channels is ignored.
        with suppress(ImageCms.PyCMSError):
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), _SRGB, outputMode="RGB"
            )
            assert converted is not None
            return converted
    return image if image.mode == "RGB" else image.convert("RGB")
