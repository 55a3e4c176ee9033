"""Builds the families after Flux.1: at their published sizes, and tiny ones with tokenizers to match."""

from pathlib import Path
from typing import Any

import diffusers as d
import tokenizers
import torch
import transformers as t
from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE

import flux
import sdxl

FAMILIES = ["klein", "flux2", "z-image", "qwen-image", "hidream"]
WIDTH, HEIGHT = 64, 48
# The most tokens of a text.
LENGTHS = {"klein": 48, "flux2": 96, "z-image": 48, "qwen-image": 48, "hidream": 24}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
MISTRALS = (
    "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT]"
    "[INST]{{ messages[1].content[0].text }}[/INST]"
)
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def decoder(width: int, hidden: int, layers: int, heads: int, shared: int, tokens: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "vocab_size": tokens,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


def qwen3(head_width: int, *sizes: int) -> t.Qwen3ForCausalLM:
    rope = {"rope_type": "default", "rope_theta": 1e6}
    return t.Qwen3ForCausalLM(t.Qwen3Config(head_dim=head_width, rope_parameters=rope, **decoder(*sizes)))


def mistral(head_width: int, *sizes: int) -> t.Mistral3ForConditionalGeneration:
    text = {"model_type": "mistral", "head_dim": head_width, "sliding_window": None, "rms_norm_eps": 1e-5}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e9}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = t.Mistral3Config(text_config=text | decoder(*sizes), vision_config=vision | {"patch_size": 2})
    return t.Mistral3ForConditionalGeneration(config)


def qwen_vl(sections: list[int], *sizes: int) -> t.Qwen2_5_VLForConditionalGeneration:
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    text, vision = text | decoder(*sizes) | {"rms_norm_eps": 1e-6}, vision | {"out_hidden_size": sizes[0]}
    return t.Qwen2_5_VLForConditionalGeneration(t.Qwen2_5_VLConfig(text_config=text, vision_config=vision))


def llama(rope: dict[str, Any], *sizes: int) -> t.LlamaForCausalLM:
    settings = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
    return t.LlamaForCausalLM(t.LlamaConfig(rope_parameters=rope, **settings, **decoder(*sizes)))


def clips(sizes: sdxl.Sizes, tokens: int) -> dict[str, torch.nn.Module]:
    configs = [sdxl.text_config(sizes, index, tokens) for index in range(2)]
    for config in configs:
        config.max_position_embeddings = 248
    encoders = map(t.CLIPTextModelWithProjection, configs)
    return dict(zip(["text_encoder", "text_encoder_2"], encoders, strict=True))


def published() -> dict[str, tuple[str, dict[str, Any]]]:
    """Each size with its family and its networks. The halves of text encoders that see images stay tiny."""
    qwen3_4b, vae = qwen3(128, 2560, 9728, 36, 32, 8, 151936), flux.build_vae((128, 256, 512, 512), 32, 2)

    def klein(double: int, single: int, heads: int, text_encoder: Any) -> tuple[str, dict[str, Any]]:
        sizes = {"num_layers": double, "num_single_layers": single, "num_attention_heads": heads}
        sizes |= {"joint_attention_dim": 3 * text_encoder.config.hidden_size, "guidance_embeds": False}
        networks = {"transformer": d.Flux2Transformer2DModel(**sizes), "text_encoder": text_encoder}
        return "klein", networks | {"vae": d.AutoencoderKLFlux2()}

    flux2 = {
        "transformer": d.Flux2Transformer2DModel(),
        "text_encoder": mistral(128, 5120, 32768, 40, 32, 8, 131072),
        "vae": d.AutoencoderKLFlux2(),
    }
    qwen_image = {
        "transformer": d.QwenImageTransformer2DModel(),
        "text_encoder": qwen_vl([16, 24, 24], 3584, 18944, 28, 28, 4, 152064),
        "vae": d.AutoencoderKLQwenImage(),
    }
    hidream = clips(sdxl.Sizes(), 49408) | {
        "transformer": d.HiDreamImageTransformer2DModel(
            patch_size=2,
            in_channels=16,
            caption_channels=[4096, 4096],
            axes_dims_rope=(64, 32, 32),
            llama_layers=[*range(32), *[31] * 16],
        ),
        "text_encoder_3": t.T5EncoderModel(flux.t5_config(4096, 64, 64, 10240, 24)),
        "text_encoder_4": llama(LLAMA3, 4096, 14336, 32, 32, 8, 128256),
        "vae": vae,
    }
    z_image = {"transformer": d.ZImageTransformer2DModel(), "text_encoder": qwen3_4b, "vae": vae}
    return {
        "klein-4b": klein(5, 20, 24, qwen3_4b),
        "klein-9b": klein(8, 24, 32, qwen3(128, 4096, 12288, 36, 32, 8, 151936)),
        "flux2": ("flux2", flux2),
        "z-image": ("z-image", z_image),
        "qwen-image": ("qwen-image", qwen_image),
        "hidream": ("hidream", hidream),
    }


def byte_pairs(text: str, marks: list[str]) -> tokenizers.Tokenizer:
    """Knows every byte, and the words of `text`."""
    plain = tokenizers.Tokenizer(tokenizers.models.BPE())
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    plain.train_from_iterator([f"{text} system\nuser\nassistant\na photo of a cat, two red foxes"], trainer)
    plain.add_special_tokens(marks)
    return plain


def chat_tokenizer(text: str, marks: list[str], **settings: Any) -> t.PreTrainedTokenizerFast:
    return t.PreTrainedTokenizerFast(tokenizer_object=byte_pairs(text, marks), **settings)


