"""Holds lorakiln's two layouts and its `extract` against diffusers and torch, on the tiny models."""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from PIL import Image
from safetensors.torch import load_file

import sdxl
from full_size import load_adapter_or_exit

FIXTURES = Path(__file__).parent / "fixtures"
TRAIN = (
    f"--train_data_dir {sdxl.ROOT / 'examples/demo/pictures'} --resolution 32 --max_train_steps 4 --seed 1"
    " --network_dim 6 --network_alpha 2 --learning_rate 0.02 --backend cpu"
)
SAMPLE = "--prompt cat --width 72 --height 56 --steps 6 --cfg 5 --seed 7 --backend cpu"
LEAST_PSNR = 52


def psnr(first: Image.Image, second: Image.Image) -> float:
    error = np.square(np.asarray(first, float) - np.asarray(second, float)).mean()
    return 10 * math.log10(255**2 / error) if error else math.inf


class Bench:
    def __init__(self, program: Path, model: Path, folder: Path) -> None:
        self.program, self.model, self.folder = program, model, folder

    def run(self, line: str) -> None:
        ran = subprocess.run([self.program, *line.split()], capture_output=True, text=True, check=False)
        if ran.returncode:
            sys.exit(ran.stderr)

    def train(self, layout: str, flags: str) -> Path:
        places = f"--pretrained_model_name_or_path {self.model} --output_dir {self.folder}"
        self.run(
            f"train {TRAIN} {places} --output_name {layout} --overwrite --adapter_layout {layout} {flags}"
        )
        return self.folder / f"{layout}.safetensors"

    def pipeline(self) -> DiffusionPipeline:
        pipeline = DiffusionPipeline.from_pretrained(self.model, dtype=torch.float32)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def theirs(self, adapter: Path | None) -> Image.Image:
        pipeline = self.pipeline()
        if adapter:
            load_adapter_or_exit(pipeline, adapter)
        generator = torch.Generator("cpu").manual_seed(7)
        drawn = pipeline(
            "cat", width=72, height=56, num_inference_steps=6, guidance_scale=5, generator=generator
        )
        image: Image.Image = drawn.images[0]
        return image

    def ours(self, adapter: Path) -> Image.Image:
        self.run(
            f"sample {SAMPLE} --model {self.model} --adapter {adapter} --out {self.folder / 'drawn.png'}"
        )
        return Image.open(self.folder / "drawn.png").convert("RGB")

    def saved_by_diffusers(self) -> Path:
        """A LoRA as diffusers' DreamBooth scripts save it, with its alpha in the metadata."""
        pipeline, parts = self.pipeline(), {}
        torch.manual_seed(0)
        for name in ("unet", "text_encoder", "text_encoder_2"):
            if network := getattr(pipeline, name, None):
                targets = sdxl.UNET_TARGETS[:4] if name == "unet" else sdxl.TEXT_TARGETS[:4]
                config = LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False)
                network.add_adapter(config)
                parts[f"{name}_lora_layers"] = convert_state_dict_to_diffusers(
                    get_peft_model_state_dict(network)
                )
                parts[f"{name}_lora_adapter_metadata"] = config.to_dict()
        pipeline.save_lora_weights(self.folder, **parts)
        return self.folder / "pytorch_lora_weights.safetensors"

    def compare(self, what: str, first: Image.Image, second: Image.Image) -> None:
        same, apart = psnr(first, second), psnr(first, self.theirs(None))
        print(f"{self.model.name}, {what}: {same:.1f} dB; {apart:.1f} dB from the model alone")
        if same < LEAST_PSNR or apart > 40:
            sys.exit("The images differ, or the adapter does nothing.")

    def check_cut(self, adapter: Path) -> None:
        self.run(f"extract {adapter} --rank 2 --out {self.folder / 'cut.safetensors'}")
        whole, cut, worst = load_file(adapter), load_file(self.folder / "cut.safetensors"), 0.0
        for down in (name for name in whole if name.endswith(("lora_A.weight", "down.weight"))):
            up = down.replace("lora_A.", "lora_B.").replace("down.weight", "up.weight")
            before, after = (
                file[up].flatten(1).double() @ file[down].flatten(1).double() for file in (whole, cut)
            )
            left, values, right = torch.linalg.svd(before, full_matrices=False)
            miss = (left[:, :2] * values[:2] @ right[:2] - after).norm()
            worst = max(worst, float(miss / before.norm().clamp(min=1e-30)))
        print(f"{self.model.name}, extract: within {worst:.1e} of torch's SVD")
        if worst > 1e-5:
            sys.exit("The cut is not the nearest of its rank.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lorakiln", type=Path, help="the program")
    program = parser.parse_args().lorakiln
    for family in ("sdxl", "sd15", "sd2"):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(program, FIXTURES / family, Path(folder))
            kohya, diffusers = (bench.train(layout, "") for layout in ("kohya", "diffusers"))
            bench.compare("LoRA in both layouts", bench.theirs(diffusers), bench.theirs(kohya))
            # Of kohya's layout, diffusers takes only the commonest alpha, so lorakiln draws that one.
            flags = "--network_args conv_dim=3 conv_alpha=2"
            kohya, diffusers = (bench.train(layout, flags) for layout in ("kohya", "diffusers"))
            bench.compare("LoCon in both layouts", bench.theirs(diffusers), bench.ours(kohya))
            bench.check_cut(diffusers)
            dora = bench.train("diffusers", "--use_dora --lora_layers default")
            bench.compare("DoRA", bench.theirs(dora), bench.ours(dora))
            saved = bench.saved_by_diffusers()
            bench.compare("diffusers' own file", bench.ours(saved), bench.theirs(saved))


if __name__ == "__main__":
    main()
