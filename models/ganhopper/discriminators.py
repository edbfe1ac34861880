"""The discriminators that a model keeps, to read how far a frame has come."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.card import (
    PatchSpec,
    ProbeSpec,
)
from hopmix.models.ganhopper.layers import (
    SLOPE,
    instance_norm,
    randomise,
)
from hopmix.models.ganhopper.resnet import ResNetTrunk


class PatchDiscriminator(nn.Sequential):
    """One unbounded score a patch: N×1×H/s×W/s, where s is 2 to the power of `halvings`."""

    def __init__(self, spec: PatchSpec) -> None:
        widths = [spec.width * 2 ** min(level, 3) for level in range(spec.halvings + 1)]
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(SLOPE)]
        for a, b in pairwise(widths[:-1]):
            layers += [nn.Conv2d(a, b, 4, 2, 1, bias=False), instance_norm(b), nn.LeakyReLU(SLOPE)]
        keep_size = nn.ZeroPad2d((1, 2, 1, 2))
        super().__init__(
            *layers,
            keep_size,
            nn.Conv2d(widths[-2], widths[-1], 4, bias=False),
            instance_norm(widths[-1]),
            nn.LeakyReLU(SLOPE),
            keep_size,
            nn.Conv2d(widths[-1], 1, 4),
        )
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                randomise(layer.weight, 0.02)


class HybridProbe(ResNetTrunk):
    """A hybrid discriminator that knows what things look like: only its heads are trained."""

    def __init__(self, spec: ProbeSpec, targets: tuple[int, ...]) -> None:
        w0, w1, w2, w = spec.widths
        super().__init__(w0, w1, w2)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(w2, w, 3, 1, 1), nn.ReLU(), nn.Conv2d(w, 1, 3, 1, 1))
            if domain in targets
            else nn.Module()
            for domain in (0, 1)
        )

    def read(self, images: Tensor, target: int) -> Tensor:
        """How far each image has come toward `target`, not yet clamped to [0, 1]."""
        scores: Tensor = self.heads[target](self.features(F.avg_pool2d(images, 2)))
        return scores.float().mean((1, 2, 3))
