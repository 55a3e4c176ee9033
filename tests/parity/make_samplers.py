"""Writes fixtures/samplers.safetensors: diffusers' samplers, and ComfyUI's schedules and prompt weights."""

import argparse
import json
import math
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file

import make_fixtures
import make_sd15
from kohya_source import lift
from make_fixtures import FIXTURES

SAMPLERS = {
    "euler": diffusers.EulerDiscreteScheduler,
    "euler_a": diffusers.EulerAncestralDiscreteScheduler,
    "ddim": diffusers.DDIMScheduler,
    "dpmpp_2m": diffusers.DPMSolverMultistepScheduler,
}
# Changes to the tiny SDXL's scheduler config.
CONFIGS: list[dict[str, object]] = [
    {"set_alpha_to_one": False},
    {"timestep_spacing": "trailing", "prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    {"timestep_spacing": "linspace"},
]
WORD = "a red fox, "
PROMPTS = [
    "a (red:1.3) fox in (deep (blue) snow), ((night)), (far:-0.5) (moon: 0)",
    r"a \(small\) (cat \(pet\):0.8) (at 5:30pm) (:1.5) ()",
    "smile :) (left open ((twice) and (closed)) late)) (end",
    "((a:1.2)",
    WORD * 14 + "(snow:1.2) on (a hill:0.7) (in a wood:1.1) " + WORD * 15,
]


def sampled_latents() -> dict[str, torch.Tensor]:
    pipeline = make_fixtures.load_pipeline()
    usual = dict(pipeline.scheduler.config) | {"clip_sample": False, "_use_default_values": []}
    tensors = {}
    for index, changes in enumerate(CONFIGS):
        for name, scheduler in SAMPLERS.items():
            pipeline.scheduler = scheduler.from_config(usual | changes)
            tensors[f"{name}.{index}"] = pipeline(
                "a photo of a cat",
                width=72,
                height=56,
                num_inference_steps=7,
                guidance_scale=5.0,
                generator=torch.Generator("cpu").manual_seed(7),
                output_type="latent",
            ).images
    return tensors


def noise_levels(comfy: Path) -> dict[str, torch.Tensor]:
    betas = lift(comfy / "ldm/modules/diffusionmodules/util.py", ["make_beta_schedule"], torch=torch)
    names = ["ModelSamplingDiscrete", "rescale_zero_terminal_snr_sigmas"]
    discrete = lift(comfy / "model_sampling.py", names, torch=torch, **vars(betas)).ModelSamplingDiscrete
    plain = lift(comfy / "samplers.py", ["simple_scheduler", "normal_scheduler"], torch=torch, math=math)
    karras = lift(comfy / "k_diffusion/sampling.py", ["get_sigmas_karras", "append_zero"], torch=torch)
    tensors = {}
    for zero_snr in [False, True]:
        model = discrete(zsnr=zero_snr)
        for steps in [1, 7, 30]:
            schedules = {
                "simple": plain.simple_scheduler(model, steps),
                "normal": plain.normal_scheduler(model, steps),
                "karras": karras.get_sigmas_karras(steps, float(model.sigma_min), float(model.sigma_max)),
            }
            for name, sigmas in schedules.items():
                levels = [sigmas[:-1], model.timestep(sigmas[:-1]).float()]
                tensors[f"levels.{name}.{steps}.{str(zero_snr).lower()}"] = torch.stack(levels)
    return tensors


def weighted(comfy: Path, tokenizer: Any, encoder: Any, prompt: str, is_sdxl: bool) -> tuple[Any, Any]:
    names = "SDTokenizer ClipTokenWeightEncoder gen_empty_tokens parse_parentheses token_weights"
    names += " escape_important unescape_important"
    devices = SimpleNamespace(intermediate_device=lambda: "cpu")
    loader = SimpleNamespace(from_pretrained=lambda _: tokenizer)
    scope = {"torch": torch, "re": re, "os": os, "model_management": devices, "CLIPTokenizer": loader}
    source = lift(comfy / "sd1_clip.py", names.split(), **scope)
    is_open_clip = hasattr(encoder, "text_projection")
    reader = source.SDTokenizer("", pad_with_end=not is_open_clip)

    def encode(ids: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor | None]:
        out = encoder(torch.tensor(ids), output_hidden_states=True)
        return out.hidden_states[-2] if is_sdxl else out.last_hidden_state, out.get("text_embeds")

    model = source.ClipTokenWeightEncoder()
    model.special_tokens = {"start": reader.start_token, "end": reader.end_token, "pad": reader.pad_token}
    model.encode = encode
    return model.encode_token_weights(reader.tokenize_with_weights(prompt))


def weighted_prompts(comfy: Path) -> dict[str, torch.Tensor]:
    large, small = make_fixtures.load_pipeline(), make_sd15.load_pipeline()
    tensors = {}
    for index, prompt in enumerate(PROMPTS):
        first, _ = weighted(comfy, large.tokenizer, large.text_encoder, prompt, True)
        second, pooled = weighted(comfy, large.tokenizer, large.text_encoder_2, prompt, True)
        tensors[f"sdxl.context.{index}"] = torch.cat([first, second], dim=-1)
        tensors[f"sdxl.pooled.{index}"] = pooled
        tensors[f"sd15.context.{index}"], _ = weighted(
            comfy, small.tokenizer, small.text_encoder, prompt, False
        )
    assert tensors[f"sdxl.context.{len(PROMPTS) - 1}"].shape[1] == 3 * 77
    return tensors


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a checkout of ComfyUI")
    comfy = parser.parse_args().comfyui / "comfy"
    torch.set_num_threads(1)
    tensors = sampled_latents() | noise_levels(comfy) | weighted_prompts(comfy)
    metadata = {"configs": json.dumps(CONFIGS), "prompts": json.dumps(PROMPTS)}
    save_file({n: t.contiguous() for n, t in tensors.items()}, FIXTURES / "samplers.safetensors", metadata)


if __name__ == "__main__":
    main()
