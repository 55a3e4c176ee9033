"""Trains each tiny family after Flux.1, and has diffusers load the adapter and draw with it."""

import argparse
import logging
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from PIL import Image

import flow
from adapter_files import FIXTURES, psnr
from flux_adapter_files import LEAST_PSNR, SAMPLE, TRAIN
from make_flow import EDITED

STRONG = "--learning_rate 0.1 --network_alpha 8"
# diffusers says these of each text encoder that an adapter leaves alone, and of any modular pipeline.
HARMLESS = (
    "No LoRA keys associated to CLIP",
    "No LoRA keys associated to T5",
    "Guiders are currently",
    "Component was not created",
)


class Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not record.getMessage().startswith(HARMLESS):
            sys.exit(f"diffusers warns: {record.getMessage()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lorakiln", type=Path, help="the program")
    program, complaints = parser.parse_args().lorakiln, Complaints(logging.WARNING)
    for family in flow.FAMILIES:
        model = FIXTURES / "flow" / family
        pipeline, shared = (
            flow.load(model),
            f"--backend cpu --t5xxl_max_token_length {flow.LENGTHS[family]}",
        )
        edited = {"image": Image.open(EDITED)} if family == "qwen-image-edit" else {}
        sample = f"{SAMPLE} --image {EDITED}" if edited else SAMPLE
        # diffusers reads kohya's names for Flux.1's layers only at the real width.
        train = f"{TRAIN} --adapter_layout diffusers" if family == "chroma" else TRAIN
        base = flow.call(pipeline, family, "cat", 3.5, num_inference_steps=2, **edited)
        # The layers of diffusers' script, and every Linear in the blocks.
        for flags in [f"--lora_layers default {STRONG}", STRONG]:
            with tempfile.TemporaryDirectory() as scratch:
                for line in [
                    f"{train} --pretrained_model_name_or_path {model} --output_dir {scratch} {flags}",
                    f"{sample} --model {model} --adapter {scratch}/last.safetensors --out {scratch}/own.png",
                ]:
                    subprocess.run([program, *line.split(), *shared.split()], check=True, capture_output=True)
                logging.getLogger("diffusers").addHandler(complaints)
                with warnings.catch_warnings(action="error", category=UserWarning):
                    pipeline.load_lora_weights(scratch, weight_name="last.safetensors")
                logging.getLogger("diffusers").removeHandler(complaints)
                image = flow.call(pipeline, family, "cat", 3.5, num_inference_steps=2, **edited)
                pipeline.unload_lora_weights()
                same, apart = psnr(image, Image.open(f"{scratch}/own.png")), psnr(image, base)
            print(f"{family} {flags}: {same:.1f} dB; {apart:.1f} dB from the model alone")
            if same < LEAST_PSNR or apart > 45:
                sys.exit("The images differ, or the adapter does nothing.")


if __name__ == "__main__":
    main()
