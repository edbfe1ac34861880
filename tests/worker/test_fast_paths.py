"""Each shortcut gives what the long way gives."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hopmix.models.card import PatchSpec, ResNetSpec, UNetSpec
from hopmix.models.files import png
from hopmix.models.ganhopper.generators import ResNetGenerator, UNetGenerator
from hopmix.training.ganhopper.discriminators import Critic, together
from hopmix.worker.engine.rewrites import WinogradRows, rewritten


@given(
    st.sampled_from(["L", "P", "I;16", "RGB", "RGBA"]),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([1, 500, 1 << 20]),
)
def test_a_png_reads_back_exactly(mode, size, band):
    noise = np.random.default_rng(size).bytes(4 * size[0] * size[1] + 768)
    image = Image.frombytes(mode, size, noise)
    if mode == "P":
        image.putpalette(noise[:768])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(png, "BAND_BYTES", band)
        data = png.write_png(image)
        assert mode != "RGB" or png.write_png(np.asarray(image)) == data
    Image.open(io.BytesIO(data)).verify()  # its checksums
    found = Image.open(io.BytesIO(data))
    assert (found.mode, found.size, found.tobytes()) == (mode, size, image.tobytes())
    assert found.getpalette() == image.getpalette()


@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (2, 3, 40, 68)])
@pytest.mark.parametrize("cyclegan", [False, True])
@torch.no_grad()
def test_the_rewritten_generator_is_the_same_function(shape, cyclegan):
    torch.manual_seed(0)
    generator = ResNetGenerator(ResNetSpec(width=32, blocks=2, cyclegan=cyclegan))
    images = torch.rand(shape) * 2 - 1
    expected, fast = generator(images), rewritten(generator, winograd=True)
    assert sum(isinstance(module, WinogradRows) for module in fast.modules()) == 4
    torch.testing.assert_close(fast(images), expected, atol=1e-4, rtol=0)
    assert torch.equal(generator(images), expected)


@torch.no_grad()
def test_the_rewritten_compact_generator_is_the_same_function():
    torch.manual_seed(0)
    generator = UNetGenerator(UNetSpec(widths=(4, 8, 8, 8, 8), blocks=1, reach=0.5))
    images = torch.rand(2, 3, 32, 48) * 2 - 1
    expected = generator(images)
    torch.testing.assert_close(rewritten(generator, True)(images), expected, atol=1e-5, rtol=0)
    assert torch.equal(generator(images), expected)


def test_one_pass_for_two_batches_changes_no_score():
    torch.manual_seed(0)
    critic, batches = Critic(PatchSpec(width=4, halvings=2), []), torch.randn(2, 3, 3, 32, 32)
    joined = together(critic, [[batch] for batch in batches])
    torch.testing.assert_close(joined, [critic([batch]) for batch in batches])
