"""Writes the SD 1.5 and SD 2 fixtures: a tiny model, what diffusers computes with it, and the key map."""

import copy
import dataclasses
import gzip
import json
import shutil
import sys
from collections.abc import Iterator

import torch
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file
from transformers import CLIPTextModel, CLIPTextModelWithProjection

import sdxl
from make_fixtures import FIXTURES, MERGE_COUNT, PROMPTS, draw

NETWORKS = ("unet", "vae", "text_encoder")
FULL_SIZES = sdxl.Sizes(unet_widths=(320, 640, 1280, 1280), text_widths=(768, 0), latent_scale=0.18215)
SIZES = sdxl.Sizes(
    unet_widths=(8, 16, 24, 24),
    vae_widths=(8, 8, 12, 12),
    norm_groups=4,
    text_widths=(16, 0),
    text_layers=(3, 0),
    text_head_width=8,
    latent_scale=FULL_SIZES.latent_scale,
)
# SD 2's text encoder is of the second kind.
FULL_SD2 = dataclasses.replace(FULL_SIZES, text_widths=(0, 1024), text_layers=(0, 23))
SD2 = dataclasses.replace(SIZES, unet_widths=(16, 16, 8, 16), text_widths=(0, 16), text_layers=(0, 2))
HEADS = 2
RANK, ALPHA = 2, 1.0


def build_pipeline(sizes: sdxl.Sizes, heads: int | list[int], merges: list[str]) -> StableDiffusionPipeline:
    is_sd2 = sizes.text_widths[0] == 0
    scheduler = sdxl.build_scheduler()
    if is_sd2:
        scheduler.register_to_config(prediction_type="v_prediction")
    unet = UNet2DConditionModel(
        sample_size=64,
        block_out_channels=sizes.unet_widths,
        layers_per_block=sizes.layers_per_block,
        # Despite its name, this option is the number of heads.
        attention_head_dim=heads,
        cross_attention_dim=sum(sizes.text_widths),
        use_linear_projection=is_sd2,
        norm_num_groups=sizes.norm_groups,
    )
    vae = sdxl.build_vae(sizes)
    vae.register_to_config(sample_size=512)
    return StableDiffusionPipeline(
        vae=vae.eval(),
        unet=unet.eval(),
        text_encoder=CLIPTextModel(sdxl.text_config(sizes, int(is_sd2), len(sdxl.vocabulary(merges)))).eval(),
        tokenizer=sdxl.build_tokenizer(merges, "!" if is_sd2 else sdxl.END),
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def text_tensors(pipeline: StableDiffusionPipeline) -> dict[str, torch.Tensor]:
    """SD 2's file has one more layer and a projection, which nothing reads."""
    own = {f"text_model.{name}": tensor for name, tensor in pipeline.text_encoder.state_dict().items()}
    if not pipeline.unet.config.use_linear_projection:
        return {f"transformer.{name}": tensor for name, tensor in own.items()}
    config = copy.deepcopy(pipeline.text_encoder.config)
    config.num_hidden_layers += 1
    with torch.device(pipeline.device):
        whole = CLIPTextModelWithProjection(config).to(pipeline.text_encoder.dtype)
    assert not whole.load_state_dict(own, strict=False, assign=True).unexpected_keys
    return {f"model.{name}": tensor for name, tensor in sdxl.open_clip_tensors(whole).items()}


def single_file_tensors(pipeline: StableDiffusionPipeline) -> dict[str, torch.Tensor]:
    unet = pipeline.unet
    parts = {
        "cond_stage_model": text_tensors(pipeline),
        "first_stage_model": sdxl.vae_tensors(pipeline.vae),
        "model.diffusion_model": {sdxl.unet_name(name, unet): t for name, t in unet.state_dict().items()},
    }
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}


