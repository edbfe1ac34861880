"""Ray-cast the sample room, and draw the docs' pictures with the shipped models.

Run from a clone, with chromium on PATH: python -m docs.pictures
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

from harness.serving import opened, serving
from hopmix.models import folders
from hopmix.training.mixmatch.augment import rotation

STATIC, DOCS = Path("app/static"), Path("docs")

# Opposite corners in metres: x right, y up from the floor, z away from the camera.
ROOM = (-2.0, 0, -1), (2.3, 2.6, 4.4)
THINGS = [
    ((0.2, 0, 2.3), (1.8, 0.55, 4.4)),  # a bed, its headboard and two pillows
    ((0.2, 0, 4.3), (1.8, 1.1, 4.4)),
    ((0.3, 0.55, 3.9), (0.95, 0.7, 4.3)),
    ((1.05, 0.55, 3.9), (1.7, 0.7, 4.3)),
    ((-0.45, 0, 3.95), (0.05, 0.6, 4.4)),  # a bedside cabinet
    ((-2.0, 0, 3.7), (-0.9, 2.0, 4.4)),  # a wardrobe
]


def room_depth(width=400, height=300, noisy=True):
    x, y = np.meshgrid(np.linspace(-0.613, 0.613, width), np.linspace(0.46, -0.46, height))
    turn = rotation(torch.tensor([[8.0, 6, 0]]))[0].numpy()
    rays, eye = np.stack([x, y, np.ones_like(x)], 2) @ turn.T, np.array([-0.3, 1.4, 0])

    def crossing(box):
        ends = (np.array(box)[:, None, None] - eye) / rays
        return ends.min(0).max(2), ends.max(0).min(2)

    depth = crossing(ROOM)[1]
    for enter, leave in map(crossing, THINGS):
        depth = np.where((enter < leave) & (enter < depth), enter, depth)
    # A Kinect's depth is noisy, and comes in steps of disparity.
    noise = np.random.default_rng(0).normal(0, 0.4, (height // 4, width // 4)).astype(np.float32)
    noise = np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC))
    depth = 350 / np.rint(350 / depth + noise) if noisy else depth
    return Image.fromarray(np.rint(depth * 1000).astype(np.uint16))


def side_by_side(images, path):
    page = Image.new("RGB", (sum(i.width for i in images), max(i.height for i in images)), "white")
    for index, image in enumerate(images):
        page.paste(image, (sum(i.width for i in images[:index]), 0))
    page.save(path, quality=88)


def screenshots(url):
    """Each tab of the playground, on its sample."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 640}, reduced_motion="reduce")
        page.goto(url)
        for tab, control in [("hops", ".views [value='50']"), ("zero-pair", ".answer .surface")]:
            page.click(f"#{tab}-tab")
            page.click(f"#{tab}[aria-busy=false] {control}")
            shot = opened(page.screenshot()).resize((750, 480), Image.Resampling.LANCZOS)
            shot.save(DOCS / f"playground-{tab}.webp", quality=50, method=6)


def main():
    room_depth().save(STATIC / "room-depth.png", optimize=True)
    with serving() as server, Image.open(DOCS / "snapshot.jpg") as cat:
        body = (DOCS / "snapshot.jpg").read_bytes()
        dog, strip = (
            opened(server.http.post(f"/translate?{query}", content=body).content)
            for query in ("output=full&format=last", "format=strip")
        )
        size = 520 * cat.width // cat.height, 520
        side_by_side([each.resize(size) for each in (cat, dog)], DOCS / "dog.jpg")
        side_by_side([strip], DOCS / "hops.jpg")
        depth = (STATIC / "room-depth.png").read_bytes()
        answer = server.http.post("/zero-pair/depth-to-seg?format=preview", content=depth)
        metres = np.asarray(opened(depth)) / np.float32(1000)
        scale = folders.read_card(folders.SHIPPED / "indoor").modalities["depth"]
        photo = opened(server.http.post("/zero-pair/depth-to-rgb", content=depth).content)
        side_by_side([scale.to_picture(metres), opened(answer.content), photo], DOCS / "room.jpg")
        screenshots(server.url)


if __name__ == "__main__":
    main()
