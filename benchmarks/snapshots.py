"""cat2dog on whole photos, over HTTP: python -m benchmarks.snapshots PHOTOS PETS [--empty DIR...]

PHOTOS holds test_set/cats and test_set/dogs. PETS holds testA/, testB/ and eyes.csv. Each `--empty`
folder holds photos with no cat or dog. A sheet of results for each direction goes to `--out`.
"""

import argparse
import csv
import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from harness.serving import opened, saved, serving
from hopmix.models import folders
from hopmix.models.files.listing import list_files
from hopmix.models.ganhopper.framing import Square
from hopmix.models.ganhopper.subjects import Subject
from hopmix.models.tensors import from_bytes
from hopmix.training.finder.trainer import NEAR, placing_error
from hopmix.training.ganhopper import metrics
from hopmix.training.ganhopper.judges import Classifier, Describer
from hopmix.training.report import Report

CARD = folders.read_card(folders.SHIPPED / "cat2dog")
JUDGE, FEATURES = "google/vit-base-patch16-224", "facebook/dinov2-base"
CPU = torch.device("cpu")


def confident_faces(table, prefix):
    with table.open() as file:
        return {
            row["photo"]: Subject(
                *(complex(float(row[f"{s}_x"]), float(row[f"{s}_y"])) for s in ("left", "right"))
            )
            for row in csv.DictReader(file)
            if row["photo"].startswith(prefix)
            and float(row["eye_score"]) >= 0.7
            and float(row["face_score"]) >= 0.6
        }


def post(http, body, **options):
    """The events of a stream, or None if no subject was found."""
    response = http.post("/translate", content=body, params=options)
    if response.status_code == 422 and "found no subject" in response.text:
        return None
    return [json.loads(line) for line in response.raise_for_status().text.splitlines()]


def found(http, body):
    subjects = []
    for each in (post(http, body, hops=1, size=32) or [{"subjects": []}])[0]["subjects"]:
        corner, right = (complex(*point) for point in each["corners"][:2])
        points = (corner + complex(*at) * (right - corner) for at in CARD.finder.landmarks)
        subjects.append(Subject(*points))
    return subjects


def overlap(a, b):
    """The intersection over union of two subjects' squares, as if neither were turned."""
    squares = [Square.around(each, CARD.finder.landmarks) for each in (a, b)]
    centres = np.array([[(c := sum(s.corners) / 4).real, c.imag] for s in squares])
    sides = np.array([[abs(s.top)] for s in squares])
    shared = ((centres + sides / 2).min(0) - (centres - sides / 2).max(0)).clip(0).prod()
    return shared / ((sides**2).sum() - shared)


def far_away(photo, face, background, distances):
    """The photo shrunk into a larger scene, whose short side is ten times so many eye distances."""
    scene = ImageOps.fit(Image.open(background).convert("RGB"), (1600, 1200))
    size = tuple(max(1, round(side * 120 / (distances * face.distance))) for side in photo.size)
    face = face.resized(photo.size, size)
    at = round(700 - face.middle.real), round(500 - face.middle.imag)
    scene.paste(photo.resize(size, Image.Resampling.LANCZOS), at)
    return scene, face.moved(lambda point: point + complex(*at))


def close_up(photo, face):
    """Cut as the sample cat is, whose eyes are nearly half of its short side apart."""
    x, y, d = face.middle.real, face.middle.imag, face.distance
    left, top = max(0, round(x - 1.6 * d)), max(0, round(y - 0.9 * d))
    right, bottom = min(photo.width, round(x + 1.6 * d)), min(photo.height, round(y + 1.25 * d))
    return photo.crop((left, top, right, bottom)), face.moved(lambda p: p - complex(left, top))


