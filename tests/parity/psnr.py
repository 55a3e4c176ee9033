"""Prints the peak signal-to-noise ratio of two images in dB, or inf if they are equal."""

import argparse
import math
from pathlib import Path

import numpy as np
from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs=2)
    paths = parser.parse_args().images
    first, second = (Image.open(path).convert("RGB") for path in paths)
    if first.size != second.size:
        parser.error(f"the sizes differ: {first.size} and {second.size}")
    error = np.square(np.asarray(first, float) - np.asarray(second, float)).mean()
    print(f"{10 * math.log10(255**2 / error) if error else math.inf:.2f}")


if __name__ == "__main__":
    main()
