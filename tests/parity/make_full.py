"""Writes fixtures/full: for each tiny model, every weight's gradient, and its value after ten steps of AdamW.

The inputs are those of the model's step fixture. Of each tensor only a sketch is kept: sums of its values
with changing signs, which differ by about as much as the values do.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import flow
import make_fixtures
import make_flow
import make_flux
import make_sd15
from make_fixtures import FIXTURES, PROMPTS

SUMS, STEPS, LEARNING_RATE = 16, 10, 1e-4
# Under the usual 1e-8, Adam takes whole steps on the rounding that is left of a cancelled gradient.
EPSILON = 1e-6
Case = tuple[Any, list[str], Callable[[], torch.Tensor]]


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    places = torch.arange(tensor.numel())
    signs = 1 - 2 * ((places * places * 2654435761 >> 20) & 1)
    sums = torch.zeros(SUMS, dtype=torch.float64)
    return sums.index_add(0, places % SUMS, signs * tensor.detach().flatten().double()).float()


def error(prediction: torch.Tensor, step: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.nn.functional.mse_loss(prediction, step["noise"])


def of_unet(name: str) -> Case:
    script: Any = make_fixtures if name == "sdxl" else make_sd15
    pipeline = script.load_pipeline()
    step = load_file(FIXTURES / ("step.safetensors" if name == "sdxl" else "sd15-step.safetensors"))
    parts = ["unet", "text_encoder"] + ["text_encoder_2"] * (name == "sdxl")
    return pipeline, parts, lambda: error(script.predict(pipeline, step)["prediction"], step)


def of_flux() -> Case:
    pipeline, step = make_flux.load(), load_file(FIXTURES / "flux/kohya-step.safetensors")
    return pipeline, ["transformer", "text_encoder"], lambda: error(make_flux.predict(pipeline, step), step)


def of_flow(name: str) -> Case:
    pipeline, step = flow.load(make_flow.OUT / name), load_file(make_flow.OUT / f"{name}-step.safetensors")
    references = [Image.open(make_flow.EDITED), Image.open(make_flow.UPRIGHT)]
    more = {"image": references} if name in flow.EDITING else {}

    def loss() -> torch.Tensor:
        samples = zip(PROMPTS, step["noisy"].split(1), make_flow.LEVELS, strict=True)
        return error(torch.cat([make_flow.predict(pipeline, name, *own, **more)[0] for own in samples]), step)

    return pipeline, ["transformer"], loss


def write(name: str) -> None:
    pipeline, parts, loss = (
        of_unet(name) if name in ["sd15", "sdxl"] else of_flux() if name == "flux" else of_flow(name)
    )
    weights = {
        f"{part}.{path.removeprefix('text_model.')}": weight.requires_grad_()
        for part in parts
        for path, weight in getattr(pipeline, part).named_parameters()
    }
    optimizer = torch.optim.AdamW(weights.values(), lr=LEARNING_RATE, eps=EPSILON)
    gradients: dict[str, torch.Tensor] = {}
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss().backward()
        gradients = gradients or {
            path: torch.zeros(SUMS) if weight.grad is None else sketch(weight.grad)
            for path, weight in weights.items()
        }
        optimizer.step()
    tensors = {path: torch.stack([gradients[path], sketch(weight)]) for path, weight in weights.items()}
    save_file(tensors, FIXTURES / f"full/{name}.safetensors")


def main() -> None:
    torch.set_num_threads(1)
    (FIXTURES / "full").mkdir(exist_ok=True)
    for name in sys.argv[1:] or ["sd15", "sdxl", "flux", *flow.FAMILIES]:
        write(name)


if __name__ == "__main__":
    main()
