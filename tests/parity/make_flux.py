"""Writes fixtures/flux: a tiny random Flux.1, and what diffusers, transformers and PEFT compute with it."""

import gzip
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import FluxKontextPipeline, FluxPipeline, FluxTransformer2DModel
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoTokenizer, CLIPTextModel, T5EncoderModel

import flux
import sdxl
from make_fixtures import FIXTURES, MERGE_COUNT, PROMPTS, SIZES, TEXTS

OUT = FIXTURES / "flux"
RANK, ALPHA = 2, 1.0
TOKENS, SIGMAS, GUIDANCE = 24, [0.037, 0.801], 2.5
WIDTH, HEIGHT = 64, 48
Tensors = dict[str, torch.Tensor]
SHAPE = (2, 16, HEIGHT // 8, WIDTH // 8)


@torch.no_grad()
def randomise(network: torch.nn.Module) -> None:
    """Leaves no tensor at a neutral value, and each exact in fp16."""
    for name, weight in network.named_parameters():
        if name.endswith("bias"):
            weight.normal_(0, 0.1)
        elif weight.dim() == 1:
            weight.normal_(1, 0.15)
        elif any(part in name for part in ["token_embedding", "shared", "relative_attention"]):
            weight.normal_(0, 1)
        else:
            weight.normal_(0, weight[0].numel() ** -0.5 * (0.4 if "SelfAttention.q" in name else 1))
    network.half()


def write_models() -> None:
    merges = sdxl.clip_merges()[:MERGE_COUNT]
    vocabulary = sdxl.vocabulary(merges)
    networks = {
        "vae": flux.build_vae((8, 8, 12, 12), 4, 1),
        "text_encoder": CLIPTextModel(sdxl.text_config(SIZES, 0, len(vocabulary))),
        "text_encoder_2": T5EncoderModel(flux.t5_config(8, 3, 4, 20, 2)),
        "transformer": FluxTransformer2DModel(
            num_layers=2,
            num_single_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=8,
            pooled_projection_dim=SIZES.text_widths[0],
            guidance_embeds=True,
            axes_dims_rope=(4, 6, 6),
        ),
    }
    for network in networks.values():
        randomise(network)
    tokenizers = {"tokenizer": sdxl.build_tokenizer(merges, sdxl.END), "tokenizer_2": None}
    FluxPipeline(scheduler=flux.build_scheduler(True), **networks, **tokenizers).save_pretrained(OUT / "dev")
    (OUT / "dev/tokenizer/tokenizer.json").unlink()
    for name in ["vocab.json", "merges.txt"]:
        shutil.copy(FIXTURES / "sdxl/tokenizer" / name, OUT / "dev/tokenizer")

    clip = networks["text_encoder"].state_dict()
    files = {
        "dev.safetensors": (flux.single_file_tensors(networks["transformer"]), {"rotary_side": "6"}),
        "ae.sft": (sdxl.vae_tensors(networks["vae"]), {"norm_groups": "4"}),
        "clip_l.safetensors": (
            {f"text_model.{name.removeprefix('text_model.')}": tensor for name, tensor in clip.items()},
            {"text_head_width": str(SIZES.text_head_width), "merges": "\n".join(merges)},
        ),
    }
    for name, (tensors, figures) in files.items():
        save(tensors, name, {f"lorakiln.{key}": value for key, value in figures.items()})


def save(tensors: Tensors, name: str, metadata: dict[str, str] | None = None) -> None:
    save_file({n: t.detach().contiguous().clone() for n, t in tensors.items()}, OUT / name, metadata)


def load(kind: Any = FluxPipeline, folder: Path = OUT / "dev") -> Any:
    tokenizer = AutoTokenizer.from_pretrained(flux.T5_SMALL)
    pipeline = kind.from_pretrained(folder, tokenizer_2=tokenizer, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline: Any, name: str, **more: object) -> None:
    generator = torch.Generator("cpu").manual_seed(7)
    settings = {"num_inference_steps": 4, "guidance_scale": GUIDANCE, "max_sequence_length": TOKENS} | more
    drawn = pipeline(prompt=PROMPTS[0], width=WIDTH, height=HEIGHT, generator=generator, **settings)
    drawn.images[0].save(OUT / name)


def pair(inputs: int, outputs: int) -> list[torch.Tensor]:
    return [torch.randn(RANK, inputs) * inputs**-0.5, torch.randn(outputs, RANK) * 0.4]


def attach_kohyas(pipeline: FluxPipeline) -> Tensors:
    """kohya's LoRA, where q, k and v share one `down`. diffusers reads its names only at the real width."""
    layers = {f"unet_{n}": parts for n, parts in flux.block_layers(pipeline.transformer).items()}
    for name, module in pipeline.text_encoder.named_modules():
        layers[f"te1_text_model_{name.removeprefix('text_model.')}"] = [module]
    layers |= {f"te3_{name}": [module] for name, module in pipeline.text_encoder_2.named_modules()}

    def add(down: torch.Tensor, up: torch.Tensor, rows: slice, _: object, x: Any, y: Any) -> Any:
        return y + x[0] @ down.T @ up[rows].T * (ALPHA / RANK)

    tensors = {}
    for name, parts in layers.items():
        if isinstance(parts[0], torch.nn.Linear):
            ends = np.cumsum([0] + [part.out_features for part in parts])
            down, up = (factor.requires_grad_() for factor in pair(parts[0].in_features, ends[-1]))
            for part, start, end in zip(parts, ends, ends[1:], strict=False):
                part.register_forward_hook(partial(add, down, up, slice(start, end)))
            own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(ALPHA)}
            tensors |= {f"lora_{name.replace('.', '_')}.{ending}": value for ending, value in own.items()}
    save(tensors, "kohya.safetensors")
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}


