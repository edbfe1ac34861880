"""A pretrained teacher that pseudo-labels each scene with the modality that its set lacks.

A small head on frozen DINOv2 features learns each modality from the anchor's photos in the set that
has it, and labels the other set. Ground truth of one of these two modalities is never paired with
ground truth of the other.
"""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map
from hopmix.models.folders import replacing
from hopmix.models.mixmatch.networks import unit
from hopmix.models.mixmatch.signals import from_output, to_signal
from hopmix.models.mixmatch.upsample import joint_bilateral
from hopmix.models.modalities import Modality
from hopmix.models.schema import Schema
from hopmix.models.tensors import from_bytes
from hopmix.training.backbones import imagenet_input, load_pretrained
from hopmix.training.disk_cache import CachedArray, DiskCache
from hopmix.training.mixmatch.data import Dataset, Scene
from hopmix.training.mixmatch.objective import Objective
from hopmix.training.run.optim import set_rate
from hopmix.training.run.trainer import mixed_precision, seed_everything

GUIDE = "_guide"
GUIDE_CHANNELS = 48
HEAD_WIDTH = 128
BATCH = 8
MOST_EXAMPLES = 1000
"""A head learns from no more scenes than this: their features take 2 MB of disk each."""

PseudoLabels = Mapping[str, Map]
"""A scene's pseudo-labels, C×h×w in fp16: the missing modality and, under GUIDE, features."""


class TeacherSpec(Schema):
    model: str
    patches: PositiveInt
    """The number of DINOv2 patches across the photo's width."""
    epochs: PositiveInt


