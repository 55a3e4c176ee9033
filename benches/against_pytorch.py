"""Times a LoRA step in lorakiln and in PyTorch, in turns on one device, and prints a Markdown table.

Needs torch, diffusers, transformers and peft. Both sides hold the weights unquantised, so Flux.1 needs about
26 GiB: on a smaller card, shorten it for both with --blocks.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

PEER = Path(__file__).with_name("pytorch_step.py")
DTYPES = {"no": "float32", "fp16": "float16", "bf16": "bfloat16"}
GIB = 2**30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lorakiln", default="lorakiln", help="the program")
    parser.add_argument("--backend", default="auto", help="lorakiln's")
    parser.add_argument("--device", default="cuda", help="PyTorch's: cuda (ROCm too), mps, xpu or cpu")
    parser.add_argument("--family", nargs="+", choices=["sdxl", "flux1"], default=["sdxl", "flux1"])
    parser.add_argument("--mixed_precision", choices=DTYPES, default="bf16")
    parser.add_argument("--pytorch_precision", choices=DTYPES, help="where PyTorch is faster in another")
    parser.add_argument("--resolution", default="1024")
    parser.add_argument("--recompute", choices=["all", "none"], default="all")
    parser.add_argument("--blocks", nargs=2, default=["19", "38"], help="flux1's double and single blocks")
    parser.add_argument("--steps", default="3", help="steps to time in a turn, after one that warms up")
    parser.add_argument("--turns", type=int, default=3)
    return parser.parse_args()


def commands(arguments: argparse.Namespace, family: str) -> dict[str, list[str]]:
    shared = [f"--{name}={getattr(arguments, name)}" for name in ["resolution", "recompute", "steps"]]
    shared.append(f"--family={family}")
    if family == "flux1":
        shared += ["--blocks", *arguments.blocks]
    ours = [arguments.lorakiln, "bench", "--json", "--lora", "--quantize=none"]
    ours += [f"--backend={arguments.backend}", f"--mixed_precision={arguments.mixed_precision}"]
    dtype = DTYPES[arguments.pytorch_precision or arguments.mixed_precision]
    theirs = [sys.executable, str(PEER), f"--device={arguments.device}", f"--dtype={dtype}"]
    return {"lorakiln": ours + shared, "PyTorch": theirs + shared}


def time_once(side: str, command: list[str]) -> tuple[float, int]:
    """Seconds for a step, and the bytes that were allocated."""
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(f"{side} failed: {subprocess.list2cmdline(command)}")
    timing = json.loads(finished.stdout.splitlines()[-1])
    print(f"{side}: {timing['seconds_per_step']:.3f} s a step", file=sys.stderr)
    return timing["seconds_per_step"], timing["allocated_bytes"]


def main() -> None:
    arguments = parse_arguments()
    print("| Model | lorakiln, s/step | PyTorch, s/step | Times as fast | lorakiln, GiB | PyTorch, GiB |")
    print("|---|---|---|---|---|---|", flush=True)
    for family in arguments.family:
        sides = commands(arguments, family)
        turns = [
            [time_once(side, command) for side, command in sides.items()] for _ in range(arguments.turns)
        ]
        (ours, our_bytes), (theirs, their_bytes) = map(min, zip(*turns, strict=True))
        speeds = f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}"
        print(f"| {family} | {speeds} | {our_bytes / GIB:.2f} | {their_bytes / GIB:.2f} |", flush=True)


if __name__ == "__main__":
    main()
