"""Pre-trains the demo's SDXL-shaped model from scratch; writes base.safetensors and pictures/."""

import argparse
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, StableDiffusionXLPipeline
from torch.nn import functional

import scenes

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "tests/parity"))

import sdxl  # noqa: E402

SIZES = sdxl.Sizes(
    unet_widths=(32, 48, 64),
    transformer_depths=(0, 1, 1),
    unet_head_width=16,
    size_embedding_width=8,
    vae_widths=(8, 16, 32),
    layers_per_block=1,
    norm_groups=4,
    text_widths=(16, 32),
    text_layers=(2, 2),
    text_head_width=16,
    latent_scale=0.5,
)
PICTURE_COUNT = 2000
VAE_STEPS, VAE_BATCH, VAE_RATE = 5000, 4, 3e-3
DENOISER_STEPS, DENOISER_BATCH, DENOISER_RATE = 4000, 12, 2e-3
WARMUP_STEPS = 100
CHECKPOINT_STEPS = 250
EMA_DECAY = 0.99
CONDITION_DROPOUT = 0.1


def whole_word_merges(words: tuple[str, ...]) -> list[str]:
    """Each word's merges come after those of the words before, so they cannot split these again."""
    merges: list[str] = []
    for word in words:
        while len(pieces := sdxl.build_tokenizer(merges, sdxl.END).tokenize(word)) > 1:
            merges.append(" ".join(pieces[:2]))
    return merges


def pixels_of(batch: list[scenes.Scene]) -> torch.Tensor:
    return (
        torch.from_numpy(np.stack([np.asarray(scene.picture) for scene in batch])).permute(0, 3, 1, 2) / 127.5
        - 1
    )


def fit(
    model: torch.nn.Module, loss_at: Callable[[int], torch.Tensor], steps: int, rate: float, checkpoint: Path
) -> None:
    """Trains, or resumes from the checkpoint, and leaves the weights' moving average in the model."""
    weights = list(model.parameters())
    average = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.99), fused=True)
    done = 0
    if checkpoint.exists():
        done, model_state, optimizer_state, average, rng_state = torch.load(checkpoint)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
        torch.set_rng_state(rng_state)
    losses = []
    for step in range(done + 1, steps + 1):
        optimizer.param_groups[0]["lr"] = rate * min(step / WARMUP_STEPS, 1, 2 * (1 - step / steps))
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        for mean, weight in zip(average, weights, strict=True):
            mean.lerp_(weight.detach(), 1 - EMA_DECAY)
        losses.append(loss.item())
        if step % CHECKPOINT_STEPS == 0 or step == steps:
            state = (step, model.state_dict(), optimizer.state_dict(), average, torch.get_rng_state())
            torch.save(state, checkpoint)
            print(
                f"{checkpoint.stem} {step}/{steps}: loss {np.mean(losses):.4f}, {time.process_time():.0f} s"
            )
            losses.clear()
    for mean, weight in zip(average, weights, strict=True):
        weight.data.copy_(mean)


def train_vae(vae: AutoencoderKL, checkpoint: Path) -> None:
    rng = random.Random(1)
    pixels = pixels_of([scenes.shape_scene(rng, n % 4 > 0, jitter=0.06) for n in range(PICTURE_COUNT)])

    def loss_at(step: int) -> torch.Tensor:
        batch = pixels[torch.randint(len(pixels), (VAE_BATCH,))]
        # Most steps take halved pictures, at a quarter of the cost. Crops would shift the norms' statistics.
        if step < 0.7 * VAE_STEPS:
            batch = functional.avg_pool2d(batch, 2)
        latents = vae.encode(batch).latent_dist.mean
        # The noise makes the decoder forgive the denoiser's errors.
        decoded = vae.decode(latents + 0.08 * latents.std() * torch.randn_like(latents)).sample
        error = functional.mse_loss(decoded, batch) + 0.2 * functional.l1_loss(decoded, batch)
        return error + 0.01 * latents.mean((0, 2, 3)).square().mean()

    fit(vae, loss_at, VAE_STEPS, VAE_RATE, checkpoint)
    standardise_latents(vae, pixels[:128])