class Head(nn.Module):
    def __init__(self, features: int, channels: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(nn.Dropout2d(0.15), nn.Conv2d(features, HEAD_WIDTH, 1))
        self.rows = nn.Conv2d(1, HEAD_WIDTH, 1)
        self.body = unit(HEAD_WIDTH, HEAD_WIDTH)
        self.exit = nn.Sequential(nn.Conv2d(HEAD_WIDTH, 4 * channels, 1), nn.PixelShuffle(2))

    def forward(self, features: Tensor) -> Tensor:
        rows = torch.linspace(-1, 1, features.shape[2], device=features.device).view(1, 1, -1, 1)
        x = F.relu(self.entry(features) + self.rows(rows))
        output: Tensor = self.exit(x + self.body(x))
        return output


def learn_head(
    features_of: Callable[[Scene], Tensor],
    name: str,
    modality: Modality,
    scenes: Sequence[Scene],
    epochs: int,
    device: torch.device,
) -> Head:
    """`features_of` gives 2×C×h×w: those of a scene's photo and of its mirror image."""
    _, channels, height, width = features_of(scenes[0]).shape

    def example(scene: Scene) -> tuple[Tensor, Tensor]:
        values = modality.resize(scene.maps[name], (4 * width, 4 * height))
        return features_of(scene), torch.tensor(values)

    objective = Objective(name, modality, scenes, balance=0.25, log_depth=True).to(device)
    head = Head(channels, modality.channels).to(device)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    steps = max(1, epochs * len(scenes) // BATCH)
    for step in tqdm(range(steps), f"Teacher: learning {name}", leave=False):
        set_rate(optimizer, 2e-3, step / steps, flat=0.2)
        examples = map(example, random.choices(scenes, k=BATCH))
        features, maps = map(torch.stack, zip(*examples, strict=True))
        target = to_signal(maps.to(device), modality)
        with mixed_precision(device):
            output = head(features[:, step % 2].to(device).float())
        output = F.interpolate(output.float(), scale_factor=2.0, mode="bilinear")
        objective(output, target.flip(3) if step % 2 else target).backward()
        optimizer.step()
        optimizer.zero_grad()
    return head.eval()


class Teacher:
    def __init__(
        self, spec: TeacherSpec, dataset: Dataset, device: torch.device, disk_cache: DiskCache
    ) -> None:
        self.spec, self.dataset, self.device = spec, dataset, device
        self.backbone = load_pretrained("Dinov2Model", spec.model, "dinov2").to(device)
        patch = self.backbone.config.patch_size
        self.grid = max(1, round(spec.patches / dataset.aspect)), spec.patches
        self.pixels = self.grid[0] * patch, self.grid[1] * patch
        self.disk_cache = disk_cache
        self.seen: dict[int, CachedArray] = {}

    def features(self, scene: Scene) -> Tensor:
        """2×C×h×w: the DINOv2 features of the photo and of its mirror image."""
        if id(scene) in self.seen:
            return torch.from_numpy(self.seen[id(scene)].read())
        photo = from_bytes(torch.from_numpy(scene.maps[self.dataset.anchor])[None]).to(self.device)
        photo = F.interpolate(photo, self.pixels, mode="bicubic", antialias=True)
        with torch.no_grad(), mixed_precision(self.device):
            both = imagenet_input(torch.cat([photo, photo.flip(3)]))
            layers = self.backbone(both, output_hidden_states=True).hidden_states
        chosen = [self.backbone.layernorm(layers[i].float()) for i in (len(layers) * 2 // 3, -1)]
        tokens: Tensor = torch.cat(chosen, 2)[:, -self.grid[0] * self.grid[1] :]
        return tokens.view(2, *self.grid, -1).permute(0, 3, 1, 2).half().cpu()

    def learn(self, name: str, scenes: Sequence[Scene]) -> Head:
        modality = self.dataset.modalities[name]
        for scene in tqdm(scenes, f"Teacher: photos with {name}", leave=False):
            self.seen[id(scene)] = self.disk_cache.put(self.features(scene).numpy())
        return learn_head(self.features, name, modality, scenes, self.spec.epochs, self.device)

    @torch.no_grad()
    def label(self, head: Head, features: Tensor, modality: Modality) -> Tensor:
        """1×C×h×w: the prediction, averaged over a photo and its mirror image."""
        plain, mirrored = head(features.to(self.device).float()).split(1)
        return from_output((plain + mirrored.flip(3)) / 2, modality).cpu()

    def teach(self, training: dict[str, list[Scene]], size: Size) -> Iterator[Tensor]:
        """Yield each scene's pseudo-label, then its guide features. Heads train on `training`."""
        heads = {n: self.learn(n, scenes[:MOST_EXAMPLES]) for n, scenes in training.items()}
        patches = (torch.from_numpy(f.read()[0]).flatten(1).T for f in self.seen.values())
        sample = torch.cat([every[::17].float() for every in patches])
        mean, modalities = sample.mean(0).view(-1, 1, 1), self.dataset.modalities
        axes = torch.linalg.eigh(torch.cov(sample.T)).eigenvectors[:, -GUIDE_CHANNELS:]
        for has, lacks in zip(heads, reversed(heads), strict=True):
            for scene in tqdm(self.dataset.scenes[has], f"Teacher: adding {lacks}", leave=False):
                features = self.features(scene)
                signal = self.label(heads[lacks], features, modalities[lacks])
                true = modalities[has].resize(scene.maps[has], size)
                yield _sharpen(signal[0], true, modalities[has])
                both = (features[0].float() + features[1].float().flip(2)) / 2
                yield torch.einsum("chw,ck->khw", both - mean, axes)


def _sharpen(signal: Tensor, guide: Map, modality: Modality) -> Tensor:
    """Upsample a coarse signal along the edges of `guide`, a ground-truth map of the same scene."""
    answer = signal.permute(1, 2, 0).contiguous().numpy()
    return torch.from_numpy(joint_bilateral(answer, guide, modality)).permute(2, 0, 1)


def pseudo_labels_for(
    spec: TeacherSpec,
    dataset: Dataset,
    training: dict[str, list[Scene]],
    size: Size,
    device: torch.device,
    out: Path,
) -> dict[str, list[PseudoLabels]]:
    """Return the teacher's pseudo-labels, which are cached in `out` until its inputs change."""
    names = [[scene.name for scene in scenes] for scenes in training.values()]
    key = hashlib.sha256(repr((spec, size, names, dataset.modalities)).encode())
    for scenes in dataset.scenes.values():
        for scene in scenes:
            for values in scene.maps.values():
                key.update(values.data)
    cache = out / f"lessons-{key.hexdigest()[:16]}.npys"
    if not cache.exists():
        seed_everything(0)
        with replacing(cache) as file:
            for signal in Teacher(spec, dataset, device, DiskCache(out)).teach(training, size):
                np.save(file, signal.half().contiguous().numpy())
        for stale in set(out.glob("lessons-*.npys")) - {cache}:
            stale.unlink()
    disk_cache = DiskCache(out)
    with cache.open("rb") as file:
        return {
            has: [disk_cache.put_all({lacks: np.load(file), GUIDE: np.load(file)}) for _ in scenes]
            for (has, scenes), lacks in zip(dataset.scenes.items(), reversed(training), strict=True)
        }
