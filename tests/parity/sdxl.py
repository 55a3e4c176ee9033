"""Builds a diffusers SDXL of any size, and exports it as a folder or as a single file."""

import gzip
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

ROOT = Path(__file__).resolve().parents[2]
START, END = "<|startoftext|>", "<|endoftext|>"
POSITIONS = 77
NETWORKS = ("unet", "vae", "text_encoder", "text_encoder_2")
UNET_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out"]
TEXT_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of SDXL base 1.0."""

    unet_widths: tuple[int, ...] = (320, 640, 1280)
    transformer_depths: tuple[int, ...] = (0, 2, 10)
    unet_head_width: int = 64
    size_embedding_width: int = 256
    vae_widths: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    norm_groups: int = 32
    text_widths: tuple[int, int] = (768, 1280)
    text_layers: tuple[int, int] = (12, 32)
    text_head_width: int = 64
    latent_scale: float = 0.13025


def clip_merges() -> list[str]:
    return gzip.decompress((ROOT / "src/networks/clip/merges.txt.gz").read_bytes()).decode().splitlines()


def vocabulary(merges: list[str]) -> dict[str, int]:
    # Printable bytes stand for themselves; the other 68 take the code points from 256 up.
    code_points = [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]
    symbols = [chr(code_point) for code_point in code_points]
    tokens = [*symbols, *(f"{s}</w>" for s in symbols), *(m.replace(" ", "") for m in merges), START, END]
    assert len(set(tokens)) == len(tokens), "two merges make the same token"
    return {token: index for index, token in enumerate(tokens)}


def build_tokenizer(merges: list[str], padding: str) -> CLIPTokenizer:
    pairs = [tuple(merge.split(" ")) for merge in merges]
    return CLIPTokenizer(vocabulary(merges), pairs, pad_token=padding, model_max_length=POSITIONS)


def tokenize(tokenizer: CLIPTokenizer, texts: list[str]) -> torch.Tensor:
    return tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids


def build_unet(sizes: Sizes) -> UNet2DConditionModel:
    kinds = ["CrossAttn" if depth else "" for depth in sizes.transformer_depths]
    return UNet2DConditionModel(
        sample_size=128,
        block_out_channels=sizes.unet_widths,
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        layers_per_block=sizes.layers_per_block,
        transformer_layers_per_block=[max(depth, 1) for depth in sizes.transformer_depths],
        # Despite its name, this option is the number of heads.
        attention_head_dim=[width // sizes.unet_head_width for width in sizes.unet_widths],
        cross_attention_dim=sum(sizes.text_widths),
        norm_num_groups=sizes.norm_groups,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=sizes.size_embedding_width,
        projection_class_embeddings_input_dim=sizes.text_widths[1] + 6 * sizes.size_embedding_width,
    )


def build_vae(sizes: Sizes) -> AutoencoderKL:
    return AutoencoderKL(
        sample_size=1024,
        block_out_channels=sizes.vae_widths,
        down_block_types=["DownEncoderBlock2D"] * len(sizes.vae_widths),
        up_block_types=["UpDecoderBlock2D"] * len(sizes.vae_widths),
        layers_per_block=sizes.layers_per_block,
        norm_num_groups=sizes.norm_groups,
        scaling_factor=sizes.latent_scale,
    )


def text_config(sizes: Sizes, encoder: int, tokens: int) -> CLIPTextConfig:
    width = sizes.text_widths[encoder]
    return CLIPTextConfig(
        vocab_size=tokens,
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_hidden_layers=sizes.text_layers[encoder],
        num_attention_heads=width // sizes.text_head_width,
        hidden_act=("quick_gelu", "gelu")[encoder],
        bos_token_id=tokens - 2,
        eos_token_id=tokens - 1,
    )


def build_scheduler() -> EulerDiscreteScheduler:
    # It needs its tables even where the networks are built on the meta device.
    with torch.device("cpu"):
        return EulerDiscreteScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            timestep_spacing="leading",
            steps_offset=1,
        )


def build_pipeline(sizes: Sizes, merges: list[str]) -> StableDiffusionXLPipeline:
    tokens = len(vocabulary(merges))
    pipeline = StableDiffusionXLPipeline(
        vae=build_vae(sizes).eval(),
        unet=build_unet(sizes).eval(),
        text_encoder=CLIPTextModel(text_config(sizes, 0, tokens)).eval(),
        text_encoder_2=CLIPTextModelWithProjection(text_config(sizes, 1, tokens)).eval(),
        tokenizer=build_tokenizer(merges, END),
        tokenizer_2=build_tokenizer(merges, "!"),
        scheduler=build_scheduler(),
        add_watermarker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def encode_prompts(
    pipeline: StableDiffusionXLPipeline, prompts: list[str]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the context and the pooled vector."""
    first = pipeline.text_encoder(tokenize(pipeline.tokenizer, prompts), output_hidden_states=True)
    second = pipeline.text_encoder_2(tokenize(pipeline.tokenizer_2, prompts), output_hidden_states=True)
    return torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1), second.text_embeds


