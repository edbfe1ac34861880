"""The colour-opponent experiment: python -m benchmarks.colour_opponents FLOWERS OUT

FLOWERS holds train/ and test/, with a folder a class. Θ1 is (R−G, R+G+B), Θ2 is (R+G−2B, R+G+B)
and Θ3 is RGB. Half of the training photos pair Θ1 with Θ2, and the rest Θ1 with Θ3. A linear
classifier on ResNet-18 features of real training photos then reads the unseen Θ2→Θ3.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from hopmix.app.cli.main import main as hopmix
from hopmix.models import weights
from hopmix.models.files.listing import list_files
from hopmix.models.files.photos import read_photo
from hopmix.models.modalities import Picture
from hopmix.models.tensors import from_bytes
from hopmix.training.backbones import imagenet_input, load_pretrained
from hopmix.training.data import read_all, require_none
from hopmix.training.grids import map_grid
from hopmix.training.mixmatch.predict import predict
from hopmix.training.recipe import RECIPES

SIZE, STEPS = (64, 64), 800
# Each opponent axis is scaled to fill a byte, in place of the source's 1/√2, 1/√6 and 1/√3.
OPPONENTS = np.array([[1 / 2, -1 / 2, 0], [1 / 4, 1 / 4, -1 / 2], [1 / 3, 1 / 3, 1 / 3]])


def views(rgb):
    axes = np.rint(rgb @ OPPONENTS.T + [127.5, 127.5, 0]).astype(np.uint8)
    return {"theta1": axes[..., [0, 2]], "theta2": axes[..., [1, 2]], "theta3": rgb}


def load(split):
    paths, problems = list_files(split), []
    photos = read_all(paths, lambda f: np.asarray(read_photo(f, lambda _: SIZE).image), problems)
    require_none(problems)
    return photos, np.array([path.parent.name for path in paths])


def write_pairs(photos, data):
    for index, photo in enumerate(photos):
        pair = ["theta1", "theta2" if index % 2 else "theta3"]
        for name in pair:
            values, path = views(photo)[name], data / "-".join(pair) / name / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Picture(channels=values.shape[2]).to_picture(values).save(path)


def fit_classifier(photos, labels):
    resnet = load_pretrained("ResNetModel", "microsoft/resnet-18")

    def features(photos):
        batches = from_bytes(torch.from_numpy(np.stack(photos))).split(64)
        larger = (F.interpolate(batch, scale_factor=2, mode="bicubic") for batch in batches)
        pooled = [resnet(imagenet_input(batch)).pooler_output.flatten(1) for batch in larger]
        return F.normalize(torch.cat(pooled))

    names, classes = np.unique(labels, return_inverse=True)
    x, y = features(photos), F.one_hot(torch.tensor(classes)).float()
    ridge = torch.linalg.solve(x.T @ x + 0.1 * torch.eye(x.shape[1]), x.T @ y)
    return lambda photos: names[(features(photos) @ ridge).argmax(1)]


def main(flowers, out):
    (training, classes), (test, truth) = load(flowers / "train"), load(flowers / "test")
    write_pairs(training, out / "data")
    results = {"real photos": test}
    for name, settings in {"without": ["--set", "pseudo_from=1"], "with": []}.items():
        command = ["train", "mixmatch", out / "data", "--out", out / name, "--steps", STEPS]
        assert not hopmix(
            [*map(str, command), f"--recipe={RECIPES}/colour-opponents.toml", *settings]
        )
        model = weights.load(out / name)
        answers = [predict(model, "theta2", "theta3", views(photo)["theta2"]) for photo in test]
        results[f"{name} pseudo-pairs"] = answers

    classify = fit_classifier(training, classes)
    print("| | recognised | RMSE of 255 |\n| --- | --- | --- |")
    for name, photos in results.items():
        rmse = np.sqrt(np.mean((np.array(photos, float) - test) ** 2))
        print(f"| {name} | {(classify(photos) == truth).mean():.1%} | {rmse:.1f} |")
    rows = [
        [(n.split()[0], Image.fromarray(p[i])) for n, p in results.items()]
        for i in range(0, len(test), 100)
    ]
    map_grid(rows).save(out / "grid.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