def write_qwens_tables(folder: Path) -> None:
    """As Qwen-Image is published: with no tokenizer.json."""
    text = d.QwenImagePipeline(None, None, None, None, None).prompt_template_encode
    folder.mkdir(parents=True, exist_ok=True)
    plain = byte_pairs(text.replace("<|im_start|>", "").replace("<|im_end|>", ""), [])
    plain.model.save(str(folder))
    marks = enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], plain.get_vocab_size())
    added = ", ".join(f'"{id}": {{"content": "{mark}", "special": true}}' for id, mark in marks)
    config = f'{{"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {{{added}}}}}\n'
    (folder / "tokenizer_config.json").write_text(config)


def tiny(family: str, folder: Path, clip_sizes: sdxl.Sizes) -> Any:
    """A pipeline with every kind of layer, and with more than one block of each kind."""
    heads = {"attention_head_dim": 16, "num_attention_heads": 2}
    by_size = d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    fixed, vae = d.FlowMatchEulerDiscreteScheduler(shift=3.0), flux.build_vae((8, 8, 12, 12), 4, 1)
    marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    words = chat_tokenizer("", marks, pad_token=marks[0], chat_template=CHATML)
    match family:
        case "klein" | "flux2":
            vae = d.AutoencoderKLFlux2(
                block_out_channels=(8, 8, 12, 12), norm_num_groups=4, layers_per_block=1
            )
            sizes = {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (4, 4, 4, 4)} | heads
            sizes |= {"joint_attention_dim": 24, "guidance_embeds": family == "flux2"}
            transformer = d.Flux2Transformer2DModel(**sizes)
            if family == "klein":
                encoder = qwen3(8, 8, 12, 28, 2, 1, len(words))
                return d.Flux2KleinPipeline(by_size, vae, encoder, words, transformer)
            marks = ["<s>", "<pad>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"]
            settings = {"pad_token": "<pad>", "padding_side": "left", "chat_template": MISTRALS}
            words = chat_tokenizer(SYSTEM_MESSAGE, marks, **settings)
            return d.Flux2Pipeline(by_size, vae, mistral(8, 8, 12, 31, 2, 1, len(words)), words, transformer)
        case "z-image":
            sizes = {"dim": 24, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
            transformer = d.ZImageTransformer2DModel(cap_feat_dim=8, axes_dims=[4, 4, 4], **sizes)
            return d.ZImagePipeline(fixed, vae, qwen3(8, 8, 12, 3, 4, 2, len(words)), words, transformer)
        case "qwen-image":
            write_qwens_tables(folder / "tokenizer")
            words = t.Qwen2Tokenizer.from_pretrained(folder / "tokenizer")
            sizes = {"num_layers": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6)} | heads
            shifts = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
            return d.QwenImagePipeline(
                d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
                d.AutoencoderKLQwenImage(base_dim=8, dim_mult=[1, 1, 1, 2], num_res_blocks=1),
                qwen_vl([2, 1, 1], 32, 12, 2, 4, 2, len(words)),
                words,
                d.QwenImageTransformer2DModel(**sizes),
            )
    return tiny_hidream(fixed, vae, clip_sizes)


def tiny_hidream(scheduler: Any, vae: Any, clip_sizes: sdxl.Sizes) -> d.HiDreamImagePipeline:
    clip_words = sdxl.build_tokenizer(sdxl.clip_merges()[:40], sdxl.END)
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz0123456789,'", "\u2581cat"]
    t5_words = t.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    t5_config = flux.t5_config(8, 3, 4, 20, 2)
    t5_config.vocab_size = len(pieces)
    words = byte_pairs("", ["<s>", "</s>"])
    start = [("<s>", words.token_to_id("<s>"))]
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=start)
    # Its four pairs are kept, blended and slowed.
    rope = LLAMA3 | {"rope_theta": 100.0, "original_max_position_embeddings": 40}
    transformer = d.HiDreamImageTransformer2DModel(
        patch_size=2,
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        caption_channels=[8, 16],
        text_emb_dim=sum(clip_sizes.text_widths),
        axes_dims_rope=(4, 2, 2),
        max_resolution=(HEIGHT // 8, WIDTH // 8),
        llama_layers=[0, 1, 2, 2],
    )
    return d.HiDreamImagePipeline(
        scheduler=scheduler,
        vae=vae,
        transformer=transformer,
        tokenizer=clip_words,
        tokenizer_2=clip_words,
        text_encoder_3=t.T5EncoderModel(t5_config),
        tokenizer_3=t5_words,
        text_encoder_4=llama(rope, 16, 12, 3, 2, 1, words.get_vocab_size()),
        tokenizer_4=t.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>"),
        **clips(clip_sizes, len(clip_words)),
    )


def load(folder: Path) -> Any:
    pipeline = d.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    # Flux.2 would refuse to edit so small an image, and HiDream would enlarge it.
    pipeline.image_processor.check_image_input = lambda image: image
    pipeline.default_sample_size = (WIDTH * HEIGHT + 1) ** 0.5 / 8
    return pipeline


def call(pipeline: Any, family: str, prompt: str, guidance: float, **more: Any) -> Any:
    """`guidance` means what `lorakiln sample --cfg` means."""
    scale = {"guidance_scale": guidance}
    if family == "qwen-image":
        scale = {"true_cfg_scale": guidance} | ({"negative_prompt": ""} if guidance > 1 else {})
    settings = {"width": WIDTH, "height": HEIGHT, "max_sequence_length": LENGTHS[family]}
    generator = torch.Generator("cpu").manual_seed(7)
    return pipeline(prompt=prompt, generator=generator, **settings, **scale, **more).images[0]
