"""Writes fixtures/targets.json: the modules that kohya and each LyCORIS preset adapt in the tiny models."""

import json
import logging
from pathlib import Path

import lycoris.kohya
import torch
from lycoris.config import PRESET

import kohya_source
import make_fixtures
import make_sd15
import sdxl
from make_fixtures import FIXTURES

RANK, CONV_RANK = 1, 2
PRESETS = [
    "full",
    "full-lin",
    "attn-mlp",
    "attn-only",
    "unet-only",
    "unet-transformer-only",
    "unet-convblock-only",
]


def with_prefix(encoder: torch.nn.Module) -> torch.nn.Module:
    """Restores the path that transformers 5 leaves out."""
    return torch.nn.ModuleDict({"text_model": encoder})


def layer_paths(model: torch.nn.Module) -> set[str]:
    return {path for path, m in model.named_modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)}


def sd15_networks(checkout: Path) -> tuple[torch.nn.Module, torch.nn.Module]:
    tiny = make_sd15.load_pipeline()
    with torch.device("meta"):
        unet = kohya_source.import_module(checkout, "library.original_unet").UNet2DConditionModel(64)
    assert layer_paths(unet) == layer_paths(tiny.unet)
    return with_prefix(tiny.text_encoder), unet


def sdxl_networks(checkout: Path) -> tuple[list[torch.nn.Module], torch.nn.Module]:
    tiny = make_fixtures.load_pipeline()
    with torch.device("meta"):
        unet = kohya_source.import_module(checkout, "library.sdxl_original_unet").SdxlUNet2DConditionModel()
    for path, module in tiny.unet.named_modules():
        if path.endswith("transformer_blocks"):
            del unet.get_submodule(sdxl.unet_name(path, tiny.unet))[len(module) :]
    assert layer_paths(unet) == {sdxl.unet_name(f"{p}.", tiny.unet)[:-1] for p in layer_paths(tiny.unet)}
    return [with_prefix(tiny.text_encoder), tiny.text_encoder_2], unet


def targets(checkout: Path, encoders: torch.nn.Module | list, unet: torch.nn.Module) -> dict:
    """Takes kohya's own U-Net, since targets are found by its class names and paths."""
    common = (1.0, RANK, 1.0, None, encoders, unet)
    lora = kohya_source.import_module(checkout, "networks.lora")
    networks = {"networks.lora": lora.create_network(*common, conv_dim=CONV_RANK)}
    for preset in PRESETS:
        networks[preset] = lycoris.kohya.create_network(*common, conv_dim=CONV_RANK, preset=preset)
    ranks = {
        name: {
            module.lora_name: module.lora_dim for module in network.text_encoder_loras + network.unet_loras
        }
        for name, network in networks.items()
    }
    modules = sorted(ranks["full"])
    return {
        "modules": modules,
        "conv_dim": [index for index, name in enumerate(modules) if ranks["full"][name] == CONV_RANK],
        "targets": {name: sorted(map(modules.index, chosen)) for name, chosen in ranks.items()},
    }


def main() -> None:
    checkout = kohya_source.checkout_argument(__doc__)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for preset in PRESETS:
        # These layers also match by their block's class, and LyCORIS stops at a module found twice.
        names = PRESET[preset]["unet_target_name"]
        names[:] = [name for name in names if not name.startswith("time_embedding")]
    models = {
        "sd15": targets(checkout, *sd15_networks(checkout)),
        "sdxl": targets(checkout, *sdxl_networks(checkout)),
    }
    (FIXTURES / "targets.json").write_text(json.dumps(models, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
