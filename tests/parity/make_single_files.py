"""Writes fixtures/single: each family in each container, and diffusers' image for the same values."""

import copy
import gzip
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import diffusers as d
import gguf
import peft
import torch
import zstandard
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

import containers
import flow
import make_flux
import make_sd15
import single_files as models
from containers import Tensors
from make_fixtures import FIXTURES, PROMPTS
from modular import Modular

OUT = FIXTURES / "single"
PREFIX = "model.diffusion_model."
# Each text encoder's attribute, its usual file, its name in a whole checkpoint, and its GGUF architecture.
ENCODERS = {
    "z-image": [("text_encoder", "qwen_3_4b", "qwen3_4b", "qwen3")],
    "klein": [("text_encoder", "qwen_3_4b", "qwen3_4b", "qwen3")],
    "flux2": [("text_encoder", "mistral_3_small_flux2", "mistral3_24b", "llama")],
    "qwen-image": [("text_encoder", "qwen_2.5_vl_7b", "qwen25_7b", "qwen2vl")],
    "krea2": [("text_encoder", "qwen3vl_4b", "qwen3vl_4b", "qwen3vl")],
    # A GGUF file holds no tower.
    "qwen-image-2.1": [("text_encoder", "qwen3vl_8b", "qwen3vl_8b", None)],
    "qwen-image-edit": [("text_encoder", "qwen_2.5_vl_7b", "qwen25_7b", None)],
    "anima": [("text_encoder", "qwen_3_06b_base", "qwen3_06b", "qwen3")],
    "flux3": [("text_encoder", "qwen3vl_4b", "qwen3vl_4b", "qwen3vl")],
    "chroma": [("text_encoder", "t5xxl", "t5xxl", "t5encoder")],
    "ernie-image": [("text_encoder", "ministral-3-3b", "ministral3_3b", "llama")],
    "ideogram4": [("text_encoder", "qwen3vl_8b", "qwen3vl_8b", "qwen3vl")],
    "sd3": [
        ("text_encoder", "clip_l", "clip_l", None),
        ("text_encoder_2", "clip_g", "clip_g", None),
        ("text_encoder_3", "t5xxl", "t5xxl", "t5encoder"),
    ],
    "hidream": [
        ("text_encoder", "clip_l_hidream", "clip_l", None),
        ("text_encoder_2", "clip_g_hidream", "clip_g", None),
        ("text_encoder_3", "t5xxl", "t5xxl", "t5encoder"),
        ("text_encoder_4", "llama_3.1_8b_instruct", "llama", "llama"),
    ],
}
VAES = dict.fromkeys(["klein", "flux2", "flux3", "ernie-image", "ideogram4"], "flux2-vae")
VAES |= dict.fromkeys(["qwen-image", "qwen-image-edit", "krea2", "anima"], "qwen_image_vae")
VAES |= {"qwen-image-2.1": "qwen_image_2.1_vae", "sd3": "sd3_vae"}
OLDER = {"sd15": "sd15", "sd2": "sd2", "sdxl": "sdxl", "flux": "flux/dev"}


def pack(path: Path) -> None:
    packed = zstandard.ZstdCompressor(19).compress(path.read_bytes())
    path.with_name(f"{path.name}.zst").write_bytes(packed)
    path.unlink()


