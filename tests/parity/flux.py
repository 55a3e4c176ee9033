"""Builds a Flux.1 of any size, and gives its tensors the names of Black Forest Labs' files."""

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from transformers import T5Config

T5_SMALL = "google-t5/t5-small"
ENDS = {
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "time_text_embed.text_embedder": "vector_in",
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
}
DOUBLE = {
    "img_mod.lin": ["norm1.linear"],
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "img_attn.proj": ["attn.to_out.0"],
    "img_mlp.0": ["ff.net.0.proj"],
    "img_mlp.2": ["ff.net.2"],
    "txt_mod.lin": ["norm1_context.linear"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
    "txt_attn.proj": ["attn.to_add_out"],
    "txt_mlp.0": ["ff_context.net.0.proj"],
    "txt_mlp.2": ["ff_context.net.2"],
}
SINGLE = {
    "modulation.lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    "linear2": ["proj_out"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
}


def block_layers(model: FluxTransformer2DModel) -> dict[str, list[torch.nn.Module]]:
    """Each layer of a single file's blocks, with the layers of diffusers that it stacks."""
    kinds = [
        ("double", model.transformer_blocks, DOUBLE),
        ("single", model.single_transformer_blocks, SINGLE),
    ]
    return {
        f"{kind}_blocks.{index}.{name}": [block.get_submodule(part) for part in parts]
        for kind, blocks, layers in kinds
        for index, block in enumerate(blocks)
        for name, parts in layers.items()
        # Chroma's blocks have no modulation.
        if parts[0].rpartition(".")[2] != "linear" or isinstance(model, FluxTransformer2DModel)
    }


def end_name(name: str) -> str | None:
    """A single file's name for a layer or tensor that lies outside the blocks."""
    name = name.replace("linear_1", "in_layer").replace("linear_2", "out_layer")
    fitting = (theirs + name.removeprefix(ours) for ours, theirs in ENDS.items() if name.startswith(ours))
    return next(fitting, None)


def single_file_tensors(model: FluxTransformer2DModel) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, parts in block_layers(model).items():
        for ending in parts[0].state_dict():
            own = "scale" if name.endswith("_norm") else ending
            tensors[f"{name}.{own}"] = torch.cat([part.state_dict()[ending] for part in parts])
    for name, tensor in model.state_dict().items():
        if original := end_name(name):
            tensors[original] = torch.cat(tensor.chunk(2)[::-1]) if "norm_out" in name else tensor
    return tensors


def build_vae(widths: tuple[int, ...], groups: int, layers: int) -> AutoencoderKL:
    return AutoencoderKL(
        block_out_channels=widths,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        layers_per_block=layers,
        norm_num_groups=groups,
        latent_channels=16,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def t5_config(width: int, heads: int, head_width: int, hidden: int, layers: int) -> T5Config:
    return T5Config(
        d_model=width,
        num_heads=heads,
        d_kv=head_width,
        d_ff=hidden,
        num_layers=layers,
        feed_forward_proj="gated-gelu",
        dropout_rate=0.0,
    )


def build_scheduler(is_dev: bool) -> FlowMatchEulerDiscreteScheduler:
    return FlowMatchEulerDiscreteScheduler(shift=3.0 if is_dev else 1.0, use_dynamic_shifting=is_dev)
