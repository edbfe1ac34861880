from pathlib import Path

import pillow_heif
import pytest
import torch
from hypothesis import settings

from harness import toys
from harness.serving import serving
from hopmix.models import weights

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
pillow_heif.register_heif_opener()  # to write HEIC, which hopmix only reads
torch.set_num_threads(1)  # the servers under test need the other cores


@pytest.fixture(scope="session", autouse=True)
def graph_cache(tmp_path_factory, worker_id):
    """One for all of the run's processes, and not the user's own."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOPMIX_CACHE", str((own if worker_id == "master" else own.parent) / "graphs"))
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`toy` has no hybrid discriminator, `slow` is heavy, and `broken` gives NaN toward night."""
    root = tmp_path_factory.mktemp("models")
    made = {"toy": toys.hopper(hybrid=False), "slow": toys.hopper(32, 4), "broken": toys.hopper()}
    made["broken"].generators[1][-2].weight.fill_(torch.nan)
    for name, model in made.items():
        weights.save(root / name, model.card, model)
    (root / "damaged").mkdir()
    (root / "damaged" / "model.json").write_text("{")
    return root


@pytest.fixture(scope="session")
def server(models):
    with serving("--models", models, HOPMIX_BATCH_PIXELS=8 * 128 * 192) as server:
        yield server


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture(scope="session")
def cat():
    return toys.CAT.read_bytes()


@pytest.fixture(scope="session")
def public_data():
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip(f"the public sample data is not at {path}")
    return path


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    """A small random model in the layout of the real teacher and judge."""
    import transformers

    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=8, image_size=64
    )
    torch.manual_seed(0)
    transformers.Dinov2Model(config).save_pretrained(path := tmp_path_factory.mktemp("dino"))
    return path