def attach_diffusers(pipeline: FluxPipeline) -> Tensors:
    """PEFT's LoRA on every Linear of the transformer. The gradients get the names that lorakiln holds."""
    linears = {n: m for n, m in pipeline.transformer.named_modules() if isinstance(m, torch.nn.Linear)}
    tensors = {
        f"transformer.{name}.lora_{side}.weight": factor * 0.7
        for name, linear in linears.items()
        for side, factor in zip("AB", pair(linear.in_features, linear.out_features), strict=True)
    }
    save(tensors, "diffusers.safetensors")
    pipeline.load_lora_weights(OUT, weight_name="diffusers.safetensors")
    blocks = flux.block_layers(pipeline.transformer)
    originals = {parts[0]: f"unet_{name}" for name, parts in blocks.items() if len(parts) == 1}
    for name in linears:
        if name != "norm_out.linear" and (original := flux.end_name(name)):
            originals[pipeline.transformer.get_submodule(name)] = f"unet_{original}"
    factors = {}
    for name in linears:
        layer = pipeline.transformer.get_submodule(name)
        assert list(layer.scaling.values()) == [1], name
        for side, (linear,) in [("down", layer.lora_A.values()), ("up", layer.lora_B.values())]:
            own = originals.get(layer, f"transformer_{name}").replace(".", "_")
            factors[f"lora_{own}.lora_{side}.weight"] = linear.weight.requires_grad_()
    return factors