def finder_rows(http, photos, faces, empty, most):
    def row(cases):
        pairs = [(found(http, saved(photo, "JPEG", quality=92)), face) for photo, face in cases]
        columns = {
            "found": [any(overlap(s, face) >= 0.5 for s in all) for all, face in pairs],
            "and first": [any(overlap(s, face) >= 0.5 for s in all[:1]) for all, face in pairs],
            "eyes placed": [any(placing_error(s, f) < NEAR for s in all) for all, f in pairs],
        }
        return {"photos": len(pairs)} | {k: np.mean(v) for k, v in columns.items()}

    cases = [(Image.open(photos / name).convert("RGB"), face) for name, face in faces.items()]
    cases = [(photo, face) for photo, face in cases if 4 * face.distance >= min(photo.size) / 10]
    some = random.Random(0).sample(cases, min(most, len(cases)))
    rows = {"as they are": row(cases), "close-ups": row(close_up(*case) for case in some)}
    scenes = [path for folder in empty for path in list_files(folder)]
    if scenes:
        behind = random.Random(0).choices(scenes, k=len(some))
        for name, distances in (("head", 2.5), ("square", 4)):
            shrunk = (far_away(*c, b, distances) for c, b in zip(some, behind, strict=True))
            rows[f"the {name} a tenth of the short side"] = row(shrunk)
    for folder in empty:
        refused = [not found(http, path.read_bytes()) for path in list_files(folder)]
        rows[str(folder)] = {"photos": len(refused), "refused": np.mean(refused)}
    return rows


def squares(images):
    fitted = [ImageOps.fit(image.convert("RGB"), (256, 256)) for image in images]
    return from_bytes(torch.from_numpy(np.stack(fitted)))


@torch.no_grad()
def translation_row(http, paths, target, real, sheet):
    """Judged on the subject's box in the full-size answer. A photo with none has not arrived."""
    before, after, pairs = [], [], []
    for path in paths:
        events = post(http, path.read_bytes(), to=CARD.domains[target], output="full")
        photo = result = Image.open(path).convert("RGB")
        if events:
            (x, y, width, height), result = (
                events[0]["subjects"][0]["box"],
                opened(events[-2]["image"]),
            )
            before.append(photo.crop((x, y, x + width, y + height)))
            after.append(result.crop((x, y, x + width, y + height)))
        pairs.append((photo, result))
    page = Image.new("RGB", (8 * 256, 6 * 256))
    for index, image in enumerate(image for pair in pairs[:24] for image in pair):
        page.paste(ImageOps.pad(image, (256, 256)), (index % 8 * 256, index // 8 * 256))
    page.save(sheet)

    before, after, describe = squares(before), squares(after), Describer(CPU, FEATURES)
    arrived = Classifier(CARD.domains, CPU, JUDGE)(after, target).arrived
    features = [describe(each)[0] for each in (before, after, squares(map(Image.open, real)))]
    return {
        "arrived": metrics.share(torch.cat([arrived, arrived.new_zeros(len(paths) - len(after))])),
        "a subject": len(after) / len(paths),
        "gap closed": metrics.gap_closed(*features),
        "likeness": metrics.likeness(before, after),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("pets", type=Path)
    parser.add_argument("--empty", type=Path, nargs="+", default=[], metavar="DIR")
    parser.add_argument("--most", type=int, default=200, help="photos to translate each way")
    parser.add_argument("--only", choices=["finder", "translation"])
    parser.add_argument("--out", type=Path, default=Path("runs/snapshots"))
    args, rows = parser.parse_args(), {}
    args.out.mkdir(parents=True, exist_ok=True)
    with serving() as server:
        if args.only != "translation":
            faces = confident_faces(args.pets / "eyes.csv", "test_set")
            rows |= finder_rows(server.http, args.photos, faces, args.empty, args.most)
        for target, source in [] if args.only == "finder" else [(1, "cats"), (0, "dogs")]:
            paths = list_files(args.photos / "test_set" / source)
            paths = random.Random(0).sample(paths, args.most)
            real, name = list_files(args.pets / f"test{'AB'[target]}"), CARD.domains[target]
            sheet = args.out / f"to-{name}.png"
            rows[f"to {name}"] = translation_row(
                server.http, paths, target, real[: args.most], sheet
            )
    print(Report(rows, Image.new("RGB", (1, 1))).markdown())


if __name__ == "__main__":
    main()
