"""Writes fixtures/flow.json: kohya's noise levels and losses for flow models, and ComfyUI's samplers."""

import argparse
import json
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from kohya_source import lift
from make_fixtures import FIXTURES

USUAL = {
    "timestep_sampling": "sigma",
    "discrete_flow_shift": 3.0,
    "sigmoid_scale": 1.0,
    "weighting_scheme": "none",
    "logit_mean": 0.0,
    "logit_std": 1.0,
    "mode_scale": 1.29,
    "model_prediction_type": "raw",
    "loss_type": "l2",
    "ip_noise_gamma": 0,
}
SCALED = {"model_prediction_type": "sigma_scaled"}
CASES: list[dict[str, object]] = [
    {},
    {"discrete_flow_shift": 1.0, "weighting_scheme": "logit_normal", "logit_mean": -0.5, "logit_std": 1.5},
    {"weighting_scheme": "mode", "mode_scale": 0.8, "model_prediction_type": "additive"},
    {"timestep_sampling": "uniform", "weighting_scheme": "sigma_sqrt", **SCALED},
    {"timestep_sampling": "sigmoid", "sigmoid_scale": 1.7, "weighting_scheme": "cosmap", **SCALED},
    {"timestep_sampling": "shift", "discrete_flow_shift": 3.1582, "loss_type": "l1", **SCALED},
    {"timestep_sampling": "flux_shift", "loss_type": "huber", "huber_schedule": "constant", **SCALED},
]
UNIFORM, NORMAL = torch.tensor([0.0304, 0.4107, 0.9702]), torch.tensor([-1.3, 0.2, 1.9])
CLEAN, NOISE, PREDICTED = 0.7, -0.4, 0.25
SIDE = 48


def kohyas(checkout: Path) -> list[dict[str, object]]:
    names = ["time_shift", "get_lin_function", "get_sigmas", "compute_density_for_timestep_sampling"]
    names += ["compute_loss_weighting_for_sd3", "apply_model_prediction_type"]
    names += ["get_noisy_model_input_and_timesteps"]
    source = lift(checkout / "library/flux_train_utils.py", names, torch=torch, math=math)
    losses = lift(checkout / "library/train_util.py", ["conditional_loss"], torch=torch)
    cases = []
    for options in CASES:
        args = SimpleNamespace(**USUAL | options)
        scheduler = FlowMatchEulerDiscreteScheduler(shift=args.discrete_flow_shift)
        clean, noise, predicted = (torch.full((3, 1, SIDE, SIDE), v) for v in (CLEAN, NOISE, PREDICTED))
        draws = {"rand": lambda *_, **__: UNIFORM, "randn": lambda *_, **__: NORMAL}
        with patch.multiple(torch, normal=lambda mean, std, **_: mean + std * NORMAL, **draws):
            noised = source.get_noisy_model_input_and_timesteps(
                args, scheduler, clean, noise, "cpu", torch.float
            )
        predicted, weights = source.apply_model_prediction_type(args, predicted, noised[0], noised[2])
        loss = losses.conditional_loss(predicted, noise - clean, args.loss_type, "none", torch.full([3], 0.1))
        loss = (loss if weights is None else loss * weights).mean([1, 2, 3])
        cases.append({"options": options, "sigmas": noised[2].flatten().tolist(), "losses": loss.tolist()})
    return cases


def comfyuis(comfy: Path) -> dict[str, Any]:
    names = ["flux_time_shift", "time_snr_shift", "ModelSamplingFlux", "ModelSamplingDiscreteFlow"]
    kinds = lift(comfy / "model_sampling.py", names, torch=torch, math=math)
    plain = lift(comfy / "samplers.py", ["simple_scheduler", "normal_scheduler"], torch=torch, math=math)
    names = ["get_sigmas_karras", "append_zero", "sample_euler_ancestral_RF"]
    samplers = lift(comfy / "k_diffusion/sampling.py", names, torch=torch, trange=lambda n, **_: range(n))
    schnell = kinds.ModelSamplingDiscreteFlow(SimpleNamespace(sampling_settings={"multiplier": 1.0}))
    levels = {}
    for name, model in [("dev", kinds.ModelSamplingFlux()), ("schnell", schnell)]:
        levels[f"{name} simple"] = plain.simple_scheduler(model, 7)
        levels[f"{name} normal"] = plain.normal_scheduler(model, 7)
        levels[f"{name} karras"] = samplers.get_sigmas_karras(7, float(model.sigma_min), 1.0)

    # A stand-in model, whose slope is the sine of its latents.
    generator = torch.Generator("cpu").manual_seed(7)
    ancestral = samplers.sample_euler_ancestral_RF(
        lambda x, sigma: x - sigma * x.sin(),
        torch.randn(1, 64, generator=generator),
        levels["dev simple"],
        noise_sampler=lambda *_: torch.randn(1, 64, generator=generator),
    )
    return {
        "levels": {n: sigmas[:7].tolist() for n, sigmas in levels.items()},
        "euler_a": ancestral[0].tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kohya", type=Path, help="a checkout of kohya-ss/sd-scripts")
    parser.add_argument("comfyui", type=Path, help="a checkout of ComfyUI")
    arguments = parser.parse_args()
    whole = {"kohya": kohyas(arguments.kohya), **comfyuis(arguments.comfyui / "comfy")}
    (FIXTURES / "flow.json").write_text(json.dumps(whole) + "\n")


if __name__ == "__main__":
    main()
