"""The network that finds a model's subjects in a whole photo, each by two points such as eyes."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.subjects import CHANNELS, SCALES, Subject, decode
from hopmix.models.tensors import from_bytes


class BasicBlock(nn.Module):
    """ResNet's block, with its batch norms folded into the convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 3, stride, 1)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class Finder(nn.Module):
    """The first five blocks of ResNet-18, and a head that describes each 16×16 cell of an image.

    It knows subjects of a narrow range of sizes, so it looks at an image at each of `SCALES`.
    `subjects.decode` gives the meaning of its channels.
    """

    def __init__(self, widths: tuple[int, int, int, int]) -> None:
        super().__init__()
        w0, w1, w2, head = widths
        self.stem = nn.Sequential(
            nn.Conv2d(3, w0, 7, 2, 3),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            BasicBlock(w0, w0),
            BasicBlock(w0, w0),
        )
        self.body = nn.Sequential(BasicBlock(w0, w1, 2), BasicBlock(w1, w1), BasicBlock(w1, w2, 2))
        self.head = nn.Sequential(
            nn.Conv2d(w2, head, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(head, head, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(head, CHANNELS, 1),
        )

    def cells(self, images: Tensor) -> Tensor:
        """N×3×H×W in [-1, 1] to N×CHANNELS×H/16×W/16."""
        cells: Tensor = self.head(self.body(self.stem(images)))
        return cells.float()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.cells(F.avg_pool2d(images, s) if s > 1 else images) for s in SCALES)


@torch.no_grad()
def find(finder: Finder, photo: Image.Image, threshold: float) -> list[Subject]:
    """The subjects in an RGB photo that has its `subjects.search_size`."""
    images = from_bytes(torch.from_numpy(np.array(photo))[None])
    outputs = finder(images.to(next(finder.parameters()).device))
    return decode([each[0].cpu().numpy() for each in outputs], photo.size, threshold)
