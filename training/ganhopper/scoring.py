"""Scoring pictures against the real photos of two domains, whatever made them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from hopmix.models.card import ImageNetClasses
from hopmix.training.ganhopper import metrics
from hopmix.training.ganhopper.inception import Inception
from hopmix.training.ganhopper.judges import Classifier, Describer, Probe, Verdict
from hopmix.training.report import Row

SAMPLE = 100
"""The photos of each domain whose patches are kept, and that are judged at every hop."""


@dataclass(frozen=True, kw_only=True)
class JudgeSpec:
    classifier: str
    describer: str
    inception: str
    """Empty for no FID."""
    classes: ImageNetClasses | None
    """Without them, a linear probe on the describer's features stands in for the classifier."""


class FrameScorer:
    def __init__(self, spec: JudgeSpec, images: Sequence[Tensor]) -> None:
        """`images` are the two domains' real photos, N×C×H×W in [-1, 1]."""
        self.images, device = images, images[0].device
        self.describe = Describer(device, spec.describer)
        described = ((whole, each[:SAMPLE].clone()) for whole, each in map(self.describe, images))
        self.real, self.patches = zip(*described, strict=True)
        self.classify = Classifier(spec.classes, device, spec.classifier) if spec.classes else None
        self.probe = Probe(*self.real)
        self.inception = Inception(device, spec.inception) if spec.inception else None

    def verdict(self, frames: Tensor, target: int, features: Tensor | None = None) -> Verdict:
        if self.classify:
            return self.classify(frames, target)
        return self.probe(self.describe(frames)[0] if features is None else features, target)

    def score(self, frames: Tensor | None, target: int) -> tuple[Row, Verdict, Tensor]:
        """For frames of the first so many source photos, or for None those photos as they are.

        It returns their figures, the verdict on each, and their features.
        """
        source = 1 - target
        if frames is None:
            frames = self.images[source][:SAMPLE]
            features, patches = self.real[source][:SAMPLE], self.patches[source]
        else:
            features, patches = self.describe(frames)
        verdict, count = self.verdict(frames, target, features), len(frames)
        similarity = F.cosine_similarity(patches[:SAMPLE], self.patches[source][:count], 2)
        row = arrival(verdict) | {
            "gap closed": metrics.gap_closed(
                self.real[source][:count], features, self.real[target]
            ),
            "likeness": metrics.likeness(self.images[source][:count], frames),
            "distance": metrics.mean(1 - similarity.mean(1)),
        }
        return row, verdict, features

    def distances(self, frames: Tensor, features: Tensor, target: int) -> Row:
        """From the frames as a set to the target's real photos."""
        pairs = {("Fréchet", "KID"): (features, self.real[target])}
        if self.inception:
            pairs["FID", "Inception KID"] = (
                self.inception(frames),
                self.inception(self.images[target]),
            )
        row: Row = {}
        for (frechet, kid), (ours, real) in pairs.items():
            row |= {frechet: metrics.frechet(ours, real), kid: metrics.kid(ours, real)[0].item()}
        return row


def arrival(verdict: Verdict) -> Row:
    return {
        "arrived": metrics.share(verdict.arrived),
        "leaning": metrics.share(verdict.leaning),
        "probability": metrics.mean(verdict.probability),
    }
