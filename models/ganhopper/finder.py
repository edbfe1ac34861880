"""A detector that locates each subject in a photo by two keypoints, such as the eyes."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.ganhopper.resnet import ResNetTrunk
from hopmix.models.ganhopper.subjects import CHANNELS, SCALES, Subject, decode
from hopmix.models.tensors import from_bytes


class Finder(ResNetTrunk):
    """Predicts, for each 16×16 cell of an image, the channels that `subjects.decode` reads.

    It detects only a narrow range of sizes, so it runs on the image at each of `SCALES`.
    """

    def __init__(self, widths: tuple[int, int, int, int]) -> None:
        w0, w1, w2, head = widths
        super().__init__(w0, w1, w2)
        self.head = nn.Sequential(
            nn.Conv2d(w2, head, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(head, head, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(head, CHANNELS, 1),
        )

    def cells(self, images: Tensor) -> Tensor:
        """N×3×H×W in [-1, 1] to N×CHANNELS×H/16×W/16."""
        cells: Tensor = self.head(self.features(images))
        return cells.float()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.cells(F.avg_pool2d(images, s) if s > 1 else images) for s in SCALES)


@torch.no_grad()
def find(finder: Finder, photo: Image.Image, threshold: float) -> list[Subject]:
    """Detect the subjects in an RGB photo that is already resized to `subjects.search_size`."""
    images = from_bytes(torch.from_numpy(np.array(photo))[None])
    outputs = finder(images.to(next(finder.parameters()).device))
    return decode([each[0].cpu().numpy() for each in outputs], photo.size, threshold)
