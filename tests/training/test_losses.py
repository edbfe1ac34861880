"""Each loss against a value worked out by hand."""

import math

import pytest
import torch

from hopmix.training import losses


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


def test_cycle_and_smoothness_are_mean_absolute_differences():
    assert losses.cycle_loss(t(0, 1, -1, 0.5), t(0.5, 1, 0, 0)).item() == pytest.approx(2 / 4)
    assert losses.smoothness_loss(t(0, 0), t(0.2, -0.6)).item() == pytest.approx(0.4)


def test_adversarial_loss_weighs_each_head_alike():
    assert losses.adversarial_loss([t(0, 0.5)]).item() == pytest.approx((1 + 0.25) / 2)
    assert losses.adversarial_loss([t(0, 0.5), t(3)]).item() == pytest.approx((0.625 + 4) / 2)


def test_discriminator_loss_is_halved():
    assert losses.discriminator_loss([t(1, 0)], [t(0.5, 0.5)]).item() == pytest.approx(0.75 / 2)


@pytest.mark.parametrize(
    ("target", "hop", "expected"), [(1, 1, 0.0625), (1, 4, 0.625), (0, 1, 0.3125), (0, 4, 0.125)]
)
def test_hybrid_loss_aims_at_n_over_h(target, hop, expected):
    assert losses.hybrid_loss(t(0, 0.5), target, hop, hops=4).item() == pytest.approx(expected)


def test_colour_losses_tell_light_from_hue_and_ignore_fine_detail():
    def of(change):
        found = losses.colour_losses(torch.zeros(1, 3, 8, 8), change.expand(1, 3, 8, 8))
        return [found[name].item() for name in ("light", "hue")]

    assert of(torch.tensor(0.5)) == [0.25, 0]
    assert of(torch.tensor([0.3, -0.3, 0]).view(3, 1, 1)) == pytest.approx([0, 0.06])
    assert of(torch.tensor([1.0, -1]).repeat(4)) == [0, 0]


def test_guidance_loss_is_a_cosine_distance():
    predicted = t(3, 0, 0, 2).view(2, 2, 1, 1)
    assert losses.guidance_loss(predicted, t(1, 0, 1, 0).view(2, 2, 1, 1)).item() == 0.5


def test_berhu_turns_quadratic_past_a_fifth_of_the_largest_error_and_skips_holes():
    known = torch.tensor([True, True, True, False])
    assert losses.berhu_loss(t(0.5, -2, 5, 100), known).item() == pytest.approx(16 / 3)


def test_segmentation_loss_weighs_classes_and_skips_unlabelled_pixels():
    logits = t(math.log(3), 0, 9, 0, 0, -9).view(1, 2, 1, 3)
    target = t(1, 0, 0, 0, 1, 0).view(1, 2, 1, 3)
    expected = (math.log(4 / 3) + 3 * math.log(2)) / 4
    assert losses.segmentation_loss(logits, target, t(1, 3)).item() == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1, 0.1])
def test_relative_latent_loss_gains_nothing_from_shrinking(scale):
    a, b = t(1, 1) * scale, t(1, -1) * scale
    assert losses.latent_loss(a, b, relative=False).item() == pytest.approx(2 * scale**2)
    assert losses.latent_loss(a, b, relative=True).item() == pytest.approx(2, rel=1e-4)
