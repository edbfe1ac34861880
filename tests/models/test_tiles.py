"""An image past the working limit, in tiles."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import toys
from harness.serving import psnr
from hopmix.app.cli.main import main
from hopmix.app.client import Client, HopmixError
from hopmix.models import weights
from hopmix.models.ganhopper import tiles
from hopmix.models.tensors import from_bytes, to_bytes


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE", 128)
        yield


def tiled(generator, image, hops=1):
    """Written over its input, as the command line does."""
    image, top = image.clone(), 0
    size = image.size(3), image.size(2)
    for strip in tiles.tiled_chain(generator, lambda y, x: image[..., y, x], size, hops):
        image[:, :, top : top + strip.size(2)] = strip
        top += strip.size(2)
    assert top == size[1]
    return image


@given(st.integers(1, 420), st.integers(1, 420))
def test_the_tiles_cover_every_pixel_once(width, height):
    image = torch.rand(1, 1, height, width, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(tiled(nn.Tanh(), image, 2), image.tanh().tanh())


@pytest.mark.parametrize("model", [toys.hopper(), toys.restyler()], ids=["resnet", "restyle"])
@torch.no_grad()
def test_tiles_give_the_whole_images_frame_where_each_alone_would_not(model):
    photo, generator = toys.photo(512, 512), model.generator(1)
    image = from_bytes(torch.tensor(np.asarray(photo))[None])
    whole = to_bytes(generator(generator(image)))
    rows = [[generator(generator(t)) for t in row.split(128, 3)] for row in image.split(128, 2)]
    alone = torch.cat([torch.cat(row, 3) for row in rows], 2)
    assert psnr(to_bytes(tiled(generator, image, 2)), whole) > 12 + psnr(to_bytes(alone), whole)


def test_a_native_model_tiles_a_large_geotiff_in_a_worker_and_on_the_command_line(
    tmp_path, monkeypatch
):
    model, photo = toys.restyler(), np.asarray(toys.photo(512, 512))
    weights.save(tmp_path / "resizing", model.card, model)
    weights.save(tmp_path / "native", model.card.model_copy(update={"native": True}), model)
    scale = 33550, "d", 3, (10.0, 10.0, 0.0), True
    tifffile.imwrite(path := tmp_path / "map.tif", photo, extratags=[scale], description="SECRET")
    with Client() as client:
        *_, whole = client.translate(photo, model=tmp_path / "native")
    monkeypatch.setenv("HOPMIX_MAX_WORKING_PIXELS", "50000")
    with Client() as client:
        *_, served = client.translate(photo, model=tmp_path / "native")
        with pytest.raises(HopmixError, match="working limit"):
            client.render(photo, model=tmp_path / "resizing", size=512)
    monkeypatch.setenv("HOPMIX_MAX_WORK", "50000")
    flags = f"--model={tmp_path}/native", "--encoding=tiff", f"--out={tmp_path}/out"
    assert main(["translate", str(path), *flags]) == 0
    with tifffile.TiffFile(result := tmp_path / "out/map.tif") as file:
        assert file.pages[0].tags[33550].value == (10, 10, 0)
        assert min(psnr(file.asarray(), whole.array), psnr(served.array, whole.array)) > 30
    assert psnr(photo, whole.array) < 22
    assert served.hybridness == pytest.approx(whole.hybridness, abs=0.1)
    assert b"SECRET" not in result.read_bytes()
