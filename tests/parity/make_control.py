"""Writes the control fixtures: diffusers' ControlNet on both tiny models, and kohya's LLLite on SDXL."""

import itertools
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from diffusers import (
    ControlNetModel,
    DiffusionPipeline,
    StableDiffusionControlNetPipeline,
    StableDiffusionXLControlNetPipeline,
    UNet2DConditionModel,
)
from diffusers.loaders import single_file_utils
from PIL import Image
from safetensors.torch import save_file

import kohya_source
import make_fixtures
import make_sd15
import sdxl
from make_fixtures import FIXTURES, PROMPTS

FOLDER = FIXTURES / "control"
HINT_WIDTHS = (4, 8, 8, 12)
EMBEDDING, RANK = 8, 12
STRENGTH = 0.7
# Of a large gradient, every fifth value is kept. That meets each row, column and tap.
WHOLE_UP_TO, STRIDE = 256, 5
Tensors = dict[str, torch.Tensor]


def pattern(samples: int, height: int, width: int) -> torch.Tensor:
    """Control images in [0, 1], by a rule that the tests repeat."""
    sample, colour, y, x = torch.meshgrid(*map(torch.arange, (samples, 3, height, width)), indexing="ij")
    return (5 * sample + 29 * colour + 13 * y + 7 * x + x * y // 3) % 17 / 16


@torch.no_grad()
def randomise(network: torch.nn.Module) -> None:
    """Leaves no tensor at a neutral value, and each at one that fp16 holds."""
    for name, weight in network.named_parameters():
        if weight.dim() == 1:
            weight.normal_(name.endswith("weight"), 0.1)
        else:
            weight.normal_(0, weight[0].numel() ** -0.5 * (1.6 if "cond" in name else 1))
        weight.copy_(weight.half())


def kohya_lllite(checkout: Path, unet: UNet2DConditionModel, embedding: int, rank: int) -> torch.nn.Module:
    """kohya's network on diffusers' U-Net, which it sees under a single file's names."""
    renamed = [(sdxl.unet_name(f"{path}._", unet)[:-2], module) for path, module in unet.named_modules()]
    names = ["LLLiteModule", "ControlNetLLLite"]
    path = checkout / "networks/control_net_lllite.py"
    scope: dict[str, object] = {}
    exec("\n".join(re.findall(r"^[A-Z0-9_]+ = \w+", path.read_text("utf-8"), re.MULTILINE)), scope)
    quiet = SimpleNamespace(info=lambda _: None)
    source = kohya_source.lift(path, names, torch=torch, logger=quiet, **scope)
    network = source.ControlNetLLLite(SimpleNamespace(named_modules=lambda: renamed), embedding, rank)
    network.apply_to()
    return network


@torch.no_grad()
def avoid_kink(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
    """Moves each bias so that zero lies in a gap between the layer's outputs, with some on each side.

    A ReLU's slope jumps at zero. Rounding across it would change a gradient that is summed over a few
    rows by a tenth, in any implementation.
    """
    outputs = layer.forward(*inputs)
    ordered = outputs.movedim(1 if outputs.dim() == 4 else -1, 0).flatten(1).sort().values
    ordered = ordered[:, ordered.shape[1] // 4 : -(ordered.shape[1] // 4)]
    widest = ordered.diff().argmax(1, keepdim=True)
    middle = (ordered.gather(1, widest) + ordered.gather(1, widest + 1))[:, 0] / 2
    layer.bias.copy_((layer.bias - middle).half())


def conditions(pipeline: DiffusionPipeline, step: Tensors) -> dict:
    if "sizes" not in step:
        context = pipeline.text_encoder(sdxl.tokenize(pipeline.tokenizer, PROMPTS)).last_hidden_state
        return {"encoder_hidden_states": context}
    context, pooled = sdxl.encode_prompts(pipeline, PROMPTS)
    added = {"text_embeds": pooled, "time_ids": step["sizes"]}
    return {"encoder_hidden_states": context, "added_cond_kwargs": added}


def write_step(
    name: str,
    pipeline: DiffusionPipeline,
    network: torch.nn.Module,
    latents: tuple[int, int],
    steer: Callable[..., dict],
) -> None:
    """`steer` gives the control images to the network, and returns what the U-Net needs of it."""
    noisy, noise = torch.randn(2, 2, 4, *latents)
    step = {"noisy": noisy.clone(), "noise": noise.clone(), "timesteps": torch.tensor([37.0, 801.0])}
    if pipeline.unet.config.addition_embed_type:
        step["sizes"] = torch.tensor([[72.0, 56, 0, 0, 72, 56], [150, 100, 6, 2, 72, 56]])
    given = {"sample": noisy, "timestep": step["timesteps"]} | conditions(pipeline, step)
    control = pattern(2, 8 * latents[0], 8 * latents[1])
    step["prediction"] = pipeline.unet(**given, **steer(control, **given)).sample
    step["loss"] = torch.nn.functional.mse_loss(step["prediction"], noise)
    names, weights = zip(*network.named_parameters(), strict=True)
    for key, gradient in zip(names, torch.autograd.grad(step["loss"], weights), strict=True):
        step[f"grad.{key}"] = gradient.flatten()[:: STRIDE if gradient.numel() > WHOLE_UP_TO else 1]
    tensors = {key: tensor.detach().contiguous() for key, tensor in step.items()}
    save_file(tensors, FOLDER / f"{name}-step.safetensors", {"prompts": json.dumps(PROMPTS)})


def draw(pipeline: DiffusionPipeline, name: str, **arguments: object) -> None:
    pipeline.set_progress_bar_config(disable=True)
    seed = torch.Generator("cpu").manual_seed(7)
    usual = {"width": 96, "height": 64, "num_inference_steps": 4, "guidance_scale": 5.0, "generator": seed}
    pipeline("a photo of a cat", **usual, **arguments).images[0].save(FOLDER / f"{name}.png")


def write_controlnet(name: str, pipeline: DiffusionPipeline, latents: tuple[int, int], drawer: type) -> None:
    network = ControlNetModel.from_unet(pipeline.unet, conditioning_embedding_out_channels=HINT_WIDTHS)
    randomise(network)
    network.half().save_pretrained(FOLDER / name)
    network.float()

    def steer(control: torch.Tensor, **given: object) -> dict:
        down, middle = network(**given, controlnet_cond=control, return_dict=False)
        return {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}

    write_step(name, pipeline, network, latents, steer)
    picture = Image.open(FOLDER / "guide.png")
    drawing = drawer.from_pipe(pipeline, controlnet=network)
    drawing.watermark = None
    draw(drawing, name, image=picture, controlnet_conditioning_scale=STRENGTH)


def write_lllite(checkout: Path, guide: torch.Tensor) -> None:
    pipeline = make_fixtures.load_pipeline()
    network = kohya_lllite(checkout, pipeline.unet, EMBEDDING, RANK)
    randomise(network)
    stacks = [module for module in network.modules() if isinstance(module, torch.nn.Sequential)]
    pairs = [pair for stack in stacks for pair in itertools.pairwise(stack)]
    hooks = [
        layer.register_forward_pre_hook(avoid_kink) for layer, after in pairs if type(after) is torch.nn.ReLU
    ]

    def steer(control: torch.Tensor, **_: object) -> dict:
        network.set_cond_image(2 * control - 1)
        return {}

    write_step("lllite", pipeline, network, (8, 12), steer)
    for hook in hooks:
        hook.remove()
    save_file({n: t.half() for n, t in network.state_dict().items()}, FOLDER / "lllite.safetensors")
    steer(guide)
    network.set_multiplier(STRENGTH)
    draw(pipeline, "lllite")


def write_original_names() -> None:
    """The layer names of an original single file, checked with the converter of diffusers."""
    network = ControlNetModel.from_pretrained(FOLDER / "sd15")
    unet, hint = make_sd15.load_pipeline().unet, "controlnet_cond_embedding"
    layers = ["conv_in", *(f"blocks.{index}" for index in range(6)), "conv_out"]
    own = {f"{hint}.{layer}": f"input_hint_block.{2 * index}" for index, layer in enumerate(layers)}
    own |= {f"controlnet_down_blocks.{index}": f"zero_convs.{index}.0" for index in range(12)}
    own["controlnet_mid_block"] = "middle_block_out.0"
    tensors, names = network.state_dict(), {}
    for name in tensors:
        layer, ending = name.rsplit(".", 1)
        names[name] = "control_model." + (
            f"{own[layer]}.{ending}" if layer in own else sdxl.unet_name(name, unet)
        )
    original = {names[name]: tensor for name, tensor in tensors.items()}
    converted = single_file_utils.convert_controlnet_checkpoint(original, network.config)
    torch.testing.assert_close(converted, dict(tensors), rtol=0, atol=0)
    layer_names = {ours.rsplit(".", 1)[0]: theirs.rsplit(".", 1)[0] for ours, theirs in names.items()}
    (FOLDER / "original-names.json").write_text(json.dumps(layer_names, indent=0) + "\n")


def main() -> None:
    checkout = kohya_source.checkout_argument(__doc__)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    guide = (pattern(1, 64, 96) * 255).round()
    Image.fromarray(guide[0].permute(1, 2, 0).byte().numpy()).save(FOLDER / "guide.png")
    write_controlnet("sdxl", make_fixtures.load_pipeline(), (9, 7), StableDiffusionXLControlNetPipeline)
    write_controlnet("sd15", make_sd15.load_pipeline(), (17, 19), StableDiffusionControlNetPipeline)
    write_lllite(checkout, guide / 255)
    write_original_names()


if __name__ == "__main__":
    main()
