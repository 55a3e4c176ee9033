"""Fine-tunes four tiny models in full, and has diffusers load each and measure its loss on the image."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler
from PIL import Image
from safetensors.torch import load_file

import flow
import make_fixtures
import make_flow
import make_flux
import make_sd15
from make_fixtures import FIXTURES, PROMPTS

# Each model's folder, its single file if diffusers reads one of this size, and the most tokens of a text.
MODELS = {
    "sd15": ("sd15", "sd15.safetensors", 0),
    "sdxl": ("sdxl", None, 0),
    "flux": ("flux/dev", None, make_flux.TOKENS),
    "z-image": ("flow/z-image", None, flow.LENGTHS["z-image"]),
}
DRAWS = 8


def loss_of_unet(name: str, pipeline: Any, clean: torch.Tensor) -> torch.Tensor:
    noise, timesteps = torch.randn_like(clean), torch.randint(1000, [2])
    noisy = DDPMScheduler.from_config(pipeline.scheduler.config).add_noise(clean, noise, timesteps)
    sizes = torch.tensor([flow.HEIGHT, flow.WIDTH, 0, 0, flow.HEIGHT, flow.WIDTH]).expand(2, -1)
    script: Any = make_fixtures if name == "sdxl" else make_sd15
    step = {"noisy": noisy, "timesteps": timesteps, "sizes": sizes.float()}
    return torch.nn.functional.mse_loss(script.predict(pipeline, step)["prediction"], noise)


def loss_of_flow(name: str, pipeline: Any, clean: torch.Tensor) -> torch.Tensor:
    noise = torch.randn_like(clean)
    if name == "flux":
        noisy = clean.lerp(noise, torch.tensor(make_flux.SIGMAS).view(2, 1, 1, 1))
        return torch.nn.functional.mse_loss(make_flux.predict(pipeline, {"noisy": noisy}), noise - clean)
    sigmas = load_file(make_flow.OUT / f"{name}-step.safetensors")["sigmas"]
    samples = zip(PROMPTS, clean.lerp(noise, sigmas.view(2, 1, 1, 1)).split(1), make_flow.LEVELS, strict=True)
    predicted = torch.cat([make_flow.predict(pipeline, name, *own)[0] for own in samples])
    return torch.nn.functional.mse_loss(predicted, noise - clean)


@torch.no_grad()
def mean_loss(name: str, pipeline: Any) -> float:
    torch.manual_seed(0)
    vae = pipeline.vae
    means = vae.encode(pipeline.image_processor.preprocess(Image.open(make_flow.EDITED))).latent_dist.mean
    clean = ((means - (vae.config.shift_factor or 0)) * vae.config.scaling_factor).expand(2, -1, -1, -1)
    loss = loss_of_unet if name.startswith("sd") else loss_of_flow
    return sum(loss(name, pipeline, clean).item() for _ in range(DRAWS)) / DRAWS


def train(model: Path, length: int, scratch: Path) -> None:
    for index, prompt in enumerate(PROMPTS):
        shutil.copy(make_flow.EDITED, scratch / f"{index}.png")
        (scratch / f"{index}.txt").write_text(prompt)
    line = (
        f"train --pretrained_model_name_or_path {model} --train_data_dir {scratch} --seed 1 "
        f"--output_dir {scratch}/out --network_module full "
        f"--resolution {flow.WIDTH},{flow.HEIGHT} --max_sequence_length {length} "
        "--learning_rate 1e-3 --max_train_steps 60 --backend cpu"
    )
    subprocess.run([sys.argv[1], *line.split()], check=True, capture_output=True)


def load(name: str, folder: Path) -> Any:
    if name == "flux":
        return make_flux.load(folder=folder)
    if name == "z-image":
        return flow.load(folder)
    script: Any = make_fixtures if name == "sdxl" else make_sd15
    return type(script.load_pipeline()).from_pretrained(folder, dtype=torch.float32)


def main() -> None:
    for name, (folder, single, length) in MODELS.items():
        base = load(name, FIXTURES / folder)
        before = mean_loss(name, base)
        for model in filter(None, [folder, single]):
            with tempfile.TemporaryDirectory() as scratch:
                train(FIXTURES / model, length, Path(scratch))
                if model == single:
                    file, config = f"{scratch}/out/last.safetensors", str(FIXTURES / folder)
                    tuned = type(base).from_single_file(file, config=config, local_files_only=True)
                else:
                    tuned = load(name, Path(scratch) / "out/last")
                after = mean_loss(name, tuned)
            print(f"{model}: {before:.3f}, and then {after:.3f}")
            if after > 0.9 * before:
                sys.exit("The loss has not fallen.")


if __name__ == "__main__":
    main()
