"""Writes Qwen's built-in vocabulary from the `qwen-agent` package, and the ids of some texts."""

import base64
import gzip
import json
from importlib.metadata import distribution

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

import sdxl
from make_fixtures import FIXTURES, TEXTS

SOURCE = distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARKS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    *(f"<|{n}|>" for n in range(6)),
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
    *(f"<|{n}|>" for n in range(11, 21)),
    "<think>",
    "</think>",
]


def tokenizer(**settings: str) -> transformers.PreTrainedTokenizerFast:
    plain = TikTokenConverter(str(SOURCE), WORD, extra_special_tokens=MARKS).converted()
    plain.normalizer = tokenizers.normalizers.NFC()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token=MARKS[0], **settings)


def main() -> None:
    letters = bytes_to_unicode()
    words = [base64.b64decode(line.split()[0]) for line in SOURCE.read_text().splitlines()]
    text = "".join("".join(letters[byte] for byte in word) + "\n" for word in words)
    (sdxl.ROOT / "src/networks/llm/qwen.txt.gz").write_bytes(gzip.compress(text.encode(), mtime=0))

    own = tokenizer()
    texts = [*TEXTS[:-3], "<|im_start|>user\na cat<|im_end|>\n<think>\n\n</think>\n\n<|endoftext|>"]
    lines = [json.dumps([text, own(text).input_ids], separators=(",", ":")) for text in texts]
    (FIXTURES / "flow/qwen-tokens.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
