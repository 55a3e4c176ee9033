"""Writes fixtures/pivotal: new tokens for each tiny model, with diffusers' gradients and images."""

import json
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file, save_file

import make_flux
import sdxl
from make_fixtures import FIXTURES

OUT = FIXTURES / "pivotal"
NAMES = ["<s0>", "<s1>", "<s2>"]
# One token comes three times, in two texts.
PROMPTS = ["a photo of <s0><s1> cat", "<s2>, red <s0> asleep in the snow<s0>"]
KEYS = {"sdxl": ["clip_l", "clip_g"], "sd15": ["clip_l"], "flux": ["clip_l", "t5"]}
Tensors = dict[str, torch.Tensor]


def load(family: str) -> Any:
    if family == "flux":
        return make_flux.load()
    pipeline = DiffusionPipeline.from_pretrained(FIXTURES / family, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def encoders(pipeline: Any, family: str) -> dict[str, dict[str, Any]]:
    """Each key's encoder and tokenizer, as `load_textual_inversion` takes them."""
    return {
        key: {part: getattr(pipeline, part + ending) for part in ("text_encoder", "tokenizer")}
        for key, ending in zip(KEYS[family], ["", "_2"], strict=False)
    }


def add_tokens(pipeline: Any, family: str, tensors: Tensors) -> None:
    for key, parts in encoders(pipeline, family).items():
        if key in tensors:
            names = [f"<s{number}>" for number in range(len(tensors[key]))]
            pipeline.load_textual_inversion(tensors[key], token=names, **parts)


def draw(pipeline: Any, family: str, prompt: str) -> Image.Image:
    settings = {"width": 64, "height": 48, "num_inference_steps": 4, "guidance_scale": 2.5}
    settings |= {"max_sequence_length": make_flux.TOKENS} if family == "flux" else {}
    return pipeline(prompt, generator=torch.Generator("cpu").manual_seed(7), **settings).images[0]


def unet_step(pipeline: Any, family: str) -> tuple[torch.Tensor, Tensors]:
    """The loss, on the inputs of the model's own step."""
    step = load_file(FIXTURES / ("step.safetensors" if family == "sdxl" else "sd15-step.safetensors"))
    if family == "sdxl":
        context, pooled = sdxl.encode_prompts(pipeline, PROMPTS)
        more = {"text_embeds": pooled, "time_ids": step["sizes"]}
    else:
        context, more = pipeline.text_encoder(sdxl.tokenize(pipeline.tokenizer, PROMPTS))[0], None
    prediction = pipeline.unet(step["noisy"], step["timesteps"], context, added_cond_kwargs=more).sample
    loss = torch.nn.functional.mse_loss(prediction, step["noise"])
    return loss, {"loss": loss}


def flux_step(pipeline: Any) -> tuple[torch.Tensor, Tensors]:
    """A random sum over both encoders' outputs, which lie in one row for each text."""
    context, pooled, _ = pipeline.encode_prompt(PROMPTS, max_sequence_length=make_flux.TOKENS)
    texts = torch.cat([context.flatten(1), pooled], 1)
    weights = torch.randn_like(texts)
    return (texts * weights).sum(), {"texts": texts, "to_texts": weights}


def write(family: str) -> None:
    pipeline = load(family)
    parts = encoders(pipeline, family)
    tensors = {
        key: torch.randn(len(NAMES), own["text_encoder"].config.hidden_size) for key, own in parts.items()
    }
    save_file(tensors, OUT / f"{family}_emb.safetensors")
    add_tokens(pipeline, family, tensors)
    draw(pipeline, family, PROMPTS[0]).save(OUT / f"{family}.png")

    loss, step = flux_step(pipeline) if family == "flux" else unet_step(pipeline, family)
    loss.backward()
    for key, own in parts.items():
        table = own["text_encoder"].get_input_embeddings().weight
        step[f"grad.{key}"] = table.grad[own["tokenizer"].convert_tokens_to_ids(NAMES)]
    step = {name: tensor.detach().contiguous() for name, tensor in step.items()}
    save_file(step, OUT / f"{family}-step.safetensors", {"prompts": json.dumps(PROMPTS)})

    if family == "flux":
        pipeline = load(family)
        add_tokens(pipeline, family, {"clip_l": tensors["clip_l"]})
        draw(pipeline, family, PROMPTS[0]).save(OUT / "flux-clip.png")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    OUT.mkdir(exist_ok=True)
    for family in KEYS:
        write(family)


if __name__ == "__main__":
    main()
