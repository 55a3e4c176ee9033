"""Writes fixtures/flow: a tiny model of each family after Flux.1, and what diffusers computes with it."""

import gzip
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import diffusers as d
import einops
import torch
from PIL import Image
from safetensors.torch import save_file

import flow
import sdxl
from make_fixtures import FIXTURES, PROMPTS, SIZES
from make_flux import GUIDANCE, Tensors, pair, randomise

OUT = FIXTURES / "flow"
EDITED = FIXTURES / "flux/dev.png"
UPRIGHT = OUT / "upright.png"
LEVELS = [0.05, 0.7]
ROWS, COLUMNS = flow.HEIGHT // 8, flow.WIDTH // 8


def save(tensors: Tensors, name: str, metadata: dict[str, str] | None = None) -> None:
    save_file({n: t.detach().contiguous().clone() for n, t in tensors.items()}, OUT / name, metadata)


@torch.no_grad()
def write_model(family: str) -> None:
    shutil.rmtree(OUT / family, ignore_errors=True)
    pipeline = flow.tiny(family, OUT / family, SIZES)
    for network in filter(lambda part: isinstance(part, torch.nn.Module), pipeline.components.values()):
        randomise(network)
        for name, tensor in network.state_dict().items():
            if name.endswith(("gamma", "running_var")):
                tensor.uniform_(0.7, 1.3)
            elif name.endswith(
                (
                    "running_mean",
                    "pad_token",
                    "scale_shift_table",
                    "embed_tokens.weight",
                    "embed.weight",
                    "pos_embed",
                    "indicator.weight",
                )
            ):
                tensor.normal_(0, 0.5)
            elif (
                isinstance(network, d.Krea2Transformer2DModel)
                and tensor.dim() == 1
                and name.endswith("weight")
            ):
                # Its norms add 1 to their weights.
                tensor.sub_(1)
            elif tensor.numel() > 100_000:
                # Few values pack well.
                tensor.copy_(tensor.sign() * tensor.std())
    pipeline.save_pretrained(OUT / family)
    if family in ["qwen-image", "krea2"]:
        shutil.rmtree(OUT / family / "tokenizer")
        flow.write_qwens_tables(OUT / family / "tokenizer")


def attach(pipeline: Any, family: str) -> Tensors:
    """PEFT's LoRA on every Linear of the transformer, but for most experts, under lorakiln's names."""
    modules = pipeline.transformer.named_modules()
    linears = {n: m for n, m in modules if isinstance(m, torch.nn.Linear) and m.weight.numel() < 100_000}
    linears = {n: m for n, m in linears.items() if ".experts." not in n or ".0.block.ff_i.experts.1" in n}
    linears.pop("text_fusion.projector", None)
    tensors = {
        f"transformer.{name}.lora_{side}.weight": factor * 0.5
        for name, linear in linears.items()
        for side, factor in zip("AB", pair(linear.in_features, linear.out_features), strict=True)
    }
    save(tensors, f"{family}-lora.safetensors")
    pipeline.load_lora_weights(OUT, weight_name=f"{family}-lora.safetensors")
    factors = {}
    for name in linears:
        layer = pipeline.transformer.get_submodule(name)
        assert list(layer.scaling.values()) == [1], name
        for side, (linear,) in [("down", layer.lora_A.values()), ("up", layer.lora_B.values())]:
            factors[f"lycoris_{name.replace('.', '_')}.lora_{side}.weight"] = linear.weight.requires_grad_()
    return factors


