"""Fourth frames in each precision against fp32: python -m benchmarks.precision MODEL DATA

DATA holds trainA/ to testB/. MODEL is a name, a folder, or `paper` for that generator after it has
learnt to imitate horse2zebra, since random weights say nothing of error over several hops.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
from torch.nn import functional as F

from benchmarks.peers import paper_model
from harness.serving import psnr
from hopmix.app.client import Client
from hopmix.models import folders, weights
from hopmix.models.files.listing import list_files
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper.data import PLAIN, Framing, load_domains
from hopmix.training.run.optim import set_rate
from hopmix.training.run.trainer import mixed_precision, seed_everything

STEPS = 500


def imitation(data, out):
    teacher, model, framing = (
        weights.load(folders.SHIPPED / "horse2zebra"),
        paper_model(),
        Framing(128, False),
    )
    student, (cats,) = model.generators[1], load_domains([data / "trainA"], framing, DiskCache())
    student.requires_grad_(True).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(student.parameters(), betas=(0.5, 0.999), fused=True)
    seed_everything(0)
    for step in range(STEPS):
        photo = framing.random_views([cats.photos[step % len(cats.photos)]], PLAIN)
        *_, before, after = teacher.chain(photo, 1, 1 + step % 4)
        set_rate(optimizer, 4e-4, step / STEPS, 0.5)
        with mixed_precision(photo.device):
            F.l1_loss(student(before).float(), after).backward()
        optimizer.step(), optimizer.zero_grad()
    weights.save(out, model.card, model)
    return str(out)


def compare(model, photos, size):
    """`photos` holds the files to send toward each domain."""

    def fourth(client, path, to):
        return [*client.translate(path, model=model, to=to, hops=4, size=size, crop="none")][
            3
        ].array

    decibels = {"bf16": [], "int8": []}
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(precision=name)) for name in ("fp32", *decibels)]
        for path, to in ((file, domain) for domain, files in photos.items() for file in files):
            exact, *others = (fourth(client, path, to) for client in clients)
            for found, frame in zip(decibels.values(), others, strict=True):
                found.append(psnr(exact, frame))
    for name, found in decibels.items():
        print(f"{name}: median {median(found):.1f} dB, worst {min(found):.1f}, of {len(found)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test", choices=["test", "train"])
    parser.add_argument("--size", type=int)
    parser.add_argument("--most", type=int, help="photos of each domain")
    args = parser.parse_args()
    a, b = (list_files(args.data / f"{args.split}{side}")[: args.most] for side in "AB")
    if args.model == "paper":
        with tempfile.TemporaryDirectory() as out:
            return compare(imitation(args.data, Path(out)), {"B": a[:20]}, args.size)
    domains = folders.read_card(folders.locate(args.model)).domains
    return compare(args.model, dict(zip(domains, (b, a), strict=True)), args.size)


if __name__ == "__main__":
    main()
