"""Writes fixtures/adapters.safetensors: the outputs and gradients of LyCORIS's modules on single layers."""

import copy
import json
import logging
from pathlib import Path

import torch
from lycoris.kohya import create_network
from lycoris.modules.ia3 import IA3Module
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parent / "fixtures"
ALPHA = 1.5
DORA = "dora_wd=True"
CASES = {
    "locon": (4, "algo=locon"),
    "loha": (4, "algo=loha"),
    "lokr": (2, "algo=lokr"),
    "lokr_whole": (4, "algo=lokr"),
    "lokr_factor4": (2, "algo=lokr factor=4"),
    # At these widths 4 is also the default split; 2 and 8 differ from it, and 8 makes w1 oblong.
    "lokr_factor2": (4, "algo=lokr factor=2"),
    "lokr_factor8": (2, "algo=lokr factor=8"),
    "lokr_full_matrix": (2, "algo=lokr full_matrix=True"),
    # At these widths, a higher rank would leave w1 whole.
    "lokr_both": (1, "algo=lokr decompose_both=True"),
    "dora_output": (4, f"algo=locon {DORA} wd_on_output=True"),
    "dora_input": (4, f"algo=locon {DORA} wd_on_output=False"),
    "dora_loha": (4, f"algo=loha {DORA}"),
    "dora_lokr": (2, f"algo=lokr {DORA}"),
    "oft": (4, "algo=diag-oft"),
    "oft_odd": (3, "algo=diag-oft rescaled=True"),
    "oft_limited": (4, "algo=diag-oft constraint=0.05"),
    # Blocks of 6 take three stages at 24 outputs.
    "boft": (6, "algo=boft"),
    "boft_rescaled": (12, "algo=boft rescaled=True"),
    "ia3": (4, "algo=ia3"),
    "ia3_input": (4, "algo=ia3 train_on_input=True"),
    "glora": (3, "algo=glora"),
}
TUCKER_CASES = {
    "locon_tucker": (4, "algo=locon use_tucker=True"),
    "loha_tucker": (4, "algo=loha use_tucker=True"),
    "lokr_tucker": (2, "algo=lokr use_tucker=True"),
}


class ResnetBlock2D(torch.nn.Sequential):
    """LyCORIS finds layers by the class name of a block around them."""


def run_case(
    layer: torch.nn.Module, x: torch.Tensor, dy: torch.Tensor, rank: int, arguments: list[str]
) -> dict[str, torch.Tensor]:
    model = torch.nn.Sequential(ResnetBlock2D(copy.deepcopy(layer)))
    options = dict(argument.split("=") for argument in arguments)
    network = create_network(1.0, rank, ALPHA, None, None, model, **options)
    if "train_on_input" in options:
        # Only a preset passes this on.
        network.unet_loras = [IA3Module("layer", model[0][0], train_on_input=True)]
    network.apply_to(None, model, apply_text_encoder=False, apply_unet=True)
    (module,) = network.unet_loras
    parameters = dict(module.named_parameters())
    with torch.no_grad():
        for name, parameter in parameters.items():
            if name == "dora_scale":
                parameter *= torch.empty_like(parameter).uniform_(0.7, 1.3)
            else:
                parameter.normal_(0, 0.5)
    x = x.clone().requires_grad_()
    y = model(x)
    dx, *gradients = torch.autograd.grad(y, [x, *parameters.values()], dy)
    tensors = {f"grad.{name}": gradient for name, gradient in zip(parameters, gradients, strict=True)}
    # lorakiln applies a file's limit as it loads, and trains without one.
    return ({} if "constraint" in options else tensors) | dict(module.state_dict()) | {"y": y, "dx": dx}


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable(logging.WARNING)
    norm = {"norm": (4, "algo=locon train_norm=True")}
    layers = {
        "linear": (torch.nn.Linear(32, 24), torch.randn(5, 32), CASES),
        "conv": (torch.nn.Conv2d(16, 24, 3, padding=1), torch.randn(2, 16, 5, 3), CASES | TUCKER_CASES),
        "layer_norm": (torch.nn.LayerNorm(32), torch.randn(5, 32), norm),
        "group_norm": (torch.nn.GroupNorm(4, 16), torch.randn(2, 16, 5, 3), norm),
    }
    tensors, cases = {}, {}
    for kind, (layer, x, layer_cases) in layers.items():
        layer.requires_grad_(False).weight.normal_(0, 0.25)
        dy = torch.randn_like(layer(x))
        tensors |= {f"{kind}.{name}": t for name, t in (layer.state_dict() | {"x": x, "dy": dy}).items()}
        for name, (rank, arguments) in layer_cases.items():
            case = f"lycoris_{kind}_{name}"
            cases[case] = {
                "layer": kind,
                "network_dim": rank,
                "network_alpha": ALPHA,
                "network_args": [own for own in arguments.split() if not own.startswith("constraint")],
            }
            tensors |= {f"{case}.{n}": t for n, t in run_case(layer, x, dy, rank, arguments.split()).items()}
    tensors = {name: tensor.detach().float().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, FIXTURES / "adapters.safetensors", {"cases": json.dumps(cases)})


if __name__ == "__main__":
    main()
