"""Writes fixtures/quantised.safetensors: bitsandbytes' NF4, and torch's fp8."""

from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import save_file


def main() -> None:
    torch.manual_seed(0)
    weight = torch.randn(16, 192) * torch.logspace(-4, 1, 16)[:, None]
    weight[3, 64:128] = 0
    tensors = {
        "weight": weight,
        "nf4": dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")),
    }

    for name, dtype in {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}.items():
        tensors[name] = torch.arange(256, dtype=torch.uint8).view(dtype)
        tensors[f"{name}.values"] = tensors[name].float()

    # Each tie, and numbers beside it. A row starts with the largest level, so that its scale is 1.
    levels = tensors["e4m3.values"][:127]
    ties = (levels[1:] + levels[:-1]) / 2
    numbers = torch.stack(
        [torch.cat([levels[-1:], ties * by, -ties * by, levels[:3]]) for by in (1, 0.999, 1.001)]
    )
    tensors |= {"numbers": numbers, "numbers.e4m3": numbers.to(torch.float8_e4m3fn).float()}
    save_file(tensors, Path(__file__).parent / "fixtures/quantised.safetensors")


if __name__ == "__main__":
    main()
