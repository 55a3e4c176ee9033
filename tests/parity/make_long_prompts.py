"""Writes fixtures/long-prompts.safetensors: kohya's text conditions at a max_token_length of 225."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

import kohya_source
import make_fixtures
import make_sd15
from make_fixtures import FIXTURES

MAX_TOKEN_LENGTH = 225
PROMPTS = [
    "a photo of a cat",
    "two red foxes, asleep in the snow at 5 o'clock, under a tall pine tree beside a frozen lake, "
    "soft morning light, long blue shadows, a small wooden house far away with smoke over its roof, "
    "tracks of a hare on the ice",
]


def strategies(checkout: Path, family: str) -> tuple[type, type]:
    names = ["TokenizeStrategy", "TextEncodingStrategy"]
    bases = kohya_source.lift(checkout / "library/strategy_base.py", names, torch=torch, re=re)
    path = checkout / f"library/strategy_{family.lower()}.py"
    classes = kohya_source.lift(path, [family + name for name in names], torch=torch, **vars(bases))
    return tuple(vars(classes).values())


def tokenizing(strategy: type, **tokenizers: object) -> object:
    # The constructor would download the full-size tokenizers.
    instance = object.__new__(strategy)
    vars(instance).update(tokenizers, max_length=MAX_TOKEN_LENGTH + 2)
    return instance


class TwelveLayers:
    """kohya takes the first encoder's penultimate state by its index in the full-size model."""

    device = "cpu"

    def __init__(self, encoder: torch.nn.Module) -> None:
        self.encoder = encoder

    def __call__(self, ids: torch.Tensor, **options: bool) -> dict:
        return {"hidden_states": {11: self.encoder(ids, **options).hidden_states[-2]}}


def sdxl_conditions(checkout: Path) -> dict[str, torch.Tensor]:
    pipeline = make_fixtures.load_pipeline()
    tokenize, encode = strategies(checkout, "Sdxl")
    tokenizer = tokenizing(tokenize, tokenizer1=pipeline.tokenizer, tokenizer2=pipeline.tokenizer_2)
    encoders = [TwelveLayers(pipeline.text_encoder), pipeline.text_encoder_2]
    first, second, pooled = encode().encode_tokens(tokenizer, encoders, tokenizer.tokenize(PROMPTS))
    return {"sdxl.context": torch.cat([first, second], dim=-1), "sdxl.pooled": pooled}


def sd15_conditions(checkout: Path) -> dict[str, torch.Tensor]:
    pipeline = make_sd15.load_pipeline()
    # The long prompt fills the first chunk and part of the second, and leaves the third empty.
    assert 90 < len(pipeline.tokenizer.tokenize(PROMPTS[1])) < 120
    tokenize, encode = strategies(checkout, "Sd")
    tokenizer = tokenizing(tokenize, tokenizer=pipeline.tokenizer)
    (context,) = encode().encode_tokens(tokenizer, [pipeline.text_encoder], tokenizer.tokenize(PROMPTS))
    return {"sd15.context": context}


@torch.no_grad()
def main() -> None:
    checkout = kohya_source.checkout_argument(__doc__)
    torch.set_num_threads(1)
    tensors = {n: t.contiguous() for n, t in (sdxl_conditions(checkout) | sd15_conditions(checkout)).items()}
    save_file(tensors, FIXTURES / "long-prompts.safetensors", {"prompts": json.dumps(PROMPTS)})


if __name__ == "__main__":
    main()
