import pytest
import torch


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """A random ImageNet classifier in the layout of the real backbone and judge."""
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=16,
        hidden_sizes=[16] * 4,
        depths=[2] * 4,
        layer_type="basic",
        num_labels=1000,
    )
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("resnet")
    transformers.ResNetForImageClassification(config).save_pretrained(path)
    return path
