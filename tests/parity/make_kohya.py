"""Writes fixtures/kohya.json: kohya's rate schedules, loss weights and losses."""

import ast
import json
import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import diffusers.optimization
import torch
import transformers.optimization
from diffusers import DDPMScheduler

import kohya_source

FIXTURES = Path(__file__).resolve().parent / "fixtures"
STEPS = 40
TIMESTEPS = [0, 1, 10, 100, 250, 500, 750, 998, 999]
MISSES = [-3.0, -0.5, -0.0625, 0.0, 0.015625, 0.25, 1.0, 2.5]
SCHEDULES = [
    ("constant", {}),
    ("constant_with_warmup", {"lr_warmup_steps": 5}),
    ("constant_with_warmup", {"lr_warmup_steps": 0.17}),
    ("linear", {}),
    ("linear", {"lr_warmup_steps": 5}),
    ("cosine", {}),
    ("cosine", {"lr_warmup_steps": 0.1, "lr_scheduler_num_cycles": 3}),
    ("cosine_with_restarts", {}),
    ("cosine_with_restarts", {"lr_scheduler_num_cycles": 4}),
    ("cosine_with_restarts", {"lr_warmup_steps": 5, "lr_scheduler_num_cycles": 3}),
    ("polynomial", {}),
    ("polynomial", {"lr_warmup_steps": 5, "lr_scheduler_power": 2.0}),
    ("polynomial", {"lr_scheduler_power": 0.5, "lr_scheduler_args": ["lr_end=1e-5"]}),
    ("cosine_with_min_lr", {"lr_scheduler_min_lr_ratio": 0.1}),
    (
        "cosine_with_min_lr",
        {"lr_warmup_steps": 5, "lr_scheduler_min_lr_ratio": 0.2, "lr_scheduler_num_cycles": 2},
    ),
    ("warmup_stable_decay", {"lr_warmup_steps": 5, "lr_decay_steps": 10}),
    (
        "warmup_stable_decay",
        {"lr_warmup_steps": 0.1, "lr_decay_steps": 0.3, "lr_scheduler_min_lr_ratio": 0.1},
    ),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"lr_warmup_steps": 5}),
    ("inverse_sqrt", {"lr_warmup_steps": 5, "lr_scheduler_timescale": 12}),
]
MIN_SNR = {"min_snr_gamma": 5.0}
DEBIASED = {"debiased_estimation_loss": True}
LIKE_V = {"v_pred_like_loss": 0.1}
LIKE_NOISE = {"scale_v_pred_loss_like_noise_pred": True}
V = {"v_parameterization": True}
ZERO_SNR = V | {"zero_terminal_snr": True}
NOISE_WEIGHTINGS = [{}, MIN_SNR, DEBIASED, LIKE_V, MIN_SNR | DEBIASED, MIN_SNR | LIKE_V]
V_WEIGHTINGS = [{}, MIN_SNR, DEBIASED, LIKE_NOISE, MIN_SNR | DEBIASED, MIN_SNR | LIKE_NOISE]


class Kohya:
    def __init__(self, checkout: Path) -> None:
        self.defaults = kohya_source.default_options(checkout)
        self.functions = kohya_source.lift(
            checkout / "library/train_util.py",
            [
                "get_scheduler_fix",
                "is_schedulefree_optimizer",
                "get_huber_threshold_if_needed",
                "conditional_loss",
            ],
            ast=ast,
            math=math,
            torch=torch,
            DiffusersSchedulerType=diffusers.optimization.SchedulerType,
            SchedulerType=transformers.optimization.SchedulerType,
            TYPE_TO_SCHEDULER_FUNCTION=transformers.optimization.TYPE_TO_SCHEDULER_FUNCTION,
        )
        weightings = kohya_source.import_module(checkout, "library.custom_train_functions")
        self.trainer = kohya_source.lift(
            checkout / "train_network.py",
            ["NetworkTrainer"],
            **vars(weightings) | {"custom_train_functions": weightings, "DDPMScheduler": DDPMScheduler},
        ).NetworkTrainer()

    def arguments(self, options: dict) -> Namespace:
        assert options.keys() <= self.defaults.keys(), options
        return Namespace(**self.defaults | options)

    def schedule(self, options: dict) -> dict:
        arguments = self.arguments(options | {"max_train_steps": STEPS})
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=arguments.learning_rate)
        scheduler = self.functions.get_scheduler_fix(arguments, optimizer, 1)
        factors = []
        for _ in range(STEPS):
            factors.append(optimizer.param_groups[0]["lr"] / arguments.learning_rate)
            optimizer.step()
            scheduler.step()
        return {"options": options, "steps": STEPS, "factors": rounded(factors)}

    def weights(self, options: dict) -> dict:
        arguments = self.arguments(options)
        scheduler = self.trainer.get_noise_scheduler(arguments, "cpu")
        ones = torch.ones(len(TIMESTEPS))
        weights = self.trainer.post_process_loss(ones, arguments, torch.tensor(TIMESTEPS), scheduler)
        return {"options": options, "timesteps": TIMESTEPS, "weights": rounded(weights.tolist())}

    def losses(self, options: dict, timestep: int) -> dict:
        arguments = self.arguments(options)
        scheduler = self.trainer.get_noise_scheduler(arguments, "cpu")
        knee = self.functions.get_huber_threshold_if_needed(arguments, torch.tensor([timestep]), scheduler)
        misses = torch.tensor([MISSES], requires_grad=True)
        target = torch.zeros_like(misses)
        losses = self.functions.conditional_loss(misses, target, arguments.loss_type, "none", knee)
        (slopes,) = torch.autograd.grad(losses.sum(), misses)
        return {
            "options": options,
            "timestep": timestep,
            "misses": MISSES,
            "losses": rounded(losses[0].tolist()),
            "slopes": rounded(slopes[0].tolist()),
        }


def rounded(values: list[float]) -> list[float]:
    return [float(f"{value:.9g}") for value in values]


def loss_cases() -> Iterator[tuple[dict, int]]:
    yield {"loss_type": "l2"}, 500
    yield {"loss_type": "l1"}, 500
    for kind in ("huber", "smooth_l1"):
        yield {"loss_type": kind}, 250
        for schedule in ("constant", "exponential", "snr"):
            options = {"loss_type": kind, "huber_schedule": schedule}
            yield options, 20
            yield options | {"huber_c": 0.3, "huber_scale": 2.0}, 700
        for timestep in (700, 999):
            yield {"loss_type": kind, "huber_schedule": "snr"} | ZERO_SNR, timestep


def main() -> None:
    kohya = Kohya(kohya_source.checkout_argument(__doc__))
    torch.set_num_threads(1)
    weightings = NOISE_WEIGHTINGS + [base | options for base in (V, ZERO_SNR) for options in V_WEIGHTINGS]
    sections = {
        "schedules": [
            kohya.schedule({"lr_scheduler": name, "learning_rate": 1e-4} | options)
            for name, options in SCHEDULES
        ],
        "weights": [kohya.weights(options) for options in weightings],
        "losses": [kohya.losses(options, timestep) for options, timestep in loss_cases()],
    }
    lists = [
        f'"{name}": [\n' + ",\n".join(json.dumps(case, allow_nan=False) for case in cases) + "\n]"
        for name, cases in sections.items()
    ]
    (FIXTURES / "kohya.json").write_text("{\n" + ",\n".join(lists) + "\n}\n")


if __name__ == "__main__":
    main()
