"""Scores of predicted maps, each taken over all the pixels of a set."""

import numpy as np

from hopmix.models.files.resize import Map
from hopmix.models.modalities import Modality
from hopmix.models.modalities.base import Totals


class Scorer:
    def __init__(self, modality: Modality) -> None:
        self.modality = modality
        self.totals: Totals = np.zeros(())

    def add(self, predicted: Map, truth: Map) -> None:
        self.totals = self.totals + self.modality.totals(predicted, truth)

    def scores(self) -> dict[str, float]:
        return self.modality.scores(self.totals)

    def class_iou(self) -> dict[str, float]:
        return self.modality.class_scores(self.totals)

    def merit(self) -> float:
        return self.modality.merit(self.totals)
