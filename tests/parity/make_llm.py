"""Writes fixtures/flow/smollm2.safetensors: what transformers makes of a chat with a real language model."""

import json

import torch
from transformers import AutoModel, PreTrainedTokenizerFast

from make_fixtures import PROMPTS, TEXTS
from make_flow import save

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, DEPTHS = 64, [1, 15, 30]


@torch.no_grad()
def main() -> None:
    tokenizer, model = (
        # AutoTokenizer gives GPT-2's class, which drops the splitting of digits in this tokenizer.json.
        PreTrainedTokenizerFast.from_pretrained(MODEL),
        AutoModel.from_pretrained(MODEL, dtype=torch.float32),
    )

    def chat(text: str, **settings: object) -> dict:
        messages = [{"role": "system", "content": "Draw."}, {"role": "user", "content": text}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **settings)

    ids = [(text, chat(text, truncation=True, max_length=LENGTH)["input_ids"]) for text in TEXTS]
    padded = chat(PROMPTS[1], padding="max_length", max_length=LENGTH, return_tensors="pt")
    hidden = model(**padded, output_hidden_states=True).hidden_states
    layers = {str(depth): hidden[depth].flatten()[::7] for depth in DEPTHS}
    save(layers, "smollm2.safetensors", {"ids": json.dumps(ids), "prompt": PROMPTS[1]})


if __name__ == "__main__":
    main()
