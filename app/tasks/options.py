"""The options of the two routes. The client's keywords and the command line's flags are these."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticCustomError

from hopmix.app.tasks.formats import CHAIN_FORMATS, MAP_FORMATS
from hopmix.models.card import MAX_FOV, MAX_HOPS, MIN_FOV, MIN_SIZE
from hopmix.models.errors import InputError
from hopmix.models.files.photos import Box, Encoding
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.subjects import MAX_SUBJECTS
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.schema import Schema

if TYPE_CHECKING:
    ChainFormatName = str
    MapFormatName = str
else:
    ChainFormatName, MapFormatName = Literal[*CHAIN_FORMATS], Literal[*MAP_FORMATS]

ModelName = Annotated[
    str,
    BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name),
    Field(description="A model's name or, with no server, its folder"),
]


def _between_commas(value: Any) -> Any:
    is_list = hasattr(value, "__iter__") and not isinstance(value, str)
    return ",".join(map(str, value)) if is_list else value


Numbers = Annotated[str, BeforeValidator(_between_commas)]
"""Text, which Python callers may give as a tuple."""


class ChainOptions(Schema):
    hops: Annotated[int, Field(ge=1, le=MAX_HOPS)] | Literal["auto"] | None = Field(
        None, description="1 to 32, or `auto` to stop on arrival. Default: the model's"
    )
    model: ModelName = "cat2dog"
    to: str | None = Field(None, description="The domain to move toward. Default: the second")
    size: int | None = Field(
        None, ge=MIN_SIZE, le=1 << 16, description="The short side to work at. Default: the model's"
    )
    crop: Numbers | None = Field(
        None,
        max_length=64,
        description="`auto` for the subject that the model finds, `none` for the whole picture, or "
        "x,y,w,h in pixels of the upright upload. Default: auto if the model has a finder",
    )
    subject: int | None = Field(
        None, ge=1, le=MAX_SUBJECTS, description="Which one, from the most prominent. Default: 1"
    )
    output: Literal["working", "full"] | Annotated[int, Field(ge=MIN_SIZE, le=1 << 16)] = Field(
        "working",
        description="`full` carries each frame back onto the upload, at its own size. A number "
        "does the same at a long side of at most so many pixels",
    )
    format: ChainFormatName | None = Field(None, description="Default: by Accept, or else ndjson")
    encoding: Encoding | None = Field(
        None, description="Each frame's file type. Default: png, or tiff if a PNG cannot hold it"
    )

    @field_validator("hops", "output", mode="wrap")
    @classmethod
    def _one_message(
        cls, value: object, check: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """pydantic would give a message for each member of the union."""
        try:
            return check(value)
        except ValidationError:
            wanted = {
                "hops": f"1 to {MAX_HOPS}, or 'auto'",
                "output": f"'working', 'full', or a long side of {MIN_SIZE} to {1 << 16}",
            }[str(info.field_name)]
            raise PydanticCustomError("choice", "give {wanted}", {"wanted": wanted}) from None

    @property
    def box(self) -> Box | None:
        if self.crop is None or self.crop in ("auto", "none"):
            return None
        try:
            x, y, width, height = map(int, self.crop.split(","))
        except ValueError:
            raise InputError("crop: give auto, none, or four whole numbers as x,y,w,h") from None
        if min(x, y) < 0 or min(width, height) < 1:
            raise InputError("crop: x and y start at 0, and the width and height at 1")
        return x, y, width, height


class PredictionOptions(Schema):
    model: ModelName = "indoor"
    format: MapFormatName = "png"
    fov: float | None = Field(
        None,
        ge=MIN_FOV,
        le=MAX_FOV,
        description="The camera's horizontal field of view in degrees. Default: the model's",
    )
    intrinsics: Numbers | None = Field(
        None, max_length=128, description="fx,fy,cx,cy in pixels of the upload, in place of `fov`"
    )
    turn: int | None = Field(
        None,
        ge=0,
        le=270,
        multiple_of=90,
        description="The clockwise turn in degrees that would bring the upload upright. "
        "Without it, a map that does not look upright is refused",
    )
    units_per_meter: float | None = Field(
        None,
        ge=1e-9,
        le=1e9,
        description="The depth map's unit. Default: 1000 for integers, 1 for floats",
    )
    alpha: float | None = Field(
        None, ge=0, le=1, description="The weight of `image` against `rgb`. Default: the model's"
    )

    def camera(self, size: Size, usual_fov: float) -> Camera:
        """The camera that took an upload of this size."""
        if self.intrinsics is None and not self.fov and self.turn in (90, 270):
            # On a map that lies on its side, the usual angle is that of the long side.
            focal = Camera.with_fov(usual_fov, (max(size), min(size))).fx
            return Camera.with_fov(usual_fov, size)._replace(fx=focal, fy=focal)
        if self.intrinsics is None:
            return Camera.with_fov(self.fov or usual_fov, size)
        if self.fov:
            raise InputError("intrinsics: they include the field of view, so leave out fov")
        try:
            fx, fy, cx, cy = map(float, self.intrinsics.split(","))
        except ValueError:
            raise InputError("intrinsics: give four numbers as fx,fy,cx,cy") from None
        camera = Camera(fx, fy, cx, cy, size)
        centred = all(
            0.3 < centre / side < 0.7 for centre, side in zip((cx, cy), size, strict=True)
        )
        if not (centred and fx > 0 and 0.5 <= fy / fx <= 2 and MIN_FOV <= camera.fov <= MAX_FOV):
            raise InputError(
                f"intrinsics: they do not fit a map of {size[0]}×{size[1]}: give fx,fy,cx,cy in "
                "its own pixels, scaled as it was"
            )
        return camera
