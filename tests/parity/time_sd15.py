"""Times the step of diffusers' train_controlnet.py or train_dreambooth.py: full-size SD 1.5, random weights.

It is the peer of `lorakiln bench` with `--control controlnet` or `--full`. Prints one JSON object.
"""

import argparse
import json
import resource
import statistics
import time

import torch
from diffusers import ControlNetModel

import make_sd15
import sdxl


def filled(network: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    network.to(dtype).to_empty(device="cpu").requires_grad_(False)
    for name, weight in network.named_parameters():
        if weight.dim() > 1:
            weight.uniform_(-1, 1).mul_(weight[0].numel() ** -0.5)
        else:
            weight.fill_(name.endswith("weight"))
    for positions in network.buffers():
        positions.copy_(torch.arange(positions.numel()).view_as(positions))
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", choices=["controlnet", "full"])
    parser.add_argument("--gradient_checkpointing", action="store_true")
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    dtype, side = getattr(torch, arguments.dtype), arguments.resolution

    with torch.device("meta"):
        pipeline = make_sd15.build_pipeline(make_sd15.FULL_SIZES, 8, sdxl.clip_merges())
        controlnet = ControlNetModel.from_unet(pipeline.unet, load_weights_from_unet=False)
    is_full = arguments.trained == "full"
    encoder = filled(pipeline.text_encoder, dtype)
    unet = pipeline.unet if is_full else filled(pipeline.unet, dtype)
    trained = filled(unet if is_full else controlnet, torch.float32).requires_grad_().train()
    if arguments.gradient_checkpointing:
        trained.enable_gradient_checkpointing()
    weights = list(trained.parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    tokens, control = torch.randint(3, 49000, (1, sdxl.POSITIONS)), torch.rand(1, 3, side, side, dtype=dtype)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)
    # lorakiln caches the text, and so does its peer.
    context = encoder(tokens).last_hidden_state
    del encoder, pipeline.text_encoder

    def predict(noisy: torch.Tensor) -> torch.Tensor:
        with autocast:
            if is_full:
                return torch.as_tensor(unet(noisy, 500, context).sample)
            down, middle = controlnet(noisy, 500, context, control, return_dict=False)
        residuals = [residual.to(dtype) for residual in down]
        more = {
            "down_block_additional_residuals": residuals,
            "mid_block_additional_residual": middle.to(dtype),
        }
        return torch.as_tensor(unet(noisy, 500, context, **more).sample)

    seconds = []
    for _ in range(arguments.steps + 1):
        start = time.perf_counter()
        noisy, noise = torch.randn(2, 1, 4, side // 8, side // 8, dtype=dtype)
        (predict(noisy).float() - noise).square().mean().backward()
        if not 0 < torch.nn.utils.clip_grad_norm_(weights, 1.0) < float("inf"):
            raise SystemExit("the gradients are zero, or not finite")
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)

    timing = {
        "seconds_per_step": statistics.median(seconds[1:]),
        "seconds": seconds[1:],
        "resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "trainable_parameters": sum(weight.numel() for weight in weights),
    }
    print(json.dumps(timing))


if __name__ == "__main__":
    main()
