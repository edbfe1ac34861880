"""How steady a recording's classes are: python -m benchmarks.sequence FOLDER

FOLDER holds NAME.depth.png, NAME.pose.txt and camera-intrinsics.txt, as 7-Scenes does. The recorded
poses take each pixel back to an earlier frame, and it counts if that shows the same surface.
"""

import sys
import time
from pathlib import Path

import numpy as np

from hopmix import Client, Recording
from hopmix.models.files.depth import read_depth
from hopmix.models.mixmatch.camera import Camera

FAR_BACK = 10


def changed(camera, frames, labels, now, then):
    (depth, pose), (old_depth, old_pose) = frames[now], frames[then]
    motion, known = np.linalg.inv(old_pose) @ pose, depth[::4, ::4] > 0
    points = camera.points(depth)[::4, ::4][known] @ motion[:3, :3].T + motion[:3, 3]
    x, y = (np.rint(each).astype(int) for each in camera.pixels(points))
    inside = (x >= 0) & (x < camera.size[0]) & (y >= 0) & (y < camera.size[1])
    x, y, z = x[inside], y[inside], points[inside, 2]
    same = abs(old_depth[y, x] - z) < 0.02 * z
    return np.mean(labels[now][::4, ::4][known][inside][same] != labels[then][y, x][same])


def main(folder, first=0, count=None):
    paths = sorted(Path(folder).glob("*.depth.png"))[int(first) :][: count and int(count)]
    (fx, _, cx), (_, fy, cy), _ = np.loadtxt(Path(folder, "camera-intrinsics.txt"))
    frames = []
    for path in paths:
        with path.open("rb") as file:
            pose = np.loadtxt(str(path).replace("depth.png", "pose.txt"))
            frames.append((read_depth(file)[0], pose))
    camera, answers = Camera(fx, fy, cx, cy, frames[0][0].shape[::-1]), []
    print(f"| | changed in 1 frame | in {FAR_BACK} | differs from the frame's own | a second |")
    with Client() as client:
        for name, recording in [("each alone", None), ("steadied", Recording())]:
            began = time.monotonic()
            options = {"intrinsics": camera[:4], "recording": recording, "turn": 0}
            labels = [client.predict("depth-to-seg", path, **options).array for path in paths]
            rate = len(paths) / (time.monotonic() - began)
            answers.append(labels)
            shares = [
                np.mean(
                    [changed(camera, frames, labels, i, i - gap) for i in range(gap, len(paths))]
                )
                for gap in (1, FAR_BACK)
            ]
            shares.append(
                np.mean([np.mean(a != b) for a, b in zip(labels, answers[0], strict=True)])
            )
            print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} | {rate:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
