"""Trains a ControlNet and an LLLite on the demo's model, and shows that each follows its edge picture."""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import ImageFilter, ImageOps

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "demo"))

import scenes  # noqa: E402

TRAINING_PICTURES, UNSEEN_PICTURES = 600, 100


def write_pairs(folder: Path, count: int, rng: random.Random) -> None:
    """The captions name a shape and its colours. Only the edges say where it and its marks are."""
    for part in ("images", "edges"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        scene = scenes.shape_scene(rng, marked=True, jitter=0.1)
        scene.picture.save(folder / f"images/{number}.png")
        (folder / f"images/{number}.txt").write_text(scene.caption)
        edges = scene.picture.filter(ImageFilter.FIND_EDGES).convert("L")
        # The filter only copies the outermost pixels.
        edges = ImageOps.expand(ImageOps.crop(edges, 1), 1)
        edges.point(lambda value: 255 * (value > 24)).save(folder / f"edges/{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the images and the results go")
    parser.add_argument("--lorakiln", default="lorakiln", help="the program")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--kinds", nargs="+", default=["controlnet", "lllite"])
    arguments = parser.parse_args()
    folder, rng = arguments.folder, random.Random(0)
    write_pairs(folder / "training", TRAINING_PICTURES, rng)
    write_pairs(folder / "unseen", UNSEEN_PICTURES, rng)
    (folder / "unseen/shuffled").mkdir(exist_ok=True)
    for number in range(UNSEEN_PICTURES):
        other = (number + 1) % UNSEEN_PICTURES
        shutil.copy(folder / f"unseen/edges/{other}.png", folder / f"unseen/shuffled/{number}.png")

    def train(kind: str, output: str, images: str, controls: str, *flags: str) -> dict:
        paths = {
            "pretrained_model_name_or_path": HERE.parent / "demo/base.safetensors",
            "train_data_dir": folder / images,
            "conditioning_data_dir": folder / controls,
            "output_dir": folder / output,
        }
        command = [
            arguments.lorakiln,
            "train",
            HERE / f"{kind}.toml",
            "--json",
            "--backend",
            arguments.backend,
        ]
        command += [*(f"--{name}={path}" for name, path in paths.items()), *flags]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def unseen_loss(kind: str, adapter: str, controls: str) -> float:
        """One step that moves nothing, for the plain validation loss, whose noise and timesteps are fixed."""
        start = "--network_weights" if kind == "lllite" else "--controlnet_model_name_or_path"
        flags = [f"{start}={adapter}", "--max_train_steps=1", "--learning_rate=1e-30"]
        flags += ["--validation_split=0.9", "--min_snr_gamma=0"]
        outcome = train(kind, f"{kind}-{controls}", "unseen/images", f"unseen/{controls}", *flags)
        return outcome["best"]["validation_loss"]

    for kind in arguments.kinds:
        previews = ["--validation_prompt", (folder / "unseen/images/0.txt").read_text()]
        previews += ["--validation_image", str(folder / "unseen/edges/0.png")]
        adapter = train(kind, kind, "training/images", "training/edges", *previews)["adapter"]
        right, shuffled = (unseen_loss(kind, adapter, controls) for controls in ("edges", "shuffled"))
        print(f"{kind}: {right:.4f} right, {shuffled:.4f} shuffled: {1 - right / shuffled:.0%} lower")


if __name__ == "__main__":
    main()
