"""Writes fixtures/poses: six pairs of images, as an imagefolder and as the `datasets` library's Parquet."""

import contextlib
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

ROOT = Path(__file__).parent / "fixtures/poses"
ROWS = 6


def pair(row: int) -> tuple[Image.Image, Image.Image]:
    """An image, and its negative as the control."""
    blocks = np.random.default_rng(row).integers(0, 256, (5, 6 + row % 2, 3), np.uint8)
    pixels = blocks.repeat(8, axis=0).repeat(8, axis=1)
    return Image.fromarray(pixels), Image.fromarray(255 - pixels)


def main() -> None:
    shutil.rmtree(ROOT, ignore_errors=True)
    folder, parquet = ROOT / "imagefolder/train", ROOT / "parquet/data"
    for path in (folder / "pose", parquet):
        path.mkdir(parents=True)
    lines = []
    for row in range(ROWS):
        for image, name in zip(pair(row), (f"{row}.png", f"pose/{row}.png"), strict=True):
            image.save(folder / name)
        lines.append(
            {
                "file_name": f"{row}.png",
                "pose_file_name": f"pose/{row}.png",
                "text": f"a man,\npose {row}",
                "choices": [f"first of {row}", f"second of {row}"],
                "label": row,
            }
        )
    (folder / "metadata.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    # The library itself reads the folder, so both forms hold what it takes them to hold.
    loaded = datasets.load_dataset("imagefolder", data_dir=str(folder.parent), split="train")
    rows = [{**row, "image": row["image"].copy(), "pose": row["pose"].copy()} for row in loaded]
    whole = datasets.Dataset.from_list(rows, features=loaded.features).rename_column(
        "image", "original_image"
    )
    whole.select(range(4)).to_parquet(parquet / "train-00000-of-00002.parquet", batch_size=3)
    whole.select(range(4, ROWS)).to_parquet(parquet / "train-00001-of-00002.parquet")
    whole.select([0]).to_parquet(parquet / "test-00000-of-00001.parquet")

    paths = {"image": ["imagefolder/train/0.png", None], "text": ["by its path", "none"]}
    with contextlib.chdir(ROOT):
        datasets.Dataset.from_dict(paths).cast_column("image", datasets.Image()).to_parquet("paths.parquet")


if __name__ == "__main__":
    main()
