"""The training settings (recipe) for mix and match, and the translations each step trains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hopmix.models.card import MAX_FOV, MIN_FOV, CoderSpec, MixMatchCard, PatchSpec
from hopmix.models.errors import InputError
from hopmix.models.mixmatch.geometry import FARTHEST, NEAREST
from hopmix.models.modalities import Metric, Modality, ModalityName, Picture
from hopmix.models.schema import BelowOne, Schema
from hopmix.training.mixmatch.augment import Augment
from hopmix.training.mixmatch.data import Dataset
from hopmix.training.mixmatch.orientation import FEWEST_SCENES
from hopmix.training.mixmatch.painting import PainterSpec
from hopmix.training.mixmatch.teacher import TeacherSpec

Kinds = Annotated[str, Field(pattern="^(image|metric|categorical)-(image|metric|categorical)$")]
Role = Literal["seen", "auto", "pseudo", "taught", "fused"]


class Effort(Schema):
    """The loss weight and batch sizes for translations from one type of modality to another."""

    weight: NonNegativeFloat | None = None
    rows: NonNegativeInt | None = None
    taught_rows: NonNegativeInt = 0
    """Extra examples whose input is a pseudo-label and whose target is ground truth."""
    fused_rows: NonNegativeInt = 0


class MixMatchWeights(Schema):
    translation: NonNegativeFloat
    latent: NonNegativeFloat
    adversarial: NonNegativeFloat
    guidance: NonNegativeFloat


class Inherited(Schema):
    """The parts that `--from` brings, as its card names them. They stay, trained or not."""

    painter: tuple[PositiveInt, ...] = ()
    oriented: tuple[str, ...] = ()


class MixMatchRecipe(Schema):
    """docs/training.md describes each setting."""

    revision: Literal[1, 2] = 1
    """1 for a run started before classes were validated, which must keep reading them as it did."""
    seed: int = 0
    absent: tuple[str, ...] = ()
    modalities: dict[ModalityName, Modality]
    size: tuple[PositiveInt, PositiveInt]
    fov: float = Field(ge=MIN_FOV, le=MAX_FOV)
    coder: CoderSpec
    snap: bool
    vgg16: Path | None = None
    critic: PatchSpec
    teacher: TeacherSpec | Literal[False]
    painter: PainterSpec | Literal[False] = False
    orientation: NonNegativeInt = 0
    inherited: Inherited = Inherited()
    batch: PositiveInt
    weights: MixMatchWeights
    efforts: dict[Kinds, Effort]
    pseudo_from: float = Field(ge=0, le=1)
    aligned: PositiveInt
    relative: bool
    noise: NonNegativeFloat
    alpha: float = Field(ge=0, le=1)
    balance: NonNegativeFloat
    log_depth: bool
    muon: bool
    rate: PositiveFloat
    betas: tuple[BelowOne, BelowOne]
    decay: NonNegativeFloat
    flat: BelowOne
    average: BelowOne
    validation: float = Field(ge=0, le=0.5)
    shake: Augment

    @model_validator(mode="after")
    def _size_fits(self) -> Self:
        stride = self.coder.stride
        if any(side % stride or side < max(32, 2 * stride) for side in self.size):
            raise ValueError(
                f"each side must be a multiple of {stride}, from {max(32, 2 * stride)}"
            )
        return self

    @property
    def painting(self) -> PainterSpec | None:
        """Without a teacher, a run uses no pretrained network at all."""
        return self.painter if self.painter and self.teacher else None

    def orientation_steps(self, dataset: Dataset, name: str) -> int:
        return self.orientation if len(dataset.having(name)) >= FEWEST_SCENES else 0

    def _painter_widths(self, anchor: Modality) -> tuple[int, ...]:
        """One for each size down to the latent's."""
        widths = self.inherited.painter or (self.painting.widths if self.painting else ())
        sizes = self.coder.latent_stride.bit_length()
        return (widths + widths[-1:] * sizes)[:sizes] if is_photo(anchor) else ()

    def card(self, dataset: Dataset) -> MixMatchCard:
        for name, modality in dataset.modalities.items():
            if self.coder.geometry and isinstance(modality, Metric) and modality.span:
                near, far = modality.span
                if far < NEAREST or far > FARTHEST:
                    raise InputError(
                        f"{name} reads as {near:g} to {far:g} m, outside {NEAREST} to {FARTHEST:g} "
                        "m: give --units-per-meter, or --set coder.geometry=false"
                    )
        oriented = [
            name
            for name, modality in dataset.modalities.items()
            if not isinstance(modality, Picture)
            and (name in self.inherited.oriented or self.orientation_steps(dataset, name))
        ]
        return MixMatchCard(
            modalities=dataset.modalities,
            anchor=dataset.anchor,
            size=self.size,
            aspect=dataset.aspect,
            fov=self.fov,
            alpha=self.alpha,
            coder=self.coder,
            snap=self.snap,
            painter=self._painter_widths(dataset.modalities[dataset.anchor]),
            oriented=tuple(oriented),
            roughness=dataset.roughness(self.size) if self.coder.geometry else {},
        )


def is_photo(modality: Modality) -> bool:
    return isinstance(modality, Picture) and modality.channels == 3


@dataclass(frozen=True)
class Route:
    """One translation, trained on the first `rows` scenes drawn from the set that has `group`."""

    role: Role
    group: str
    source: str
    target: str
    rows: int
    weight: float


def plan(recipe: MixMatchRecipe, card: MixMatchCard, pseudo: bool) -> list[Route]:
    """The routes of one step, with or without the pseudo-pairs."""
    anchor, routes = card.anchor, []
    others = [name for name in card.modalities if name != anchor]
    for has, lacks in zip(others, reversed(others), strict=True):
        wanted: list[tuple[Role, str, str]] = [
            ("seen", anchor, has),
            ("seen", has, anchor),
            ("auto", anchor, anchor),
            ("auto", has, has),
        ]
        if recipe.teacher:
            wanted.append(("seen", anchor, lacks))
        if pseudo:
            wanted += [("pseudo", has, lacks), ("fused", has, lacks)]
        if pseudo and recipe.teacher:
            wanted.append(("taught", lacks, has))
        for role, source, target in wanted:
            kinds = f"{card.modalities[source].type}-{card.modalities[target].type}"
            effort = recipe.efforts.get(kinds, Effort())
            rows = {"taught": effort.taught_rows, "fused": effort.fused_rows}.get(role, effort.rows)
            weight = recipe.weights.translation if effort.weight is None else effort.weight
            rows = recipe.batch if rows is None else rows
            if rows and weight and not card.paints(target):
                routes.append(Route(role, has, source, target, rows, weight))
    return routes
