"""Loads an adapter onto SD 1.5 with LyCORIS, and prints the denoising loss without it and with it."""

import argparse
import logging
import math
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from lycoris.config import PRESET
from lycoris.kohya import LycorisNetworkKohya, create_network, create_network_from_weights
from PIL import Image, ImageOps
from safetensors.torch import load_file

import sdxl

PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp"}
TIMESTEPS = torch.arange(62, 1000, 125)


def read_examples(
    pipeline: StableDiffusionPipeline, folder: Path, resolution: int
) -> list[tuple[torch.Tensor, str]]:
    """Returns the latents and caption of each image that has a caption file."""
    examples = []
    for path in sorted(folder.rglob("*")):
        captions = [p for suffix in (".txt", ".caption") if (p := path.with_suffix(suffix)).is_file()]
        if path.suffix.lower() not in PICTURE_SUFFIXES or not captions:
            continue
        image = ImageOps.fit(Image.open(path).convert("RGB"), (resolution, resolution))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
        latents = pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor
        examples.append((latents, captions[0].read_text("utf-8").strip()))
    if not examples:
        raise SystemExit(f"{folder} has no captioned images")
    return examples


def mean_loss(pipeline: StableDiffusionPipeline, examples: list[tuple[torch.Tensor, str]]) -> float:
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    generator = torch.Generator().manual_seed(0)
    losses = []
    for latents, caption in examples:
        context = pipeline.text_encoder(sdxl.tokenize(pipeline.tokenizer, [caption])).last_hidden_state
        noise = torch.randn(len(TIMESTEPS), *latents.shape[1:], generator=generator)
        noisy = scheduler.add_noise(latents.expand_as(noise), noise, TIMESTEPS)
        prediction = pipeline.unet(noisy, TIMESTEPS, context.expand(len(TIMESTEPS), -1, -1)).sample
        losses.append(torch.nn.functional.mse_loss(prediction, noise))
    return torch.stack(losses).mean().item()


def apply_adapter(pipeline: StableDiffusionPipeline, arguments: argparse.Namespace) -> int:
    """Returns the number of modules, after checking that LyCORIS holds every tensor of the file."""
    # Adapters name the encoder's layers by a path that transformers 5 leaves out.
    encoder = torch.nn.ModuleDict({"text_model": pipeline.text_encoder})
    weights = {name: tensor.float() for name, tensor in load_file(arguments.adapter).items()}
    names = {name.split(".")[0] for name in weights}
    # The time embedding matches by class and by name, and LyCORIS stops at a module found twice.
    target_names = ["conv_in", "conv_out"]
    if arguments.network_args is None:
        LycorisNetworkKohya.UNET_TARGET_REPLACE_NAME = target_names
        network, _ = create_network_from_weights(1.0, None, None, encoder, pipeline.unet, weights)
    else:
        PRESET["full"]["unet_target_name"] = target_names
        # Starts from the widest preset, since the file decides which modules are kept.
        options = dict(argument.split("=", 1) for argument in arguments.network_args) | {"preset": "full"}
        rank, alpha = arguments.network_dim, arguments.network_alpha
        network = create_network(1.0, rank, alpha, None, encoder, pipeline.unet, **options)
        network.unet_loras = [m for m in network.unet_loras if m.lora_name in names]
        network.text_encoder_loras = [m for m in network.text_encoder_loras if m.lora_name in names]
        if wrong := [m.lora_name for m in network.loras if not has_alpha(m, weights)]:
            raise SystemExit(f"the options give {wrong[0]} another alpha than the file does")
    network.apply_to(encoder, pipeline.unet, apply_text_encoder=True, apply_unet=True)
    if missing := sorted(names - {module.lora_name for module in network.loras}):
        raise SystemExit(f"LyCORIS skipped {len(missing)} of {len(names)} modules, such as {missing[0]}")
    if arguments.network_args is not None:
        network.load_state_dict(weights)
    held = network.eval().state_dict()
    for name, tensor in weights.items():
        # LyCORIS replaces the alpha of a LoKr with whole factors.
        if not name.endswith(".alpha") and not (name in held and torch.equal(held[name], tensor)):
            raise SystemExit(f"LyCORIS does not hold {name} as the file has it")
    return len(names)


def has_alpha(module: torch.nn.Module, weights: dict[str, torch.Tensor]) -> bool:
    alpha = float(getattr(module, "alpha", 0))
    return math.isclose(weights.get(f"{module.lora_name}.alpha", alpha), alpha, rel_tol=1e-2)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a diffusers folder")
    parser.add_argument("adapter", type=Path)
    parser.add_argument("data", type=Path, help="a folder of images with .txt or .caption files")
    parser.add_argument("--resolution", type=int, default=512)
    options = parser.add_argument_group("training options, for files whose layout LyCORIS cannot infer")
    options.add_argument("--network_args", nargs="+", metavar="NAME=VALUE")
    options.add_argument("--network_dim", type=int, default=4)
    options.add_argument("--network_alpha", type=float, default=1.0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    pipeline = StableDiffusionPipeline.from_pretrained(
        arguments.model, dtype=torch.float32, safety_checker=None, local_files_only=True
    )
    examples = read_examples(pipeline, arguments.data, arguments.resolution)
    base = mean_loss(pipeline, examples)
    print(f"modules {apply_adapter(pipeline, arguments)}")
    print(f"base {base:.6f}")
    print(f"adapted {mean_loss(pipeline, examples):.6f}")


if __name__ == "__main__":
    main()
