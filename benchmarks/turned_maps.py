"""How many maps are refused, upright and turned: python -m benchmarks.turned_maps FILE..."""

import argparse

import numpy as np
from PIL import Image

from hopmix import Client
from hopmix.app.client import HopmixError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    for name in ("--route", "--model", "--fov", "--units-per-meter"):
        parser.add_argument(name)
    options = {name: value for name, value in vars(parser.parse_args()).items() if value}
    files, route = options.pop("files"), options.pop("route", "depth-to-seg")

    def asked_for(values):
        try:
            client.predict(route, values, **options)
        except HopmixError as error:
            return int(error.detail.partition("set turn=")[2].partition(",")[0])
        return 0

    with Client() as client:
        maps = (np.asarray(Image.open(file)) for file in files)
        turns = np.array([[asked_for(np.rot90(each, k).copy()) for k in range(4)] for each in maps])
    refused, right = turns > 0, turns == [0, 90, 180, 270]
    print(f"Of {len(files)} maps, refused: {refused[:, 0].mean():.1%} upright, ", end="")
    print(f"{refused[:, 1::2].mean():.1%} on their side, {refused[:, 2].mean():.1%} upside down")
    print(f"{right[:, 1:][refused[:, 1:]].mean():.1%} of those refusals name the right turn")


if __name__ == "__main__":
    main()
