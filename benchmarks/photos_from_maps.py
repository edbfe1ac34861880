"""Whether drawn photos show their maps' classes: python -m benchmarks.photos_from_maps MODEL DATA

The segmenter is a teacher's head on ResNet-50, which takes no part in training. It learns from the
real photos of DATA/rgb-seg, and then reads the test scenes' real and drawn photos.
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F

from hopmix.models import folders, weights
from hopmix.models.tensors import from_bytes
from hopmix.training.backbones import imagenet_input, load_pretrained
from hopmix.training.disk_cache import DiskCache
from hopmix.training.grids import map_grid
from hopmix.training.mixmatch.data import load_scenes
from hopmix.training.mixmatch.metrics import Scorer
from hopmix.training.mixmatch.predict import predict
from hopmix.training.mixmatch.teacher import learn_head

SIZE, EPOCHS = (256, 192), 25


def main(name, data):
    model, data = weights.load(folders.locate(name)), Path(data)
    modalities = model.card.modalities
    resnet = load_pretrained("ResNetModel", "microsoft/resnet-50").to(
        memory_format=torch.channels_last
    )

    @torch.no_grad()
    def features(*photos):
        pixels = from_bytes(torch.stack([torch.tensor(photo.copy()) for photo in photos]))
        *_, fine, coarse = resnet(imagenet_input(pixels), output_hidden_states=True).hidden_states
        both = fine, F.interpolate(coarse, fine.shape[2:], mode="bilinear")
        return torch.cat([F.group_norm(each, 1) for each in both], 1).half()

    def scenes(folder, *names):
        return load_scenes(data / folder, {n: modalities[n] for n in names}, SIZE, DiskCache(), [])

    training, seg = scenes("rgb-seg", "rgb", "seg"), modalities["seg"]
    known = {s.name: features(s.maps["rgb"], s.maps["rgb"][:, ::-1]) for s in training}
    torch.manual_seed(0)
    head = learn_head(lambda s: known[s.name], "seg", seg, training, EPOCHS, torch.device("cpu"))

    scorers, rows = {name: Scorer(seg) for name in ("real", "seg", "depth")}, []
    for number, scene in enumerate(scenes("test", *modalities)):
        maps = scene.maps
        photos = [maps["rgb"], *(predict(model, n, "rgb", maps[n]) for n in ("seg", "depth"))]
        with torch.no_grad():
            logits = F.interpolate(head(features(*photos).float()), SIZE[::-1], mode="bilinear")
        logits[:, seg.ignore] = -torch.inf
        for scorer, labels in zip(scorers.values(), logits.argmax(1).byte().numpy(), strict=True):
            scorer.add(labels, maps["seg"])
        if number % 40 == 0:
            drawn = zip(scorers, map(Image.fromarray, photos), strict=True)
            rows.append([("map", seg.to_picture(maps["seg"])), *drawn])
    for title, scorer in scorers.items():
        print(f"{title}: {scorer.scores()['miou']:.1f} mIoU")
    Path("runs").mkdir(exist_ok=True)
    map_grid(rows).save("runs/photos-from-maps.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
