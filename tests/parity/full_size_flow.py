"""Writes a diffusers folder of a published size after Flux.1, with random weights, for `bench --model`."""

import argparse
import gzip
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np

FLOW = Path(__file__).parent / "fixtures/flow"
PUBLISHED = Path(__file__).parents[2] / "src/components/published.json.gz"
# A prime, so that no two rows of a matrix are the same.
POOL = 4_000_037
# The lists of a transformer that `--blocks` shortens.
BLOCK = re.compile(r"(transformer_blocks|single_transformer_blocks|layers|\w+_stream_blocks)\.(\d+)\.")


def shortened(shapes: dict[str, list[int]], blocks: int) -> dict[str, list[int]]:
    kept = {n: s for n, s in shapes.items() if not (found := BLOCK.match(n)) or int(found[2]) < blocks}
    # HiDream has one of these for each block, and one more.
    spare = [f"caption_projection.{index}.linear.weight" for index in range(2 * blocks + 1, 49)]
    return {name: shape for name, shape in kept.items() if name not in spare}


def write(path: Path, shapes: dict[str, list[int]], is_hollow: bool) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text, generator = json.dumps(header).encode(), np.random.default_rng(0)
    text += b" " * (-len(text) % 8)
    pool = generator.uniform(-1, 1, POOL).astype(np.float32)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in {} if is_hollow else shapes.items():
            count, inputs = math.prod(shape), math.prod(shape[1:])
            is_gain = inputs == 1 and name.endswith(("weight", "gamma", "running_var"))
            values = np.roll(pool, generator.integers(POOL))[:count] * (inputs**-0.5 if inputs > 1 else 0.02)
            halves = ((values + is_gain).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
            for first in range(0, count, POOL):
                file.write(halves[: count - first].tobytes())
        file.truncate(8 + len(text) + end)


def main() -> None:
    sizes = json.loads(gzip.decompress(PUBLISHED.read_bytes()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=sizes)
    parser.add_argument("out", type=Path)
    parser.add_argument("--blocks", type=int, help="how many blocks of each kind the transformer keeps")
    parser.add_argument(
        "--hollow_text", action="store_true", help="text encoders of zeros, which take no room"
    )
    arguments = parser.parse_args()
    shutil.copytree(FLOW / sizes[arguments.size]["family"], arguments.out)
    for name, network in sizes[arguments.size]["networks"].items():
        folder, shapes = arguments.out / name, network["shapes"]
        shutil.rmtree(folder)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(network["config"]))
        if name == "transformer" and arguments.blocks:
            shapes = shortened(shapes, arguments.blocks)
        write(folder / "model.safetensors", shapes, arguments.hollow_text and name.startswith("text_encoder"))


if __name__ == "__main__":
    main()
