"""Times a LoRA step in PyTorch, diffusers and PEFT, as `lorakiln bench` times ours. Prints one JSON object.

The model has its published size and random weights. The adapters have rank 16, stay in fp32 and are
updated by AdamW. Latents are cached, and so is Flux's text.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from peft import LoraConfig, inject_adapter_in_model
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

RANK = 16
# The layers that kohya adapts.
UNET_LAYERS = r".*attentions.*\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2|proj_in|proj_out)"
CLIP_LAYERS = r".*\.([qkv]_proj|out_proj|fc[12])"
FLUX_LAYERS = r".*blocks.*\.(to_[qkv]|to_out\.0|to_add_out|add_[qkv]_proj|proj(_mlp|_out)?|net\.2|linear)"
FLUX_TEXT_TOKENS = 512


@dataclass
class Setup:
    device: torch.device
    dtype: torch.dtype
    resolution: int
    checkpointing: bool
    blocks: list[int]

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def full(self, value: float) -> torch.Tensor:
        return torch.full((1,), value, device=self.device, dtype=self.dtype)

    def adapt(self, model: torch.nn.Module, layers: str) -> list[torch.nn.Parameter]:
        """Gives a model from the meta device random weights and adapters. Returns what trains."""
        model.to(self.dtype).to_empty(device=self.device).requires_grad_(False).train()
        for name, weight in model.named_parameters():
            if weight.dim() == 1:
                weight.fill_(1 if name.endswith("weight") else 0)
            else:
                weight.uniform_(-1, 1).mul_(weight[0].numel() ** -0.5)
        # The only buffers are CLIP's positions.
        for positions in model.buffers():
            positions.copy_(torch.arange(positions.numel()).view_as(positions))
        inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers), model)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.data = weight.data.float()
        return trained


@dataclass
class Model:
    trained: list[torch.nn.Parameter]
    predict: Callable[[], torch.Tensor]


def clip_config(width: int, layers: int, activation: str) -> CLIPTextConfig:
    return CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        hidden_act=activation,
    )


def sdxl(setup: Setup) -> Model:
    with torch.device("meta"):
        clip_l = CLIPTextModel(clip_config(768, 12, "quick_gelu"))
        clip_g = CLIPTextModelWithProjection(clip_config(1280, 32, "gelu"))
        unet = UNet2DConditionModel(
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(320, 640, 1280),
            transformer_layers_per_block=(1, 2, 10),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
    trained = (
        setup.adapt(unet, UNET_LAYERS) + setup.adapt(clip_l, CLIP_LAYERS) + setup.adapt(clip_g, CLIP_LAYERS)
    )
    if setup.checkpointing:
        unet.enable_gradient_checkpointing()
    tokens = torch.randint(49_000, (1, 77), device=setup.device)
    side = setup.resolution // 8

    def predict() -> torch.Tensor:
        small = clip_l(tokens, output_hidden_states=True)
        large = clip_g(tokens, output_hidden_states=True)
        context = torch.cat([small.hidden_states[-2], large.hidden_states[-2]], dim=-1)
        added = {"text_embeds": large.text_embeds, "time_ids": setup.full(setup.resolution).expand(1, 6)}
        return unet(setup.noise(1, 4, side, side), 500, context, added_cond_kwargs=added).sample

    return Model(trained, predict)


def flux1(setup: Setup) -> Model:
    double, single = setup.blocks
    with torch.device("meta"):
        transformer = FluxTransformer2DModel(
            num_layers=double, num_single_layers=single, guidance_embeds=True
        )
    trained = setup.adapt(transformer, FLUX_LAYERS)
    if setup.checkpointing:
        transformer.enable_gradient_checkpointing()
    side = torch.arange(setup.resolution // 16, device=setup.device).float()
    positions = torch.cartesian_prod(side[:1], side, side)
    text = setup.noise(1, FLUX_TEXT_TOKENS, 4096)
    pooled = setup.noise(1, 768)

    def predict() -> torch.Tensor:
        return transformer(
            hidden_states=setup.noise(1, len(positions), 64),
            encoder_hidden_states=text,
            pooled_projections=pooled,
            timestep=setup.full(0.5),
            guidance=setup.full(1),
            img_ids=positions,
            txt_ids=positions.new_zeros(FLUX_TEXT_TOKENS, 3),
        ).sample

    return Model(trained, predict)


FAMILIES = {"sdxl": sdxl, "flux1": flux1}


def time_steps(model: Model, setup: Setup, count: int) -> list[float]:
    optimizer = torch.optim.AdamW(model.trained, lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(setup.device.type, enabled=setup.dtype == torch.float16)
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        with torch.autocast(setup.device.type, setup.dtype, enabled=setup.dtype != torch.float32):
            predicted = model.predict().float()
        loss = torch.nn.functional.mse_loss(predicted, torch.randn_like(predicted))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        # Reading the loss waits for the device.
        if not loss.isfinite().item():
            sys.exit("The loss is not finite.")
        seconds.append(time.perf_counter() - start)
    return seconds


def allocated_bytes(device: torch.device) -> int:
    """What the driver was asked for, slack included; on the CPU, the most that was resident."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return torch.accelerator.max_memory_reserved()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="sdxl")
    parser.add_argument("--device", default="cuda", help="cuda (ROCm too), mps, xpu or cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--resolution", type=int, default=1024)
    parser.add_argument("--recompute", choices=["all", "none"], default="all")
    parser.add_argument(
        "--blocks", type=int, nargs=2, default=[19, 38], help="flux1's double and single blocks"
    )
    parser.add_argument("--steps", type=int, default=3, help="steps to time, after one that warms up")
    arguments = parser.parse_args()

    setup = Setup(
        device=torch.device(arguments.device),
        dtype=getattr(torch, arguments.dtype),
        resolution=arguments.resolution,
        checkpointing=arguments.recompute == "all",
        blocks=arguments.blocks,
    )
    model = FAMILIES[arguments.family](setup)
    seconds = time_steps(model, setup, 1 + arguments.steps)
    timing = {
        "seconds_per_step": statistics.median(seconds[1:]),
        "allocated_bytes": allocated_bytes(setup.device),
        "trained_values": sum(weight.numel() for weight in model.trained),
    }
    print(json.dumps(timing))


if __name__ == "__main__":
    main()
