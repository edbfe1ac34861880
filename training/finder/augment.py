"""Augmentation for a finder: small crops at every scale and angle that it must detect."""

import cmath
import math
import random
from random import uniform

import torch
from PIL import Image, ImageOps
from torch import Tensor

from hopmix.models.ganhopper.framing import warp
from hopmix.models.ganhopper.subjects import Subject, search_size
from hopmix.training.finder.data import Example

CROP = 144
DISTANCES = 5.5, 46
"""The range, in pixels, of the distance between a subject's points that the network learns."""


def random_crop(
    example: Example, mirror: bool, tilt: float, backdrop: Example | None = None
) -> tuple[Image.Image, list[Subject]]:
    """Return a randomly rotated and scaled square crop, and the subjects in its coordinates.

    `backdrop` fills the area outside the photo, or small subjects would always appear on grey.
    """
    photo, subjects = Image.fromarray(example.pixels.read()), example.subjects
    if mirror and random.random() < 0.5:
        photo, width = ImageOps.mirror(photo), photo.width
        swapped = (Subject(s.second, s.first) for s in subjects)
        subjects = [s.moved(lambda point: width - point.conjugate()) for s in swapped]
    if subjects and random.random() < 0.8:
        subject, (least, most) = random.choice(subjects), map(math.log, DISTANCES)
        # Favour small subjects, which are the hardest to detect.
        scale = subject.distance / math.exp(random.triangular(least, most, least))
        centre = subject.middle + scale * 0.36 * CROP * complex(uniform(-1, 1), uniform(-1, 1))
        if random.random() < 0.15:
            photo, corner = _close_up(photo, subject)
            subjects = [s.moved(lambda point: point - corner) for s in subjects]
            centre -= corner
    else:
        scale = photo.width / search_size(photo.size)[0] * math.exp(uniform(-0.3, 1.1))
        centre = complex(uniform(0.2, 0.8) * photo.width, uniform(0.2, 0.8) * photo.height)
    degrees = uniform(-1, 1) * tilt * (1 if random.random() < 0.2 else 0.2)
    step = cmath.rect(scale, math.radians(degrees))
    origin = centre - step * CROP * (0.5 + 0.5j)
    shrink = max(1, int(scale + 0.4))  # or the warp would alias
    photo, place = photo.reduce(shrink), (origin / shrink, step / shrink, (CROP, CROP))
    crop = warp(photo, *place, fill="grey")
    if backdrop:
        behind = ImageOps.fit(Image.fromarray(backdrop.pixels.read()), crop.size)
        crop = Image.composite(crop, behind, warp(Image.new("L", photo.size, 255), *place, "black"))
    return crop, [s.moved(lambda point: (point - origin) / step) for s in subjects]


def _close_up(photo: Image.Image, subject: Subject) -> tuple[Image.Image, complex]:
    """Crop the photo tightly around the subject. Return the crop and its top left corner."""
    x, y = subject.middle.real, subject.middle.imag
    left, top = (max(0, round(at - subject.distance * uniform(0.75, 1.9))) for at in (x, y))
    right, bottom = (round(at + subject.distance * uniform(0.75, 1.9) + 1) for at in (x, y))
    box = left, top, min(photo.width, right), min(photo.height, bottom)
    return photo.crop(box), complex(left, top)


def recoloured(images: Tensor) -> Tensor:
    def draw(low: float, high: float, channels: int = 1) -> Tensor:
        return torch.empty(len(images), channels, 1, 1).uniform_(low, high).to(images.device)

    planes = images.contiguous()
    planes = torch.lerp(planes.mean(1, keepdim=True), planes, draw(0.3, 1.3))
    planes = planes * draw(0.6, 1.2) + draw(-0.2, 0.2) + draw(-0.05, 0.05, 3)
    return planes.clamp(-1, 1).contiguous(memory_format=torch.channels_last)
