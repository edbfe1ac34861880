"""The papers' losses, each a mean. Images are in [-1, 1]; scores are a discriminator's output."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def least_squares(scores: Sequence[Tensor], target: float) -> Tensor:
    """Squared distance from `target`, with equal weight for each of a discriminator's heads."""
    return torch.stack([(head.float() - target).square().mean() for head in scores]).mean()


def cycle_loss(before: Tensor, there_and_back: Tensor) -> Tensor:
    """One hop of the opposite generator undoes a hop."""
    return F.l1_loss(there_and_back, before)


def adversarial_loss(fake_scores: Sequence[Tensor]) -> Tensor:
    """A generator's images pass as real."""
    return least_squares(fake_scores, 1)


def hybrid_loss(scores: Tensor, target: int, hop: int, hops: int) -> Tensor:
    """After hop n of h, an image is n/h of the way to domain `target`, where A is 0 and B is 1."""
    way = min(1, hop / hops)
    return least_squares([scores], way if target else 1 - way)


def smoothness_loss(before: Tensor, after: Tensor) -> Tensor:
    """A hop is small."""
    return F.l1_loss(after, before)


def discriminator_loss(ones: Sequence[Tensor], zeros: Sequence[Tensor]) -> Tensor:
    """Real scores 1 and fake 0; for the hybrid discriminator, B scores 1 and A 0."""
    return (least_squares(ones, 1) + least_squares(zeros, 0)) / 2


def guidance_loss(predicted: Tensor, features: Tensor) -> Tensor:
    """Not in the paper: a generator's bottleneck predicts a pretrained network's features."""
    features = F.adaptive_avg_pool2d(features.float(), (predicted.size(2), predicted.size(3)))
    return 1 - F.cosine_similarity(predicted.float(), features).mean()