def predict(pipeline: Any, step: Tensors, masked: bool = False) -> Any:
    texts = pipeline.tokenizer_2(
        PROMPTS, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt"
    )
    context = pipeline.text_encoder_2(texts.input_ids, texts.attention_mask if masked else None)[0]
    pooled = pipeline.text_encoder(sdxl.tokenize(pipeline.tokenizer, PROMPTS)).pooler_output
    tokens = [pipeline._pack_latents(step[key], *SHAPE) for key in ["noisy", "reference"] if key in step]
    places = pipeline._prepare_latent_image_ids(2, HEIGHT // 16, WIDTH // 16, "cpu", torch.float32)
    seen = torch.cat([texts.attention_mask, torch.ones(2, len(tokens) * len(places))], 1).bool()
    predicted = pipeline.transformer(
        hidden_states=torch.cat(tokens, 1),
        encoder_hidden_states=context,
        pooled_projections=pooled,
        timestep=torch.tensor(SIGMAS),
        guidance=torch.full([2], GUIDANCE),
        img_ids=torch.cat([places + torch.tensor([number, 0, 0]) for number in range(len(tokens))]),
        txt_ids=torch.zeros(TOKENS, 3),
        joint_attention_kwargs={"attention_mask": seen[:, None, None]} if masked else None,
    ).sample[:, : len(places)]
    return pipeline._unpack_latents(predicted, HEIGHT, WIDTH, 8)


def write_step(pipeline: Any, name: str, factors: Tensors, masked: bool, paired: bool) -> None:
    step = {key: torch.randn(SHAPE) for key in ["noisy", "noise"] + ["reference"] * paired}
    step["prediction"] = predict(pipeline, step, masked)
    step["loss"] = torch.nn.functional.mse_loss(step["prediction"], step["noise"])
    gradients = torch.autograd.grad(step["loss"], list(factors.values()), materialize_grads=True)
    step |= {f"grad.{key}": gradient for key, gradient in zip(factors, gradients, strict=True)}
    save(step, f"{name}-step.safetensors", {"prompts": json.dumps(PROMPTS)})


def write_steps_and_images() -> None:
    pipeline = load()
    draw(pipeline, "dev.png")
    factors = attach_kohyas(pipeline)
    draw(pipeline, "kohya.png")
    write_step(pipeline, "kohya", factors, masked=False, paired=False)
    write_step(pipeline, "masked", factors, masked=True, paired=False)

    pipeline = load(FluxKontextPipeline)
    factors = attach_diffusers(pipeline)
    reference = Image.open(OUT / "dev.png")
    draw(pipeline, "kontext.png", image=reference, max_area=WIDTH * HEIGHT, _auto_resize=False)
    write_step(pipeline, "kontext", factors, masked=False, paired=True)

    pipeline = load()
    dev = pipeline.transformer
    pipeline.transformer = FluxTransformer2DModel.from_config(dev.config, guidance_embeds=False)
    assert not pipeline.transformer.load_state_dict(dev.state_dict(), strict=False).missing_keys
    pipeline.scheduler = flux.build_scheduler(False)
    draw(pipeline, "schnell.png", max_sequence_length=256)


@torch.no_grad()
def write_t5_small() -> None:
    tokenizer = AutoTokenizer.from_pretrained(flux.T5_SMALL)
    ids = tokenizer(TEXTS, max_length=77, truncation=True).input_ids
    long = tokenizer(PROMPTS[1], padding="max_length", max_length=160, return_tensors="pt").input_ids
    hidden = T5EncoderModel.from_pretrained(flux.T5_SMALL)(long)[0][0]
    metadata = {"ids": json.dumps(list(zip(TEXTS, ids, strict=True))), "prompt": PROMPTS[1]}
    save({"every_fifth": hidden.flatten()[::5]}, "t5-small.safetensors", metadata)


def write_layout() -> None:
    """The names and shapes of a whole Flux.1 dev in one file, which `bench` fills with random values."""
    with torch.device("meta"):
        t5 = T5EncoderModel(flux.t5_config(4096, 64, 64, 10240, 24)).state_dict()
        clip = CLIPTextModel(sdxl.text_config(sdxl.Sizes(), 0, 49408)).state_dict()
        networks = {
            "model.diffusion_model": flux.single_file_tensors(FluxTransformer2DModel(guidance_embeds=True)),
            "vae": sdxl.vae_tensors(flux.build_vae((128, 256, 512, 512), 32, 2)),
            "text_encoders.clip_l.transformer.text_model": {
                name.removeprefix("text_model."): tensor for name, tensor in clip.items()
            },
            "text_encoders.t5xxl.transformer": {n: t for n, t in t5.items() if "embed_tokens" not in n},
        }
    lines = [
        f"{prefix}.{name}\t{'x'.join(map(str, tensor.shape))}\n"
        for prefix, tensors in networks.items()
        for name, tensor in tensors.items()
    ]
    (sdxl.ROOT / "src/families/flux/layout.tsv.gz").write_bytes(
        gzip.compress("".join(lines).encode(), mtime=0)
    )


def check_names() -> None:
    """diffusers' converter, which needs the real width, must undo `single_file_tensors`."""
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    # Each row of each tensor has a number of its own.
    rows, tensors = 0, {}
    for name, tensor in model.state_dict().items():
        tensors[name] = torch.arange(rows, rows + len(tensor), dtype=torch.float32)
        rows += len(tensor)
    for name, tensor in tensors.items():
        layer, ending = name.rsplit(".", 1)
        setattr(model.get_submodule(layer), ending, torch.nn.Parameter(tensor))
    converted = convert_flux_transformer_checkpoint_to_diffusers(flux.single_file_tensors(model))
    torch.testing.assert_close(converted, tensors, rtol=0, atol=0)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    OUT.mkdir(exist_ok=True)
    write_layout()
    check_names()
    write_models()
    write_steps_and_images()
    write_t5_small()


if __name__ == "__main__":
    main()