@torch.no_grad()
def standardise_latents(vae: AutoencoderKL, pixels: torch.Tensor) -> None:
    """Folds zero mean, unit variance and a tiny posterior variance into the two 1x1 convolutions."""
    latents = vae.encode(pixels).latent_dist.mean
    mean = latents.mean((0, 2, 3))
    deviation = (latents - mean[:, None, None]).std()
    vae.quant_conv.weight[:4] /= deviation
    vae.quant_conv.bias[:4] = (vae.quant_conv.bias[:4] - mean) / deviation
    vae.quant_conv.weight[4:] = 0
    vae.quant_conv.bias[4:] = -16
    vae.post_quant_conv.bias += vae.post_quant_conv.weight.flatten(1) @ mean
    vae.post_quant_conv.weight *= deviation


def train_denoiser(pipeline: StableDiffusionXLPipeline, checkpoint: Path) -> None:
    """Trains the U-Net and both text encoders together."""
    rng = random.Random(2)
    dataset = [scenes.shape_scene(rng, n % 3 == 0) for n in range(PICTURE_COUNT)]
    with torch.no_grad():
        means = [pipeline.vae.encode(batch).latent_dist.mean for batch in pixels_of(dataset).split(16)]
    latents = torch.cat(means) * SIZES.latent_scale
    time_ids = torch.tensor([[1.0, 1, 0, 0, 1, 1]] * DENOISER_BATCH) * scenes.SIDE

    def loss_at(_: int) -> torch.Tensor:
        chosen = torch.randint(len(dataset), (DENOISER_BATCH,))
        context, pooled = sdxl.encode_prompts(pipeline, [dataset[index].caption for index in chosen])
        kept = torch.rand(DENOISER_BATCH, 1) >= CONDITION_DROPOUT
        # One timestep from each stretch of the schedule steadies a small batch.
        fractions = (torch.arange(DENOISER_BATCH) + torch.rand(DENOISER_BATCH)) / DENOISER_BATCH
        timesteps = (fractions * 1000).long().clamp(max=999)
        signal = pipeline.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        noise = torch.randn(DENOISER_BATCH, *latents.shape[1:])
        prediction = pipeline.unet(
            signal.sqrt() * latents[chosen] + (1 - signal).sqrt() * noise,
            timesteps,
            context * kept[:, None],
            added_cond_kwargs={"text_embeds": pooled * kept, "time_ids": time_ids},
        ).sample
        # The prompt matters at high noise, where the plain loss is nearly zero.
        return ((prediction - noise).square() / signal.clamp(min=0.04)).mean()

    networks = torch.nn.ModuleList([pipeline.unet, pipeline.text_encoder, pipeline.text_encoder_2])
    fit(networks, loss_at, DENOISER_STEPS, DENOISER_RATE, checkpoint)


def write_pictures(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for number, scene in enumerate(scenes.concept_scenes(), 1):
        path = folder / f"{scenes.CONCEPT}-{number}.png"
        scene.picture.save(path, optimize=True)
        path.with_suffix(".txt").write_text(scene.caption + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, help="folder for checkpoints; a run resumes from them")
    checkpoints = parser.parse_args().checkpoints
    checkpoints.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)

    merges = whole_word_merges(scenes.WORDS)
    pipeline = sdxl.build_pipeline(SIZES, merges)
    train_vae(pipeline.vae, checkpoints / "vae.pt")
    train_denoiser(pipeline, checkpoints / "denoiser.pt")
    sdxl.export_single_file(pipeline, SIZES, merges, HERE / "base.safetensors")
    write_pictures(HERE / "pictures")


if __name__ == "__main__":
    main()