def perceptual_loss(features: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    """Not in the paper: at each place, a pretrained network sees what it does in the true photo."""
    return torch.stack([*map(guidance_loss, features, wanted)]).mean()


def colour_losses(before: Tensor, after: Tensor) -> dict[str, Tensor]:
    """Not in the paper: a hop keeps the light and the hue of each 8×8 block."""
    change = F.avg_pool2d(after - before, 8)
    light = change.mean(1, keepdim=True)
    return {"light": light.square().mean(), "hue": (change - light).square().mean()}


def segmentation_loss(logits: Tensor, target: Tensor, class_weights: Tensor) -> Tensor:
    """Cross-entropy against probabilities, which are all 0 where a pixel is unlabelled."""
    weighted = target * class_weights.view(-1, 1, 1)
    # On a CPU, a softmax over a few adjacent values is several times slower than one across planes.
    planes = logits.to(torch.float32, memory_format=torch.contiguous_format)
    return -(planes.log_softmax(1) * weighted).sum() / weighted.sum().clamp_min(1e-6)


def berhu_loss(error: Tensor, known: Tensor) -> Tensor:
    """|e| up to c, then (e² + c²) / 2c, where c is a fifth of the largest |e| that is `known`."""
    size = torch.where(known, error.abs(), 0)
    c = (size.detach().max() / 5).clamp_min(1e-6)
    return torch.where(size <= c, size, (size**2 + c**2) / (2 * c)).sum() / known.sum().clamp_min(1)


def latent_loss(a: Tensor, b: Tensor, relative: bool) -> Tensor:
    """L2 between paired latents. `relative` to their mean square, shrinking both gains nothing."""
    a, b = a.float(), b.float()
    return F.mse_loss(a, b) / (
        (a.square().mean() + b.square().mean() + 1e-8) / 2 if relative else 1
    )


def centre_weights(like: Tensor) -> Tensor:
    """H×W: 1 within 0.6 of the way from the centre to an edge, and 0 in the corners."""
    y, x = (torch.linspace(-1, 1, side, device=like.device) for side in like.shape[2:])
    return ((1.15 - torch.hypot(y[:, None], x)) / 0.55).clamp(0, 1)


def centred_least_squares(scores: Sequence[Tensor], target: float) -> Tensor:
    """`least_squares` on the subject, so that the domains' backgrounds need not match."""
    heads = []
    for head in scores:
        weights = centre_weights(head) + 0.05
        heads.append(((head.float() - target).square() * weights).mean() / weights.mean())
    return torch.stack(heads).mean()


def distribution_loss(embeddings: Tensor, real: Tensor, recent: Tensor) -> Tensor:
    """A loss with the gradient of the maximum mean discrepancy. Rows have unit length.

    It draws each generated picture toward the real ones, and away from the other generated ones.
    Those must be `recent`: against old ones, a generator only cycles from one look to the next.
    """

    def kernel(others: Tensor) -> Tensor:
        return (1 + 3 * embeddings @ others.T) ** 3 / 18

    generated = kernel(torch.cat([embeddings.detach(), recent]))
    apart = (generated.sum() - generated.diagonal().sum()) / (generated.numel() - len(embeddings))
    return apart - kernel(real).mean()


def arrival_loss(way: Tensor) -> Tensor:
    """The hybrid loss of a destination: it has come the whole way, or nearly."""
    return (0.9 - way).relu().square().mean()


def block_colour_loss(original: Tensor, destination: Tensor) -> Tensor:
    """Each of 8×8 blocks keeps its mean colour."""
    return F.adaptive_avg_pool2d(destination - original, 8).square().mean()


def surround_loss(original: Tensor, destination: Tensor) -> Tensor:
    """What lies around the subject stays as it is."""
    return ((destination - original).abs() * (1 - centre_weights(original)).square()).mean()


def structure_loss(original: Tensor, destination: Tensor, where: Tensor | None = None) -> Tensor:
    """Edges stay as they are, whatever becomes of the light: 1 − the local correlation.

    `where` is N×1×h×w at any size, and weighs each place.
    """
    a, b = (F.avg_pool2d(each.mean(1, keepdim=True), 2) for each in (original, destination))
    mean_a, mean_b, aa, bb, ab = (F.avg_pool2d(x, 8, 4) for x in (a, b, a * a, b * b, a * b))
    flat = 1e-3  # a variance below which a patch has no edges to keep
    spread = ((aa - mean_a**2).relu() + flat) * ((bb - mean_b**2).relu() + flat)
    lost = 1 - (ab - mean_a * mean_b + flat) / spread.sqrt()
    weights = 1 if where is None else F.interpolate(where, lost.shape[2:], mode="bilinear")
    return (weights * lost).mean()


def self_similarity(features: Tensor) -> Tensor:
    """N×P×P: how alike each two places of N×C×h×w features are."""
    tokens = features.float().flatten(2)
    tokens = F.normalize(tokens - tokens.mean(2, keepdim=True), dim=1)
    return tokens.mT @ tokens


def layout_loss(original: Tensor, destination: Tensor) -> Tensor:
    """Between two `self_similarity`s. A horse may become a zebra, but a patch of its field not."""
    return 10 * F.mse_loss(destination, original)


def shift_loss(shifts: Tensor, recent: Tensor, wanted: Tensor) -> Tensor:
    """The squared error of the mean shift of embeddings, relative to the one that is `wanted`.

    `recent` is that mean over the last few batches, and `shifts` carries this batch's gradient.
    Being relative, it pulls as hard between two seasons as between two species.
    """
    mean = shifts.mean(0)
    error = recent + (mean - mean.detach()) - wanted
    return error @ error / (wanted @ wanted).clamp_min(1e-6)


def pace_loss(pace: Tensor, done: Tensor, hops: int) -> Tensor:
    """With n of h hops done, the next covers 1/(h − n) of what is left, so that all are even."""
    wanted = 1 / (hops - done).clamp(min=1)
    # The last hop aims past 1, so that a small error still takes it all the way.
    return F.mse_loss(pace, torch.where(wanted == 1, 1.15, wanted))
