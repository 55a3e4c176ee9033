"""Writes the buckets that kohya's sd-scripts choose for 200 image sizes."""

import argparse
import ast
import json
import math
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np

# Resolution, min_bucket_reso, max_bucket_reso, bucket_reso_steps, and whether to upscale.
SETTINGS = [
    ((1024, 1024), 256, 2048, 64, True),
    ((512, 768), 320, 1024, 32, True),
    ((1024, 1024), 256, 2048, 64, False),
    ((512, 650), 256, 1024, 32, False),
]
USUAL_SIZES = [(1024, 1024), (512, 768), (832, 1216), (1920, 1080), (3024, 4032), (1025, 1024), (64, 64)]


def define(path: Path, name: str, **scope: object) -> object:
    """One definition of a file, whose imports would need PyTorch and OpenCV."""
    body = ast.parse("from __future__ import annotations").body
    body += [node for node in ast.parse(path.read_text("utf-8")).body if getattr(node, "name", None) == name]
    exec(compile(ast.Module(body, []), path, "exec"), scope)
    return scope[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kohya", type=Path, help="a checkout of kohya-ss/sd-scripts")
    library = parser.parse_args().kohya / "library"
    resolutions = define(library / "model_util.py", "make_bucket_resolutions", math=math)
    model_util = SimpleNamespace(make_bucket_resolutions=resolutions)
    manager_type = define(library / "train_util.py", "BucketManager", math=math, np=np, model_util=model_util)

    generator = random.Random(1)
    sizes = list(USUAL_SIZES)
    while len(sizes) < 200:
        side, stretch = 2 ** generator.uniform(7.5, 12), 2 ** generator.uniform(-1.3, 1.3)
        sizes.append((round(side * stretch), round(side / stretch)))

    cases = []
    for resolution, shortest, longest, step, upscale in SETTINGS:
        manager = manager_type(not upscale, resolution, shortest, longest, step)
        manager.make_buckets()
        options = {
            "resolution": resolution,
            "min_bucket_reso": shortest,
            "max_bucket_reso": longest,
            "bucket_reso_steps": step,
            "bucket_no_upscale": not upscale,
        }
        cases.append({"options": options, "fits": [manager.select_bucket(*size)[:2] for size in sizes]})
    text = json.dumps({"sizes": sizes, "cases": cases}, separators=(",", ":"))
    (Path(__file__).parent / "fixtures/buckets.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
