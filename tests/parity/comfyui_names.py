"""Trains each family, kind of adapter and layout, and counts the tensors that ComfyUI leaves out.

Usage: comfyui_names.py LORAKILN COMFYUI
"""

import gzip
import json
import logging
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file

PROGRAM, COMFYUI = sys.argv[1:]
sys.path.insert(0, COMFYUI)
import comfy.cli_args  # noqa: E402

comfy.cli_args.args.cpu = True
import comfy.lora  # noqa: E402
import comfy.model_detection  # noqa: E402

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/parity/fixtures"
PREFIX = "model.diffusion_model."
# Each family's fixture, its published size, and ComfyUI's name for each text encoder that may train.
FAMILIES = {
    "sd15": ("sd15", None, {"text_encoder": "clip_l"}),
    "sdxl": ("sdxl", None, {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}),
    "flux": ("flux/dev", None, {"text_encoder": "clip_l", "text_encoder_2": "t5xxl"}),
    "flux2": ("flow/flux2", "flux2", {}),
    "klein": ("flow/klein", "klein-4b", {}),
    "z-image": ("flow/z-image", "z-image", {}),
    "qwen-image": ("flow/qwen-image", "qwen-image", {}),
    "hidream": ("flow/hidream", "hidream", {}),
    "krea2": ("flow/krea2", "krea2", {}),
    "anima": ("flow/anima", "anima", {}),
    "chroma": ("flow/chroma", "chroma", {}),
    "ideogram4": ("flow/ideogram4", "ideogram4", {}),
    "sd3": ("flow/sd3", "sd35-medium", {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}),
    "sd2": ("sd2", None, {"text_encoder": "clip_h"}),
    "ernie-image": ("flow/ernie-image", "ernie-image", {}),
}
UNETS = ["sd15", "sd2", "sdxl"]
KINDS = [
    "",
    "--lora_layers default",
    "--lora_layers EVERY",
    "--adapter_layout kohya",
    "--adapter_layout diffusers --network_args conv_dim=2",
    "--network_module networks.dylora",
    "--network_module networks.loha",
    "--network_module networks.lokr",
    "--network_args dora_wd=True",
    "--network_module lycoris.kohya --network_args use_tucker=True",
    "--network_module lycoris.kohya --network_args algo=diag-oft",
    "--network_module lycoris.kohya --network_dim 44 --network_args algo=boft",
    "--network_module lycoris.kohya --network_args algo=glora train_norm=True",
]


def shapes_of(family: str, size: str | None) -> dict[str, list[int]]:
    if size:
        return json.loads(gzip.decompress((FIXTURES / "single/published.json.gz").read_bytes()))[size][
            "transformer"
        ]
    lines = (
        gzip.decompress((ROOT / "src/families" / family / "layout.tsv.gz").read_bytes()).decode().splitlines()
    )
    rows = [line.split("\t") for line in lines if not line.startswith(("vae.", "text_encoders."))]
    return {name.removeprefix(PREFIX): list(map(int, shape.split("x"))) for name, shape, *_ in rows}


def denoiser(family: str, size: str | None) -> Any:
    """ComfyUI's own model, which must take every tensor of the single file. A U-Net is the tiny one."""
    if family in UNETS:
        file = load_file(FIXTURES / f"{family}.safetensors")
        config = SimpleNamespace(unet_config=comfy.model_detection.detect_unet_config(file, PREFIX))
        return SimpleNamespace(state_dict=lambda: {name[6:]: 0 for name in file}, model_config=config)
    file = {name: torch.empty(shape, device="meta") for name, shape in shapes_of(family, size).items()}
    if family == "z-image":
        file["layers.28.ffn_norm1.weight"] = torch.ones(3840)
    config = comfy.model_detection.model_config_from_unet(file, "")
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model(file, "", device=torch.device("meta"))
    own = config.process_unet_state_dict(file).keys()
    assert own == model.diffusion_model.state_dict().keys(), own ^ model.diffusion_model.state_dict().keys()
    return model


def key_map(family: str) -> dict[str, Any]:
    fixture, size, encoders = FAMILIES[family]
    text = {}
    for folder, name in encoders.items():
        inside = "" if name == "t5xxl" else "text_model."
        for tensor in load_file(FIXTURES / fixture / folder / "model.safetensors"):
            text[f"{name}.transformer.{inside}{tensor.removeprefix('text_model.')}"] = 0
    keys = comfy.lora.model_lora_keys_unet(denoiser(family, size), {})
    return comfy.lora.model_lora_keys_clip(SimpleNamespace(state_dict=lambda: text), keys)


def every_layer(family: str) -> str:
    if family in UNETS:
        return "to_q,to_out.0,proj_in,ff.net.2"
    file = load_file(FIXTURES / FAMILIES[family][0] / "transformer/diffusion_pytorch_model.safetensors")
    names = (name.removesuffix(".weight") for name, tensor in file.items() if tensor.dim() == 2)
    if family == "ideogram4":
        names = (re.sub(r"to_[qkv]$", "to_qkv", name) for name in names)
    no_layers = ("ff_i.gate", "token", "table", "projector", "indicator")
    return ",".join(name for name in names if not name.endswith(no_layers))


def main() -> None:
    left_out: list[str] = []
    logging.getLogger().addFilter(lambda record: left_out.append(record.getMessage()))
    comfy.lora.load_lora({"no_layer.lora_up.weight": torch.ones(1)}, {})
    assert len(left_out) == 1, "ComfyUI no longer logs what it leaves out"
    total = unmapped = 0
    for family, (fixture, _, _) in FAMILIES.items():
        keys = key_map(family)
        for kind in [*KINDS, *(["--network_args train_t5xxl=True"] if family == "flux" else [])]:
            with tempfile.TemporaryDirectory() as out:
                line = (
                    f"train --pretrained_model_name_or_path {FIXTURES / fixture} --output_dir {out} "
                    "--backend cpu "
                    f"--train_data_dir {ROOT / 'examples/demo/pictures'} --resolution 32 --max_train_steps 1 "
                    f"--t5xxl_max_token_length 8 --network_dim 2 {kind.replace('EVERY', every_layer(family))}"
                )
                ran = subprocess.run([PROGRAM, *line.split()], capture_output=True, text=True, check=False)
                if ran.returncode:
                    sys.exit(f"{family} {kind}: {ran.stderr}")
                adapter = load_file(Path(out) / "last.safetensors")
            left_out.clear()
            comfy.lora.load_lora(adapter, keys)
            total, unmapped = total + len(adapter), unmapped + len(left_out)
            print(f"{family} {kind}: {len(left_out)} of {len(adapter)}", *left_out[:3])
    print(f"{unmapped} of {total} tensors are left out")
    sys.exit(unmapped > 0)


if __name__ == "__main__":
    main()
