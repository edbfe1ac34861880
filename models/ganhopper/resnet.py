"""The first five blocks of ResNet-18, from which a finder and a hybrid probe start."""

from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.tensors import as_rgb


class BasicBlock(nn.Module):
    """ResNet's block, with its batch norms folded into the convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 3, stride, 1)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNetTrunk(nn.Module):
    """A network whose `features` are those of ResNet-18 at a sixteenth of the image's size."""

    def __init__(self, w0: int, w1: int, w2: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, w0, 7, 2, 3),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            BasicBlock(w0, w0),
            BasicBlock(w0, w0),
        )
        self.body = nn.Sequential(BasicBlock(w0, w1, 2), BasicBlock(w1, w1), BasicBlock(w1, w2, 2))

    def features(self, images: Tensor) -> Tensor:
        """The last of `stages`, for N×C×H×W images in [-1, 1]."""
        return self.stages(images)[-1]

    def stages(self, images: Tensor) -> list[Tensor]:
        """The features at a quarter, an eighth and a sixteenth of the images' size."""
        down, keep, down_again = self.body
        quarter = self.stem(as_rgb(images))
        return [quarter, eighth := keep(down(quarter)), down_again(eighth)]