def save(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    pack(path)


def in_bf16(tensors: Tensors) -> Tensors:
    return {name: t.bfloat16() if torch.equal(t.bfloat16().float(), t) else t for name, t in tensors.items()}


@torch.no_grad()
def load(network: Any, export: Any, values: Tensors) -> None:
    """Gives `network` the `values` of a file. `export` tells where in that file each of its own lies."""
    numbered = copy.deepcopy(network).double()
    # Tied weights are one tensor under two names.
    distinct = {tensor.data_ptr(): tensor for tensor in numbered.state_dict().values()}
    own = [tensor for tensor in distinct.values() if tensor.is_floating_point()]
    flat = torch.cat([tensor.flatten() for tensor in own])
    places = torch.arange(len(flat)).split([tensor.numel() for tensor in own])
    for tensor, place in zip(own, places, strict=True):
        tensor.copy_(place.reshape(tensor.shape))
    for name, place in export(numbered).items():
        if name in values:
            flat[place.long().flatten()] = values[name].double().flatten()
    for tensor in own:
        tensor.copy_(flat[tensor.long()])
    network.load_state_dict(numbered.state_dict())


def is_layer(name: str, tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and name.endswith(".weight") and min(tensor.shape) >= 4 and len(tensor) < 5000


def for_comfyui(tensors: Tensors, prefix: str, described: dict[str, Any] | None) -> tuple[Tensors, Tensors]:
    """The descriptions go into `described`, or else beside their layers."""
    file, values = {}, {}
    for name, tensor in tensors.items():
        if not is_layer(name, tensor):
            file[prefix + name] = in_bf16({name: tensor})[name]
            continue
        kind = containers.choose(containers.comfyui_kinds(tensor), tensor)
        own, description, values[name] = containers.for_comfyui(kind, tensor.contiguous())
        layer = name.removesuffix(".weight")
        if description and described is None:
            own["comfy_quant"] = containers.as_bytes(description)
        elif description:
            described[layer] = description
        file |= {f"{prefix}{layer}.{ending}": part for ending, part in own.items()}
    return file, values


def for_bitsandbytes(tensors: Tensors) -> tuple[Tensors, Tensors]:
    file, values = in_bf16(tensors), {}
    for name, tensor in tensors.items():
        if is_layer(name, tensor):
            own, values[name] = containers.for_bitsandbytes(tensor.contiguous(), len(tensor) > 128)
            file |= {name.removesuffix("weight") + ending: part for ending, part in own.items()}
    return file, values


def write_gguf_encoder(path: Path, architecture: str, tensors: Tensors, words: Any) -> Tensors:
    """As llama.cpp's converter names and orders them."""
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, 40)
    theirs = {name: names.get_name(name, [".weight", ".bias"]) for name in tensors if "visual" not in name}

    def reordered(name: str, tensor: torch.Tensor, sides: tuple[int, int]) -> torch.Tensor:
        if architecture != "llama" or not name.endswith(("q_proj.weight", "k_proj.weight")):
            return tensor
        return tensor.unflatten(0, (-1, *sides)).transpose(1, 2).reshape(tensor.shape)

    def add_tokenizer(writer: gguf.GGUFWriter) -> None:
        if architecture == "llama":
            tokens = sorted(words.get_vocab(), key=words.get_vocab().get)
            merges = json.loads(words.backend_tokenizer.to_str())["model"]["merges"]
            writer.add_tokenizer_model("gpt2")
            writer.add_token_list(tokens)
            writer.add_token_types([3 if n in words.added_tokens_decoder else 1 for n in range(len(tokens))])
            writer.add_token_merges([" ".join(merge) for merge in merges])
            writer.add_bos_token_id(words.bos_token_id)
            writer.add_eos_token_id(words.eos_token_id or 0)

    file = {theirs[name]: reordered(name, tensors[name], (2, 64)) for name in theirs}
    values = containers.write_gguf(path, architecture, file, add_tokenizer)
    pack(path)
    return {name: reordered(name, values[theirs[name]], (64, 2)) for name in theirs}


def open_older(family: str) -> tuple[Any, dict[str, str]]:
    folder = FIXTURES / OLDER[family]
    pipeline = (
        make_flux.load()
        if family == "flux"
        else d.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    )
    models.randomise(getattr(pipeline, "unet", None) or pipeline.transformer)
    if family == "sd2":
        make_sd15.mark_velocity(pipeline.unet)
    with safe_open(FIXTURES / f"{OLDER[family]}.safetensors", "pt") as file:
        return pipeline, {key: text for key, text in file.metadata().items() if "merges" not in key}


def draw(pipeline: Any, family: str, path: Path) -> None:
    # HiDream pads any image that is no square.
    flow.WIDTH = flow.HEIGHT = 64 if family in flow.SEEING else 48
    flow.adjusted(pipeline)
    edited = {}
    if family in flow.SEEING:
        edited = {"image": Image.open(FIXTURES / "flux/dev.png").resize((64, 64))}
        edited["image"].save(path.with_name("edited.png"))
    if family in ["sd15", "sd2", "sdxl"]:
        settings = {"width": flow.WIDTH, "height": flow.HEIGHT, "generator": torch.Generator().manual_seed(7)}
        pipeline(PROMPTS[0], guidance_scale=2.5, num_inference_steps=4, **settings).images[0].save(path)
    else:
        flow.call(pipeline, family, PROMPTS[0], 2.5, num_inference_steps=4, **edited).save(path)


def write_family(family: str) -> None:
    torch.manual_seed(len(family))
    out = OUT / family
    shutil.rmtree(out, ignore_errors=True)
    (out / "text_encoders").mkdir(parents=True)
    plain, metadata = open_older(family) if family in OLDER else (models.build(family), {})
    metadata |= {"lorakiln.norm_groups": "4"}
    attribute = {"sd15": "unet", "sd2": "unet", "sdxl": "unet", "anima": "denoiser"}.get(
        family, "transformer"
    )
    denoiser = models.denoiser_tensors(family, getattr(plain, attribute))
    encoders = [(*row, models.encoder_tensors(getattr(plain, row[0]))) for row in ENCODERS.get(family, [])]
    tekken = {"tekken_model": models.tekken(plain.tokenizer)} if family in ["flux2", "ernie-image"] else {}
    vae = {} if family in OLDER else in_bf16(models.vae_tensors(plain.vae))

    def finish(container: str, values: Tensors, of_encoders: dict[str, Tensors]) -> None:
        pipeline = copy.deepcopy(plain)
        load(getattr(pipeline, attribute), lambda network: models.denoiser_tensors(family, network), values)
        for name, own in of_encoders.items():
            load(getattr(pipeline, name), models.encoder_tensors, own)
        if family == "ideogram4":
            # As ComfyUI does, it reads the statistics of Flux.2's own file in Flux.2's order.
            for kept in [pipeline.vae.bn.running_mean, pipeline.vae.bn.running_var]:
                kept.copy_(kept.reshape(-1, 4).T.flatten())
        draw(pipeline, family, out / f"{container}.png")

    for _, name, _, _, tensors in encoders:
        save(out / f"text_encoders/{name}.safetensors", in_bf16(tensors) | tekken, {})
    if vae:
        save(out / f"vae/{VAES.get(family, 'ae')}.safetensors", vae, metadata)
    if family == "ideogram4":
        second = in_bf16(models.denoiser_tensors(family, plain.unconditional_transformer))
        save(out / "diffusion_models/ideogram4_unconditional.safetensors", second, metadata)
    if family == "hidream":
        plain.tokenizer_4.save_pretrained(out / "tokenizer")
    save(out / "diffusion_models/bare.safetensors", in_bf16(denoiser), metadata)
    finish("bare", {}, {})

    file, values = for_bitsandbytes(denoiser)
    save(out / "diffusion_models/nf4.safetensors", file, metadata)
    finish("nf4", values, {})

    described: dict[str, Any] = {}
    spelled = {name.replace("_norm.scale", "_norm.weight"): name for name in denoiser}
    file, values = for_comfyui({new: denoiser[old] for new, old in spelled.items()}, PREFIX, described)
    file |= {f"vae.{name}": tensor for name, tensor in vae.items()}
    file |= {f"text_encoders.{name}": tensor for name, tensor in tekken.items()}
    of_encoders = {}
    for name, _, inside, _, tensors in encoders:
        own, of_encoders[name] = for_comfyui(tensors, f"text_encoders.{inside}.transformer.", None)
        file |= own
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": described})}
    save(out / "checkpoints/whole.safetensors", file, metadata | header)
    finish("whole", values, of_encoders)

    path = out / "diffusion_models/mixed.gguf"
    values = containers.write_gguf(
        path, "flux", denoiser, lambda writer: [writer.add_string(*entry) for entry in metadata.items()]
    )
    pack(path)
    of_encoders = {}
    for name, file_name, _, architecture, tensors in encoders:
        if architecture:
            words = getattr(plain, name.replace("text_encoder", "tokenizer"))
            path = out / f"{file_name}-Q4_K_M.gguf"
            of_encoders[name] = write_gguf_encoder(path, architecture, tensors, words)
    finish("mixed", values, of_encoders)


def write_assistant() -> None:
    """An adapter with the names of Z-Image Turbo's assistant, and the model with it merged by PEFT."""
    torch.manual_seed(len("z-image"))
    transformer = models.build("z-image").transformer
    layers = ["to_q", "to_v", "to_out.0", "w1", "layers.0.adaLN_modulation.0"]
    adapted = peft.get_peft_model(transformer, peft.LoraConfig(r=2, lora_alpha=2, target_modules=layers))
    for name, factor in adapted.named_parameters():
        if "lora_B" in name:
            factor.copy_(torch.randn(7, 2)[torch.arange(len(factor)) % 7] * 0.3)
    factors = peft.get_peft_model_state_dict(adapted)
    named = {name.replace("base_model.model", "diffusion_model"): own for name, own in factors.items()}
    save_file(named, OUT / "assistant.safetensors")
    save(OUT / "merged.safetensors", models.denoiser_tensors("z-image", adapted.merge_and_unload()), {})


def write_published() -> None:
    """The name and the shape of each tensor of each published single file."""
    sizes = {}
    with torch.device("meta"):
        for size, (family, networks) in flow.published().items():
            files = {name: models.encoder_tensors(own) for name, own in networks.items() if "encoder" in name}
            denoiser = Modular("", **networks).denoiser if family == "anima" else networks["transformer"]
            files["transformer"] = models.denoiser_tensors(family, denoiser)
            files["vae"] = models.vae_tensors(networks["vae"])
            sizes[size] = {part: {name: t.shape for name, t in own.items()} for part, own in files.items()}
    (OUT / "published.json.gz").write_bytes(gzip.compress(json.dumps(sizes).encode(), mtime=0))


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    flow.LENGTHS = {family: 96 if length >= 96 else 24 for family, length in flow.LENGTHS.items()} | {
        "flux": 24
    }
    others = {"assistant": write_assistant, "published": write_published}
    for name in sys.argv[1:] or [*flow.FAMILIES, *OLDER, *others]:
        others[name]() if name in others else write_family(name)


if __name__ == "__main__":
    main()
