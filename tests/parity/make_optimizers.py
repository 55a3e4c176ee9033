"""Writes fixtures/optimizers.safetensors: 20 steps of each optimizer, as kohya sets it up."""

import ast
import importlib
import json
import logging
from argparse import Namespace
from pathlib import Path

import torch
import transformers.optimization
from safetensors.torch import save_file

import kohya_source

FIXTURES = Path(__file__).resolve().parent / "fixtures"
STEPS = 20
SHAPES = [(4, 12), (20, 4)]
CAME = "came_pytorch.CAME"
CASES = {
    "prodigy": ("Prodigy", 1.0, ""),
    "prodigy_usual": (
        "Prodigy",
        1.0,
        "decouple=True weight_decay=0.01 betas=0.9,0.99 d_coef=2 use_bias_correction=True "
        "safeguard_warmup=True d0=1e-4",
    ),
    "prodigy_limited": (
        "Prodigy",
        0.5,
        "decouple=False weight_decay=0.1 d0=1e-3 growth_rate=1.02 beta3=0.9",
    ),
    "adafactor_relative": ("Adafactor", 1.0, ""),
    "adafactor_warmup": ("Adafactor", 1.0, "relative_step=True scale_parameter=False warmup_init=True"),
    "adafactor_fixed": ("Adafactor", 0.01, "scale_parameter=False relative_step=False warmup_init=False"),
    "adafactor_momentum": (
        "Adafactor",
        0.05,
        "relative_step=False beta1=0.9 weight_decay=0.1 clip_threshold=0.8 decay_rate=-0.7",
    ),
    "came": (CAME, 0.001, ""),
    "came_decay": (CAME, 0.002, "weight_decay=0.1 betas=(0.9,0.99,0.999) eps=(1e-30,1e-16)"),
    "lion": ("Lion", 0.01, ""),
    "lion_decay": ("Lion", 0.003, "weight_decay=0.1 betas=0.95,0.98"),
    "adamw_schedule_free": ("AdamWScheduleFree", 0.01, ""),
    "adamw_schedule_free_warmup": (
        "AdamWScheduleFree",
        0.02,
        "weight_decay=0.1 warmup_steps=5 betas=0.95,0.99",
    ),
    "sgd_schedule_free": ("SGDScheduleFree", 0.1, ""),
    "sgd_schedule_free_warmup": (
        "SGDScheduleFree",
        0.1,
        "momentum=0.8 weight_decay=0.05 warmup_steps=5 r=0.5 weight_lr_power=1",
    ),
    "sgd": ("SGD", 0.1, ""),
    "sgd_momentum": ("SGD", 0.02, "momentum=0.9 dampening=0.1 weight_decay=0.05"),
    "sgd_nesterov": ("SGDNesterov", 0.02, ""),
    "sgd_nesterov_decay": ("SGDNesterov", 0.02, "momentum=0.8 weight_decay=0.05"),
}


def main() -> None:
    checkout = kohya_source.checkout_argument(__doc__)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable(logging.WARNING)
    get_optimizer = kohya_source.lift(
        checkout / "library/train_util.py",
        ["get_optimizer"],
        ast=ast,
        importlib=importlib,
        logger=logging.getLogger(),
        torch=torch,
        transformers=transformers,
    ).get_optimizer
    defaults = kohya_source.default_options(checkout)

    starts = [torch.randn(shape) * 0.2 for shape in SHAPES]
    # The part shared by all steps makes Prodigy's estimate grow.
    grads = [(torch.randn(shape) + torch.randn(STEPS, *shape)) * 0.1 for shape in SHAPES]
    tensors = {f"start.{index}": start for index, start in enumerate(starts)}
    tensors |= {f"grads.{index}": grad for index, grad in enumerate(grads)}
    cases = {}
    for case, (kind, rate, arguments) in CASES.items():
        cases[case] = {"optimizer_type": kind, "learning_rate": rate, "optimizer_args": arguments.split()}
        weights = [start.clone().requires_grad_() for start in starts]
        *_, optimizer = get_optimizer(Namespace(**defaults | cases[case]), weights)
        for step in range(STEPS):
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad[step].clone()
            optimizer.step()
        if kind.endswith("ScheduleFree"):
            optimizer.eval()
        if kind == "Prodigy":
            assert optimizer.param_groups[0]["d"] > 1.2 * optimizer.d0, case
        tensors |= {f"{case}.{index}": weight.detach() for index, weight in enumerate(weights)}
    save_file(tensors, FIXTURES / "optimizers.safetensors", {"cases": json.dumps(cases)})


if __name__ == "__main__":
    main()
