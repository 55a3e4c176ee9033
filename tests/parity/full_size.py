"""Writes a full-size SDXL file of random weights, and draws diffusers' image from a single file."""

import argparse
import gc
import json
import logging
import logging.handlers
import math
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from accelerate import init_empty_weights
from diffusers import StableDiffusionXLPipeline, UNet2DConditionModel
from safetensors.torch import load_file

import sdxl

GAINS = {
    # Keeps the image off the limits of its range.
    "first_stage_model.decoder.conv_out.weight": 0.6,
    # A random U-Net removes no noise, so sampled latents are large and would swamp the decoder's blocks.
    "first_stage_model.post_quant_conv.weight": 0.05,
}


def random_tensor(name: str, shape: list[int]) -> torch.Tensor:
    tensor = torch.empty(shape)
    if name.endswith("bias"):
        return tensor.normal_(0, 0.02)
    if len(shape) < 2:
        return tensor.normal_(1, 0.05)
    if "token_embedding" in name:
        return tensor.normal_(0, 1)
    return tensor.normal_(0, GAINS.get(name, 1) * math.prod(shape[1:]) ** -0.5)


def write(arguments: argparse.Namespace) -> None:
    header, offset = {}, 0
    for line in arguments.shapes.read_text().splitlines():
        name, _, dimensions = line.partition("\t")
        shape = [int(size) for size in dimensions.split("x") if size]
        end = offset + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    torch.manual_seed(0)
    with arguments.output.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, entry in header.items():
            file.write(random_tensor(name, entry["shape"]).half().numpy().tobytes())


def write_full_size_configs(folder: Path) -> None:
    merges = sdxl.clip_merges()
    with init_empty_weights():
        pipeline = sdxl.build_pipeline(sdxl.Sizes(), merges)
    sdxl.write_configs(pipeline, merges, folder)


def load_pipeline(model: Path, configs: Path) -> StableDiffusionXLPipeline:
    # Loaded apart, the U-Net gives up its 5 GB of mapped pages before the other networks are read.
    unet = UNet2DConditionModel.from_single_file(
        str(model), config=str(configs), subfolder="unet", dtype=torch.float32, local_files_only=True
    )
    gc.collect()
    return sdxl.load_single_file(model, configs, unet=unet)


def load_adapter_or_exit(pipeline: StableDiffusionXLPipeline, adapter: Path) -> None:
    logged = logging.handlers.BufferingHandler(sys.maxsize)
    for library in ("diffusers", "peft", "transformers"):
        logging.getLogger(library).setLevel(logging.WARNING)
        logging.getLogger(library).addHandler(logged)
    with warnings.catch_warnings(record=True, action="always") as raised:
        pipeline.load_lora_weights(adapter.parent, weight_name=adapter.name, local_files_only=True)
    messages = [record.getMessage() for record in logged.buffer] + [str(w.message) for w in raised]
    # diffusers says this of any adapter that leaves the text encoders alone.
    if not any(name.startswith(("text_encoder", "lora_te")) for name in load_file(adapter)):
        messages = [message for message in messages if "No LoRA keys associated to CLIP" not in message]
    if messages:
        sys.exit("\n".join([f"{adapter} loads with warnings:", *messages]))


@torch.no_grad()
def draw(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.config is None:
            write_full_size_configs(Path(scratch))
        pipeline = load_pipeline(arguments.model, arguments.config or Path(scratch))
    if arguments.adapter:
        load_adapter_or_exit(pipeline, arguments.adapter)
    latents = pipeline(
        arguments.prompt,
        width=arguments.width,
        height=arguments.height,
        num_inference_steps=arguments.steps,
        guidance_scale=arguments.cfg,
        generator=torch.Generator("cpu").manual_seed(arguments.seed),
        output_type="latent",
    ).images
    # Decoding takes gigabytes of its own, so the other networks go first.
    vae, processor = pipeline.vae, pipeline.image_processor
    del pipeline
    gc.collect()
    pixels = vae.decode(latents / vae.config.scaling_factor).sample
    processor.postprocess(pixels)[0].save(arguments.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    writer = commands.add_parser("write", help="write fp16 random weights")
    writer.add_argument(
        "shapes", type=Path, help="one tensor a line: its name, a tab, and a shape like 77x768"
    )
    writer.add_argument("output", type=Path)
    writer.set_defaults(run=write)

    drawer = commands.add_parser("draw", help="draw with diffusers in fp32")
    drawer.add_argument("model", type=Path)
    drawer.add_argument("output", type=Path)
    drawer.add_argument("--adapter", type=Path, help="a LoRA; any warning while loading it is an error")
    drawer.add_argument(
        "--config", type=Path, help="a diffusers folder, for a model of other sizes than SDXL's"
    )
    drawer.add_argument("--prompt", default="a photo of a cat")
    drawer.add_argument("--steps", type=int, default=6)
    drawer.add_argument("--cfg", type=float, default=5.0)
    drawer.add_argument("--seed", type=int, default=7)
    drawer.add_argument("--width", type=int, default=512)
    drawer.add_argument("--height", type=int, default=512)
    drawer.set_defaults(run=draw)

    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
