"""Colour profiles: a photo's own colours to sRGB."""

import io
import struct
from contextlib import suppress

from PIL import Image, ImageCms

from hopmix.models.errors import InputError

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_PRIMARIES = {
    9: [(0.6734, 0.2790, -0.0019), (0.1656, 0.6753, 0.0300), (0.1251, 0.0456, 0.7969)],
    12: [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],
}
"""BT.2020 and Display P3 by their numbers in ITU-T H.273: red, green and blue in D50 XYZ."""
_HDR_CURVES = {16: "PQ", 18: "HLG"}


def profile_of(image: Image.Image) -> bytes | None:
    """Its ICC profile, or one that says what a HEIC's colour tag does."""
    tag = image.info.get("nclx_profile") or {}
    if profile := image.info.get("icc_profile"):
        return bytes(profile)
    if curve := _HDR_CURVES.get(tag.get("transfer_characteristics", 0)):
        raise InputError(
            f"the photo is HDR ({curve}), which would look washed out: export it as SDR"
        )
    if not (primaries := _PRIMARIES.get(tag.get("color_primaries", 0))):
        return None
    made = bytearray(_SRGB.tobytes())
    for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", made, made.index(name) + 4)
        struct.pack_into(">3i", made, offset + 8, *(round(value * 65536) for value in xyz))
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