def write_key_map(family: str) -> None:
    with torch.device("meta"):
        sizes, heads = (FULL_SD2, [5, 10, 20, 20]) if family == "sd2" else (FULL_SIZES, 8)
        pipeline = build_pipeline(sizes, heads, sdxl.clip_merges())
    shapes = {name: tensor.shape for name, tensor in single_file_tensors(pipeline).items()}
    names = list(shapes)
    # Each tensor is one broadcast number, its own index, which survives the converter's slicing.
    tagged = {name: torch.tensor(index).expand(shapes[name]) for index, name in enumerate(names)}
    converted = {
        "unet": single_file_utils.convert_ldm_unet_checkpoint(dict(tagged), pipeline.unet.config),
        "vae": single_file_utils.convert_ldm_vae_checkpoint(dict(tagged), pipeline.vae.config),
        "text_encoder": single_file_utils.convert_open_clip_checkpoint(pipeline.text_encoder, dict(tagged))
        if family == "sd2"
        else single_file_utils.convert_ldm_clip_checkpoint(dict(tagged)),
    }
    made: dict[str, list[str]] = {name: [] for name in names}
    for network, tensors in converted.items():
        expected = {name: t.shape for name, t in getattr(pipeline, network).state_dict().items()}
        assert {name.removeprefix("text_model."): t.shape for name, t in tensors.items()} == expected, network
        for name, tensor in tensors.items():
            made[names[tensor[(0,) * tensor.dim()]]].append(f"{network}.{name}")
    sides = {name: "x".join(map(str, shape)) or "1" for name, shape in shapes.items()}
    text = "".join(f"{name}\t{sides[name]}\t{','.join(made[name]) or '-'}\n" for name in sorted(names))
    (sdxl.ROOT / f"src/families/{family}/layout.tsv.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


@torch.no_grad()
def randomise(pipeline: StableDiffusionPipeline) -> None:
    """Leaves no tensor at a neutral value, so that one skipped or swapped changes the result."""
    for network in NETWORKS:
        for name, weight in getattr(pipeline, network).named_parameters():
            if name.endswith("bias"):
                weight.normal_(0, 0.1)
            elif weight.dim() == 1:
                weight.normal_(1, 0.15)
            else:
                weight.normal_(0, 1 if "token_embedding" in name else weight[0].numel() ** -0.5)
    # As for the tiny SDXL, these keep the image off the limits of its range.
    pipeline.vae.decoder.conv_out.weight *= 0.6
    pipeline.vae.post_quant_conv.weight *= 0.25


@torch.no_grad()
def mark_velocity(unet: UNet2DConditionModel) -> None:
    """ComfyUI tells SD 2's prediction by the spread of this bias."""
    bias = unet.up_blocks[3].attentions[2].transformer_blocks[0].norm1.bias
    bias.copy_(torch.tensor([0.125, -0.125]).repeat(len(bias) // 2))


def write_models(family: str) -> None:
    folder = FIXTURES / family
    merges = sdxl.clip_merges()[:MERGE_COUNT]
    pipeline = build_pipeline(SD2 if family == "sd2" else SIZES, HEADS, merges)
    randomise(pipeline)
    if family == "sd2":
        mark_velocity(pipeline.unet)
    for network in NETWORKS:
        getattr(pipeline, network).half()
    shutil.rmtree(folder, ignore_errors=True)
    pipeline.save_pretrained(folder)
    # Published folders have a vocabulary, merges and a tensor prefix that transformers 5 leaves out.
    shutil.rmtree(folder / "tokenizer")
    shutil.copytree(
        FIXTURES / ("sdxl/tokenizer_2" if family == "sd2" else "sdxl/tokenizer"), folder / "tokenizer"
    )
    path = folder / "text_encoder/model.safetensors"
    tensors = {f"text_model.{n.removeprefix('text_model.')}": t.clone() for n, t in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})

    metadata = {
        "lorakiln.unet_heads": str(HEADS),
        "lorakiln.text_head_width": str(SIZES.text_head_width),
        "lorakiln.norm_groups": str(SIZES.norm_groups),
        "lorakiln.merges": "\n".join(merges),
    }
    path = FIXTURES / f"{family}.safetensors"
    save_file({name: t.contiguous() for name, t in single_file_tensors(pipeline).items()}, path, metadata)
    # diffusers reads OpenCLIP's names only at the real sizes, where write_key_map checks them.
    given = {"text_encoder": copy.deepcopy(pipeline.text_encoder).float()} if family == "sd2" else {}
    loaded = StableDiffusionPipeline.from_single_file(
        str(path), config=str(folder), dtype=torch.float32, local_files_only=True, **given
    )
    for network in NETWORKS:
        expected = {name: t.float() for name, t in getattr(pipeline, network).state_dict().items()}
        torch.testing.assert_close(getattr(loaded, network).state_dict(), expected, rtol=0, atol=0)


def load_pipeline(family: str = "sd15") -> StableDiffusionPipeline:
    pipeline = StableDiffusionPipeline.from_pretrained(FIXTURES / family, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def adapter_targets(pipeline: StableDiffusionPipeline) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields kohya's default targets under kohya's names."""
    for prefix, network, targets in [
        ("lora_unet_", pipeline.unet, sdxl.UNET_TARGETS),
        ("lora_te_text_model_", pipeline.text_encoder, sdxl.TEXT_TARGETS),
    ]:
        for path, module in network.named_modules():
            if path.endswith(tuple(targets)):
                yield prefix + path.replace(".", "_"), module


def random_adapter(pipeline: StableDiffusionPipeline) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, layer in adapter_targets(pipeline):
        outputs, inputs, *kernel = layer.weight.shape
        tensors[f"{name}.lora_down.weight"] = torch.randn(RANK, inputs, *kernel) * inputs**-0.5
        tensors[f"{name}.lora_up.weight"] = torch.randn(outputs, RANK, *kernel) * 0.4
        tensors[f"{name}.alpha"] = torch.tensor(ALPHA)
    return tensors


def predict(pipeline: StableDiffusionPipeline, step: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    context = pipeline.text_encoder(sdxl.tokenize(pipeline.tokenizer, PROMPTS)).last_hidden_state
    return {"context": context, "prediction": pipeline.unet(step["noisy"], step["timesteps"], context).sample}


@torch.no_grad()
def base_step(pipeline: StableDiffusionPipeline) -> dict[str, torch.Tensor]:
    encoder = pipeline.text_encoder
    states = encoder(sdxl.tokenize(pipeline.tokenizer, PROMPTS), output_hidden_states=True).hidden_states
    step = {
        # Large enough for the lowest level's group norms, which on 2x2 pixels magnify all rounding.
        "noisy": torch.randn(2, 4, 25, 27),
        "noise": torch.randn(2, 4, 25, 27),
        "timesteps": torch.tensor([37.0, 801.0]),
        "skip2.context": encoder.final_layer_norm(states[-2]),
    }
    return step | {f"base.{name}": value for name, value in predict(pipeline, step).items()}


def adapted_step(
    pipeline: StableDiffusionPipeline, step: dict[str, torch.Tensor], adapter: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    factors = {}
    for name, layer in adapter_targets(pipeline):
        # Gradients mean what their names say only if the loader folded nothing into the factors.
        assert list(layer.scaling.values()) == [ALPHA / RANK], name
        for side, layers in (("down", layer.lora_A), ("up", layer.lora_B)):
            (factor,) = layers.values()
            key = f"{name}.lora_{side}.weight"
            assert torch.equal(factor.weight, adapter[key]), key
            factors[f"grad.{key}"] = factor.weight.requires_grad_()
    outputs = predict(pipeline, step)
    loss = torch.nn.functional.mse_loss(outputs["prediction"], step["noise"])
    gradients = torch.autograd.grad(loss, list(factors.values()))
    return outputs | {"loss": loss} | dict(zip(factors, gradients, strict=True))


def write_family(family: str) -> None:
    torch.manual_seed(0)
    write_models(family)

    pipeline = load_pipeline(family)
    draw(pipeline, f"{family}-base.png", "")
    step = base_step(pipeline)

    adapter = random_adapter(pipeline)
    save_file(adapter, FIXTURES / f"{family}-lora.safetensors")
    pipeline.load_lora_weights(FIXTURES, weight_name=f"{family}-lora.safetensors")
    draw(pipeline, f"{family}-adapted.png", "")
    step |= adapted_step(pipeline, step, adapter)
    tensors = {name: tensor.detach().contiguous() for name, tensor in step.items()}
    save_file(tensors, FIXTURES / f"{family}-step.safetensors", {"prompts": json.dumps(PROMPTS)})
    write_key_map(family)


def main() -> None:
    torch.set_num_threads(1)
    for family in sys.argv[1:] or ["sd15", "sd2"]:
        write_family(family)


if __name__ == "__main__":
    main()
