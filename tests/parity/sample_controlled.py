"""Loads a ControlNet with diffusers, or an LLLite with kohya's own class, and draws with it.

Fails if a tensor is missing or left over. `lorakiln sample` with the same options draws the same image.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoPipelineForText2Image, ControlNetModel
from PIL import Image
from safetensors.torch import load_file

from make_control import kohya_lllite


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a diffusers folder")
    parser.add_argument("--adapter", type=Path, required=True, help="a ControlNet folder or an LLLite file")
    parser.add_argument("--control_image", type=Path, required=True, help="it sets the size")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--kohya", type=Path, help="for an LLLite: a checkout of kohya-ss/sd-scripts")
    arguments = parser.parse_args()
    control = Image.open(arguments.control_image).convert("RGB")
    pipeline = AutoPipelineForText2Image.from_pretrained(arguments.model, dtype=torch.float32)

    if arguments.adapter.is_dir():
        controlnet, report = ControlNetModel.from_pretrained(arguments.adapter, output_loading_info=True)
        if any(report.values()):
            raise SystemExit(f"diffusers reports {report}")
        pipeline = AutoPipelineForText2Image.from_pipe(pipeline, controlnet=controlnet.float())
        guidance = {"image": control}
    else:
        tensors = load_file(arguments.adapter)
        rank, joined = next(tensor for name, tensor in tensors.items() if name.endswith("mid.0.weight")).shape
        network = kohya_lllite(arguments.kohya, pipeline.unet, joined - rank, rank)
        network.load_state_dict(tensors, strict=True)
        network.set_cond_image(torch.from_numpy(np.array(control)).permute(2, 0, 1)[None] / 127.5 - 1)
        guidance = {}
    pipeline.watermark = None
    pipeline(
        arguments.prompt,
        width=control.width,
        height=control.height,
        num_inference_steps=arguments.steps,
        guidance_scale=5.0,
        generator=torch.Generator("cpu").manual_seed(0),
        **guidance,
    ).images[0].save(arguments.out)


if __name__ == "__main__":
    main()
