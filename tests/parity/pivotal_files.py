"""Trains each tiny model with new tokens, and has diffusers load both files and draw what `sample` draws."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from safetensors.torch import load_file

import sdxl
from adapter_files import FIXTURES, psnr
from full_size import load_adapter_or_exit
from make_pivotal import add_tokens, draw, load

TRAIN = (
    f"train --instance_data_dir {sdxl.ROOT / 'examples/demo/pictures'} --instance_prompt TOK --resolution 32"
    " --max_train_steps 4 --seed 1 --learning_rate 0.01 --adapter_layout diffusers"
    " --train_text_encoder_ti --text_encoder_lr 0.1"
)
SAMPLE = "sample --width 64 --height 48 --steps 4 --cfg 2.5 --seed 7"
PROMPT = "a photo of TOK, asleep"
CASES = [("sdxl", ""), ("sd15", ""), ("flux", ""), ("flux", "--enable_t5_ti")]
LEAST_PSNR = 60


def compare(program: Path, family: str, flags: str, folder: Path) -> None:
    model = FIXTURES / ("flux/dev" if family == "flux" else family)
    adapter, tokens, drawn = (folder / name for name in ["last.safetensors", "last_emb.safetensors", "a.png"])
    shared = ["--backend", "cpu"] + ["--t5xxl_max_token_length", "24"] * (family == "flux")
    files = ["--adapter", adapter, "--embeddings", tokens, "--out", drawn]
    for words in [
        [*TRAIN.split(), *flags.split(), "--pretrained_model_name_or_path", model, "--output_dir", folder],
        [*SAMPLE.split(), "--model", model, "--prompt", PROMPT, *files],
    ]:
        ran = subprocess.run([program, *words, *shared], capture_output=True, text=True, check=False)
        if ran.returncode:
            sys.exit(ran.stderr)

    pipeline, prompt = load(family), PROMPT.replace("TOK", "<s0><s1>")
    load_adapter_or_exit(pipeline, adapter)
    without = draw(pipeline, family, prompt)
    add_tokens(pipeline, family, load_file(tokens))
    theirs = draw(pipeline, family, prompt)
    same, apart = psnr(theirs, Image.open(drawn).convert("RGB")), psnr(theirs, without)
    print(f"{family} {flags}: {same:.1f} dB; {apart:.1f} dB from the adapter without its tokens")
    if same < LEAST_PSNR or apart > 45:
        sys.exit("The images differ, or the tokens do nothing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lorakiln", type=Path, help="the program")
    program = parser.parse_args().lorakiln
    for family, flags in CASES:
        with tempfile.TemporaryDirectory() as folder:
            compare(program, family, flags, Path(folder))


if __name__ == "__main__":
    main()
