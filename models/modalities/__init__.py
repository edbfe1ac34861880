"""The types of map that a mix and match model translates between, one file each."""

from typing import Annotated

from pydantic import Field

from hopmix.models.modalities.categorical import Categorical
from hopmix.models.modalities.metric import Metric
from hopmix.models.modalities.picture import Picture

__all__ = ["Categorical", "Metric", "Modality", "ModalityName", "Picture"]

Modality = Annotated[Categorical | Metric | Picture, Field(discriminator="type")]
ModalityName = Annotated[str, Field(pattern="^[A-Za-z][A-Za-z0-9_]*$")]
