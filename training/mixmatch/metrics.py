"""Scores of predicted maps, each taken over all the pixels of a set."""

import math

import numpy as np

from hopmix.models.files.resize import Map
from hopmix.models.modalities import UNLABELLED, Categorical, Metric, Modality


class Scorer:
    """Totals for one target modality. Unlabelled pixels and holes in the truth are left out."""

    def __init__(self, modality: Modality) -> None:
        self.modality = modality
        self.confusion = np.zeros((modality.channels,) * 2, np.int64)
        self.pixels = self.close = 0
        self.squared_error = 0.0

    def add(self, predicted: Map, truth: Map) -> None:
        if isinstance(self.modality, Categorical):
            known, classes = truth != UNLABELLED, self.modality.channels
            pairs = truth[known].astype(np.intp) * classes + predicted[known]
            self.confusion += np.bincount(pairs, minlength=classes**2).reshape(classes, classes)
            return
        if isinstance(self.modality, Metric):
            predicted, truth = predicted[truth > 0], truth[truth > 0]
            self.close += int(((predicted < 1.25 * truth) & (truth < 1.25 * predicted)).sum())
        self.pixels += truth.size
        self.squared_error += float(np.square(predicted.astype(np.float64) - truth).sum())

    def class_iou(self) -> dict[str, float]:
        """In percent, for each class that the truth holds."""
        if not isinstance(self.modality, Categorical):
            return {}
        hits, present = self.confusion.diagonal(), self.confusion.sum(1)
        union = present + self.confusion.sum(0) - hits
        return {
            self.modality.classes[index]: float(100 * hits[index] / union[index])
            for index in np.flatnonzero(present).tolist()
        }

    def scores(self) -> dict[str, float]:
        if isinstance(self.modality, Categorical):
            iou = list(self.class_iou().values())
            accuracy = 100 * self.confusion.trace() / max(1, self.confusion.sum())
            return {"miou": sum(iou) / max(1, len(iou)), "accuracy": float(accuracy)}
        rmse = math.sqrt(self.squared_error / max(1, self.pixels))
        if isinstance(self.modality, Metric):
            return {"delta1": self.close / max(1, self.pixels), "rmse": rmse}
        return {"rmse": rmse}

    def merit(self) -> float:
        """The main score, on a scale of about 0 to 1 whatever the modality."""
        scores = self.scores()
        if "miou" in scores:
            return scores["miou"] / 100
        return scores.get("delta1", 1 - scores["rmse"] / 64)