def predict(pipeline: Any, family: str, prompt: str, noisy: torch.Tensor, level: float, **more: Any) -> Any:
    """The pipeline chooses what the transformer is told, and it is then told that again with gradients."""
    told: list[Any] = []
    listener = pipeline.transformer.register_forward_pre_hook(
        lambda _, *all: told.append(all), with_kwargs=True
    )
    latents = noisy
    if family in ["klein", "flux2", "flux3", "ernie-image"]:
        latents = torch.pixel_unshuffle(noisy, 2)
    elif family in ["qwen-image", "qwen-image-edit", "qwen-image-2.1", "krea2", "chroma"]:
        latents = pipeline._pack_latents(noisy, *noisy.shape)
    elif family == "anima":
        latents = noisy[:, :, None]
    elif family == "ideogram4":
        latents = einops.rearrange(noisy, "b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2)
    guidance = {"flux2": GUIDANCE, "z-image": 0, "krea2": 0}.get(family, 1)
    if family in ["ernie-image", "ideogram4"]:
        # They take no sigmas.
        more["num_inference_steps"] = 2
        scheduler = pipeline.scheduler
        scheduler.set_timesteps = lambda **_: type(scheduler).set_timesteps(scheduler, sigmas=[level, 0.01])
    else:
        more["sigmas"] = [level, 0.01]
    flow.call(pipeline, family, prompt, guidance, latents=latents, **more)
    listener.remove()

    # Outside training, HiDream's experts pass no gradient.
    routed = [module for module in pipeline.transformer.modules() if hasattr(module, "moe_infer")]
    for module in routed:
        module.train()
    output = pipeline.transformer(*told[0][0], **told[0][1])[0]
    for module in routed:
        module.eval()
    if family == "z-image":
        output = -output[0].movedim(1, 0)
    elif family == "hidream":
        output = -output
    elif family == "anima":
        output = output[:, :, 0]
    elif family == "ernie-image":
        output = torch.pixel_shuffle(output, 2)
    elif family == "qwen-image-2.1":
        output = output[:, -ROWS * COLUMNS :].mT.unflatten(2, (ROWS, COLUMNS))
    elif family == "ideogram4":
        tokens = -output[:, -ROWS * COLUMNS // 4 :]
        output = einops.rearrange(tokens, "b (h w) (p q c) -> b c (h p) (w q)", p=2, q=2, h=ROWS // 2)
    elif family != "sd3":
        output = torch.pixel_shuffle(
            output[:, : noisy[0, 0].numel() // 4].mT.unflatten(2, (ROWS // 2, -1)), 2
        )
    return output, pipeline.scheduler.sigmas[0]


@torch.no_grad()
def encode(pipeline: Any, family: str, path: Path) -> Tensors:
    """The image's latents as the training scripts scale them: their means, and then their deviations."""
    image, vae = pipeline.image_processor.preprocess(Image.open(path)), pipeline.vae
    is_video = "latents_std" in vae.config and vae.config.latents_std is not None
    whole = torch.cat([image, torch.ones_like(image[:, :1])], 1) if family == "qwen-image-2.1" else image
    latents = vae.encode(whole[:, :, None] if is_video else whole).latent_dist
    rows, columns = (side // 8 for side in image.shape[2:])
    means, deviations = (each.reshape(1, -1, rows, columns) for each in [latents.mean, latents.std])
    if is_video:
        centre, spread = (
            torch.tensor(vae.config[key])[:, None, None] for key in ["latents_mean", "latents_std"]
        )
    elif hasattr(vae, "bn"):
        epsilon = 1e-5 if family == "ernie-image" else vae.config.batch_norm_eps
        kept = [vae.bn.running_mean, (vae.bn.running_var + epsilon).sqrt()]
        if family == "ideogram4":
            kept = [each.reshape(4, -1).T.flatten() for each in kept]
        tiled = (each[:, None, None].expand(-1, rows // 2, columns // 2) for each in kept)
        centre, spread = (torch.pixel_shuffle(each, 2) for each in tiled)
    else:
        centre, spread = vae.config.shift_factor, 1 / vae.config.scaling_factor
    return {"picture": image, "encoded": torch.cat([(means - centre) / spread, deviations / spread], 1)}


def write_step(pipeline: Any, family: str, factors: Tensors, **more: Any) -> None:
    step = encode(pipeline, family, EDITED)
    channels = step["encoded"].shape[1] // 2
    step |= {key: torch.randn(2, channels, ROWS, COLUMNS) for key in ["noisy", "noise"]}
    for index, path in enumerate([EDITED, UPRIGHT] if more else []):
        reference = encode(pipeline, family, path)
        step[f"reference{index}"] = reference["encoded"][:, :channels].expand(2, -1, -1, -1)
        step |= {f"seen{index}": reference["picture"]} if family in flow.SEEING else {}
    samples = zip(PROMPTS, step["noisy"].split(1), LEVELS, strict=True)
    outputs, sigmas = zip(*(predict(pipeline, family, *sample, **more) for sample in samples), strict=True)
    step |= {"prediction": torch.cat(outputs), "sigmas": torch.stack(sigmas)}
    step["loss"] = torch.nn.functional.mse_loss(step["prediction"], step["noise"])
    gradients = torch.autograd.grad(step["loss"], list(factors.values()), materialize_grads=True)
    step |= {f"grad.{key}": gradient for key, gradient in zip(factors, gradients, strict=True)}
    save(step, f"{family}-step.safetensors", {"prompts": json.dumps(PROMPTS)})


def write_earlier_edits() -> None:
    """The same weights, as the versions before 2511 use them."""
    folder, family = OUT / "qwen-image-edit", "qwen-image-edit"
    transformer = d.QwenImageTransformer2DModel.from_pretrained(folder / "transformer", zero_cond_t=False)
    for version, kind in [("2509", d.QwenImageEditPlusPipeline), ("first", d.QwenImageEditPipeline)]:
        pipeline = flow.adjusted(kind.from_pretrained(folder, transformer=transformer, dtype=torch.float32))
        image = flow.call(
            pipeline, family, PROMPTS[0], GUIDANCE, num_inference_steps=4, image=Image.open(EDITED)
        )
        image.save(OUT / f"{family}-{version}.png")


def write_family(family: str) -> None:
    torch.manual_seed(flow.FAMILIES.index(family))
    write_model(family)
    pipeline = flow.load(OUT / family)

    def draw(name: str, **more: Any) -> None:
        flow.call(pipeline, family, PROMPTS[0], GUIDANCE, num_inference_steps=4, **more).save(OUT / name)

    if family == "qwen-image-edit":
        draw(f"{family}.png", image=Image.open(EDITED))
        write_earlier_edits()
    else:
        draw(f"{family}.png")
    if family == "ideogram4":
        flow.call(pipeline, family, PROMPTS[0], 7, num_inference_steps=20).save(OUT / "ideogram4-eased.png")
    factors = attach(pipeline, family)
    edited = {"image": [Image.open(EDITED), Image.open(UPRIGHT)]} if family in flow.EDITING else {}
    draw(f"{family}-lora.png", **edited)
    write_step(pipeline, family, factors, **edited)


def write_published() -> None:
    """The config, the names and the shapes of each network, at each published size."""

    def describe(network: Any) -> dict[str, Any]:
        config = network.config.to_dict() if hasattr(network.config, "to_dict") else dict(network.config)
        shapes = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
        return {"config": {key: config[key] for key in config if not key.startswith("_")}, "shapes": shapes}

    with torch.device("meta"):
        sizes = {
            size: {"family": family, "networks": {name: describe(each) for name, each in networks.items()}}
            for size, (family, networks) in flow.published().items()
        }
    packed = gzip.compress(json.dumps(sizes, default=str).encode(), mtime=0)
    (sdxl.ROOT / "src/components/published.json.gz").write_bytes(packed)


def main() -> None:
    torch.set_num_threads(1)
    OUT.mkdir(exist_ok=True)
    Image.open(EDITED).transpose(Image.Transpose.ROTATE_90).save(UPRIGHT)
    for name in sys.argv[1:] or [*flow.FAMILIES, "published"]:
        write_published() if name == "published" else write_family(name)


if __name__ == "__main__":
    main()
