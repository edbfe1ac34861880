"""The layers that GANHopper's networks share."""

from torch import Tensor, nn

SLOPE = 0.2


def instance_norm(channels: int) -> nn.InstanceNorm2d:
    return nn.InstanceNorm2d(channels, affine=True)


def randomise(weight: Tensor, std: float) -> None:
    if not weight.is_meta:  # for which torch would spend a second on importing its compiler
        nn.init.normal_(weight, std=std)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        change = input
        for layer in self:
            change = layer(change)
        return input + change


def conv(a: int, b: int, kernel: int = 3, stride: int = 1, gain: float = 1) -> nn.Conv2d:
    layer = nn.Conv2d(a, b, kernel, stride, (kernel - 1) // 2)
    randomise(layer.weight, gain / (a * kernel**2) ** 0.5)
    return layer


def activation() -> nn.Module:
    return nn.LeakyReLU(SLOPE)


def block(w: int) -> Residual:
    return Residual(nn.GroupNorm(1, w), conv(w, w), activation(), conv(w, w, gain=0.3))