def write_configs(pipeline: StableDiffusionXLPipeline, merges: list[str], folder: Path) -> None:
    """Writes all of a diffusers folder but the weights."""
    pipeline.save_config(folder)
    for name in ("unet", "vae", "scheduler"):
        getattr(pipeline, name).save_config(folder / name)
    for name in ("text_encoder", "text_encoder_2"):
        getattr(pipeline, name).config.save_pretrained(folder / name)
    for name in ("tokenizer", "tokenizer_2"):
        getattr(pipeline, name).save_pretrained(folder / name)
        # Published SDXL folders have these two files in place of the tokenizer.json of transformers 5.
        (folder / name / "tokenizer.json").unlink()
        (folder / name / "vocab.json").write_text(json.dumps(vocabulary(merges)) + "\n")
        (folder / name / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")


def renamed(name: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name


def unet_name(name: str, unet: UNet2DConditionModel) -> str:
    """The single-file path of a diffusers U-Net module or tensor."""
    if ".resnets." in name:
        name = renamed(
            name,
            {
                "norm1": "in_layers.0",
                "conv1": "in_layers.2",
                "time_emb_proj": "emb_layers.1",
                "norm2": "out_layers.0",
                "conv2": "out_layers.3",
                "conv_shortcut": "skip_connection",
            },
        )
    if match := re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", name):
        side, level, kind, layer, rest = match.groups()
        blocks_per_level = unet.config.layers_per_block + 1
        first = int(level) * blocks_per_level
        if kind == "downsamplers":
            return f"input_blocks.{first + blocks_per_level}.0.{rest.replace('conv', 'op')}"
        if kind == "upsamplers":
            slot = 2 if hasattr(unet.up_blocks[int(level)], "attentions") else 1
            return f"output_blocks.{first + blocks_per_level - 1}.{slot}.{rest}"
        index = first + int(layer)
        block = f"input_blocks.{index + 1}" if side == "down" else f"output_blocks.{index}"
        return f"{block}.{int(kind == 'attentions')}.{rest}"
    return renamed(
        name,
        {
            "mid_block.resnets.0": "middle_block.0",
            "mid_block.attentions.0": "middle_block.1",
            "mid_block.resnets.1": "middle_block.2",
            "time_embedding.linear_1": "time_embed.0",
            "time_embedding.linear_2": "time_embed.2",
            "add_embedding.linear_1": "label_emb.0.0",
            "add_embedding.linear_2": "label_emb.0.2",
            "conv_in": "input_blocks.0.0",
            "conv_norm_out": "out.0",
            "conv_out": "out.2",
        },
    )


def vae_tensors(vae: AutoencoderKL) -> dict[str, torch.Tensor]:
    levels = len(vae.config.block_out_channels)
    replacements = {
        # The single file numbers the decoder's levels from the image inwards.
        **{f"up_blocks.{level}": f"up.{levels - 1 - level}" for level in range(levels)},
        "down_blocks": "down",
        "mid_block.resnets.0": "mid.block_1",
        "mid_block.resnets.1": "mid.block_2",
        "mid_block.attentions.0": "mid.attn_1",
        "resnets": "block",
        "downsamplers.0": "downsample",
        "upsamplers.0": "upsample",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "group_norm": "norm",
        "to_out.0": "proj_out",
        ".to_": ".",
    }
    return {
        renamed(name, replacements): tensor[:, :, None, None] if tensor.dim() == 2 else tensor
        for name, tensor in vae.state_dict().items()
    }


def open_clip_tensors(encoder: CLIPTextModelWithProjection) -> dict[str, torch.Tensor]:
    replacements = {
        "text_model.": "",
        "embeddings.position_embedding.weight": "positional_embedding",
        "embeddings.": "",
        "encoder.layers": "transformer.resblocks",
        "final_layer_norm": "ln_final",
        "layer_norm": "ln_",
        "self_attn": "attn",
        "fc1": "c_fc",
        "fc2": "c_proj",
    }
    tensors = {renamed(name, replacements): tensor for name, tensor in encoder.state_dict().items()}
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    tensors["text_projection"] = tensors.pop("text_projection.weight").T
    tensors["logit_scale"] = torch.tensor(100.0).log()
    return tensors


def single_file_tensors(pipeline: StableDiffusionXLPipeline) -> dict[str, torch.Tensor]:
    unet = pipeline.unet
    parts = {
        "conditioner.embedders.0.transformer.text_model": pipeline.text_encoder.state_dict(),
        "conditioner.embedders.1.model": open_clip_tensors(pipeline.text_encoder_2),
        "first_stage_model": vae_tensors(pipeline.vae),
        "model.diffusion_model": {unet_name(name, unet): t for name, t in unet.state_dict().items()},
    }
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}


def load_single_file(path: Path, configs: Path, **loaded: torch.nn.Module) -> StableDiffusionXLPipeline:
    pipeline = StableDiffusionXLPipeline.from_single_file(
        str(path),
        config=str(configs),
        dtype=torch.float32,
        local_files_only=True,
        add_watermarker=False,
        **loaded,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def export_single_file(
    pipeline: StableDiffusionXLPipeline, sizes: Sizes, merges: list[str], path: Path
) -> StableDiffusionXLPipeline:
    """Writes an fp16 file, and returns it as diffusers reads it back, after comparing every tensor."""
    metadata = {
        "lorakiln.unet_head_width": str(sizes.unet_head_width),
        "lorakiln.text_head_width": str(sizes.text_head_width),
        "lorakiln.norm_groups": str(sizes.norm_groups),
        "lorakiln.latent_scale": str(sizes.latent_scale),
        "lorakiln.merges": "\n".join(merges),
    }
    save_file({n: t.half().contiguous() for n, t in single_file_tensors(pipeline).items()}, path, metadata)
    with tempfile.TemporaryDirectory() as configs:
        write_configs(pipeline, merges, Path(configs))
        loaded = load_single_file(path, Path(configs))
    for network in NETWORKS:
        expected = {n: t.half().float() for n, t in getattr(pipeline, network).state_dict().items()}
        torch.testing.assert_close(getattr(loaded, network).state_dict(), expected, rtol=0, atol=0)
    return loaded
