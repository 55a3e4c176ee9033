"""Builds the families after Flux.1: at their published sizes, and tiny ones with tokenizers to match."""

import re
import sys
from pathlib import Path
from typing import Any

import diffusers as d
import tokenizers
import torch
import torchvision.transforms.v2.functional as vision
import transformers as t
from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE

import flux
import sdxl
from modular import INDEX, Modular

FAMILIES = ["klein", "flux2", "z-image", "qwen-image", "hidream", "krea2"]
FAMILIES += [
    "qwen-image-2.1",
    "qwen-image-edit",
    "anima",
    "flux3",
    "chroma",
    "ernie-image",
    "ideogram4",
    "sd3",
]
# Those whose text encoder looks at the references, and all that are tested with some.
SEEING = ["qwen-image-2.1", "qwen-image-edit"]
EDITING = ["flux2", "flux3", *SEEING]
WIDTH, HEIGHT = 64, 48
# The most tokens of a text.
LENGTHS = {"klein": 48, "flux2": 96, "z-image": 48, "qwen-image": 48, "hidream": 24, "krea2": 12}
LENGTHS |= {
    "qwen-image-2.1": 128,
    "qwen-image-edit": 128,
    "anima": 24,
    "flux3": 96,
    "chroma": 24,
    "ernie-image": 128,
    "ideogram4": 128,
    "sd3": 24,
}
QWENS_SHIFTS = {
    "use_dynamic_shifting": True,
    "max_shift": 0.9,
    "max_image_seq_len": 8192,
    "shift_terminal": 0.02,
}
VISION_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# That of Qwen3-VL, for texts.
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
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


def mark_ids(words: Any) -> dict[str, int]:
    names = ["vision_start", "vision_end", "image", "video"]
    marks = zip(names, VISION_MARKS, strict=True)
    return {f"{name}_token_id": words.convert_tokens_to_ids(mark) for name, mark in marks} if words else {}


def qwen_vl(
    sections: list[int], *sizes: int, words: Any = None, **tower: Any
) -> t.Qwen2_5_VLForConditionalGeneration:
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2} | tower
    text, vision = text | decoder(*sizes) | {"rms_norm_eps": 1e-6}, vision | {"out_hidden_size": sizes[0]}
    config = t.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **mark_ids(words))
    return t.Qwen2_5_VLForConditionalGeneration(config)


def qwen3_vl(sections: list[int], *sizes: int, words: Any = None, **tower: Any) -> Any:
    """Only one with a `tower` of its own has a head."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, "mrope_interleaved": True}
    text = decoder(*sizes) | {"rope_parameters": rope, "head_dim": 2 * sum(sections), "rms_norm_eps": 1e-6}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    vision |= {
        "out_hidden_size": sizes[0],
        "num_position_embeddings": 4,
        "deepstack_visual_indexes": [],
    } | tower
    config = t.Qwen3VLConfig(text_config=text, vision_config=vision, **mark_ids(words))
    return t.Qwen3VLForConditionalGeneration(config) if tower else t.Qwen3VLModel(config)


def processor(words: Any, patch_size: int) -> Any:
    """Qwen2.5-VL has patches of 14."""
    sizes = {"patch_size": patch_size, "size": {"shortest_edge": 256, "longest_edge": 1 << 24}}
    if patch_size == 14:
        return t.Qwen2VLProcessor(t.Qwen2VLImageProcessor(**sizes), words, t.Qwen2VLVideoProcessor())
    images = t.Qwen2VLImageProcessor(image_mean=[0.5] * 3, image_std=[0.5] * 3, **sizes)
    return t.Qwen3VLProcessor(images, words, t.Qwen3VLVideoProcessor(), chat_template=TURNS)


def ministral(head_width: int, *sizes: int, **rope: Any) -> t.Mistral3Model:
    text = t.Ministral3Config(head_dim=head_width, pad_token_id=None, **decoder(*sizes))
    text.rope_parameters |= rope
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return t.Mistral3Model(t.Mistral3Config(text_config=text, vision_config=vision | {"patch_size": 2}))


def cosmos(**sizes: Any) -> d.CosmosTransformer3DModel:
    return d.CosmosTransformer3DModel(rope_scale=(1.0, 4.0, 4.0), extra_pos_embed_type=None, **sizes)


def llama(rope: dict[str, Any], *sizes: int) -> t.LlamaForCausalLM:
    settings = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
    return t.LlamaForCausalLM(t.LlamaConfig(rope_parameters=rope, **settings, **decoder(*sizes)))


def clips(sizes: sdxl.Sizes, tokens: int, positions: int = 248) -> dict[str, torch.nn.Module]:
    configs = [sdxl.text_config(sizes, index, tokens) for index in range(2)]
    for config in configs:
        config.max_position_embeddings = positions
    encoders = map(t.CLIPTextModelWithProjection, configs)
    return dict(zip(["text_encoder", "text_encoder_2"], encoders, strict=True))


def sd3(**sizes: Any) -> d.SD3Transformer2DModel:
    width = sizes["num_attention_heads"] * sizes.get("attention_head_dim", 64)
    return d.SD3Transformer2DModel(**{"caption_projection_dim": width, "qk_norm": "rms_norm"} | sizes)


def sd3_vae(vae: d.AutoencoderKL) -> d.AutoencoderKL:
    return d.AutoencoderKL.from_config(vae.config, scaling_factor=1.5305, shift_factor=0.0609)


def published() -> dict[str, tuple[str, dict[str, Any]]]:
    """Each size with its family and its networks. The towers that no family uses stay tiny."""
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
    krea2 = {
        "transformer": d.Krea2Transformer2DModel(),
        "text_encoder": qwen3_vl([24, 20, 20], 2560, 9728, 36, 32, 8, 151936),
        "vae": d.AutoencoderKLQwenImage(),
    }
    of_qwen25 = {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "patch_size": 14,
    }
    of_qwen3 = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
    }
    of_qwen3 |= {"num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]}
    ernies = {"hidden_size": 4096, "num_attention_heads": 32, "num_layers": 36, "ffn_hidden_size": 12288}
    others = {
        "qwen-image-2.1": {
            "transformer": d.QwenImage21Transformer2DModel(),
            "text_encoder": qwen3_vl([24, 20, 20], 4096, 12288, 36, 32, 8, 151936, **of_qwen3),
            "vae": d.AutoencoderKLQwenImage21(),
        },
        "qwen-image-edit": {
            "transformer": d.QwenImageTransformer2DModel(zero_cond_t=True),
            "text_encoder": qwen_vl([16, 24, 24], 3584, 18944, 28, 28, 4, 152064, **of_qwen25),
            "vae": krea2["vae"],
        },
        "anima": {
            "transformer": cosmos(num_attention_heads=16),
            "text_conditioner": d.AnimaTextConditioner(),
            "text_encoder": qwen3(128, 1024, 3072, 28, 16, 8, 151936),
            "vae": krea2["vae"],
        },
        "flux3": {
            "transformer": d.Flux3Transformer2DModel(),
            "text_encoder": krea2["text_encoder"],
            "vae": flux2["vae"],
        },
        "chroma": {
            "transformer": d.ChromaTransformer2DModel(),
            "text_encoder": hidream["text_encoder_3"],
            "vae": vae,
        },
        "ernie-image": {
            "transformer": d.ErnieImageTransformer2DModel(text_in_dim=3072, **ernies),
            "text_encoder": ministral(128, 3072, 9216, 26, 32, 8, 131072),
            "vae": flux2["vae"],
        },
        "ideogram4": {
            "transformer": d.Ideogram4Transformer2DModel(),
            "text_encoder": qwen3_vl([24, 20, 20], 4096, 12288, 36, 32, 8, 151936),
            "vae": flux2["vae"],
        },
    }
    of_sd3 = clips(sdxl.Sizes(), 49408, 77) | {
        "text_encoder_3": hidream["text_encoder_3"],
        "vae": sd3_vae(vae),
    }
    large = sd3(num_layers=38, num_attention_heads=38, pos_embed_max_size=192)
    medium = sd3(
        num_layers=24, num_attention_heads=24, pos_embed_max_size=384, dual_attention_layers=tuple(range(13))
    )
    z_image = {"transformer": d.ZImageTransformer2DModel(), "text_encoder": qwen3_4b, "vae": vae}
    return {
        "klein-4b": klein(5, 20, 24, qwen3_4b),
        "klein-9b": klein(8, 24, 32, qwen3(128, 4096, 12288, 36, 32, 8, 151936)),
        "flux2": ("flux2", flux2),
        "z-image": ("z-image", z_image),
        "qwen-image": ("qwen-image", qwen_image),
        "hidream": ("hidream", hidream),
        "krea2": ("krea2", krea2),
        "sd35-large": ("sd3", of_sd3 | {"transformer": large}),
        "sd35-medium": ("sd3", of_sd3 | {"transformer": medium}),
    } | {family: (family, networks) for family, networks in others.items()}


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
            vae = flux2_vae()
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
            return d.QwenImagePipeline(
                d.FlowMatchEulerDiscreteScheduler(**QWENS_SHIFTS),
                d.AutoencoderKLQwenImage(base_dim=8, dim_mult=[1, 1, 1, 2], num_res_blocks=1),
                qwen_vl([2, 1, 1], 32, 12, 2, 4, 2, len(words)),
                words,
                d.QwenImageTransformer2DModel(**sizes),
            )
        case "krea2":
            write_qwens_tables(folder / "tokenizer")
            words = t.Qwen2Tokenizer.from_pretrained(folder / "tokenizer")
            sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 4}
            sizes |= {"num_key_value_heads": 2, "intermediate_size": 24, "axes_dims_rope": (2, 2, 4)}
            sizes |= {"text_hidden_dim": 24, "text_num_attention_heads": 2, "text_num_key_value_heads": 2}
            return d.Krea2Pipeline(
                d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
                d.AutoencoderKLQwenImage(base_dim=8, dim_mult=[1, 1, 1, 2], num_res_blocks=1),
                qwen3_vl([2, 1, 1], 24, 12, 5, 4, 2, len(words)),
                words,
                d.Krea2Transformer2DModel(num_text_layers=3, text_intermediate_size=12, **sizes),
                text_encoder_select_layers=[1, 2, 4],
            )
        case "qwen-image-2.1" | "qwen-image-edit":
            return tiny_seeing(family, heads)
        case "anima":
            t5s = t5_tokenizer()
            sizes = {
                "source_dim": 8,
                "target_dim": 16,
                "model_dim": 16,
                "num_layers": 2,
                "num_attention_heads": 2,
            }
            return Modular(
                "AnimaModularPipeline",
                scheduler=fixed,
                vae=d.AutoencoderKLQwenImage(base_dim=8, dim_mult=[1, 1, 1, 2], num_res_blocks=1),
                text_encoder=qwen3(8, 8, 12, 2, 2, 1, len(words)).model,
                tokenizer=words,
                t5_tokenizer=t5s,
                text_conditioner=d.AnimaTextConditioner(
                    target_vocab_size=len(t5s), min_sequence_length=32, **sizes
                ),
                transformer=cosmos(
                    num_layers=2,
                    mlp_ratio=2.0,
                    text_embed_dim=16,
                    adaln_lora_dim=8,
                    num_attention_heads=1,
                    attention_head_dim=24,
                ),
            )
        case "flux3":
            words = chat_tokenizer("", marks[:3] + VISION_MARKS, pad_token=marks[0])
            sizes = {
                "num_layers": 2,
                "num_single_layers": 2,
                "axes_dims_rope": (2, 2, 2, 2),
                "mlp_ratio": 1.5,
            }
            sizes |= {"attention_head_dim": 8, "num_attention_heads": 2}
            return Modular(
                "Flux3ModularPipeline",
                scheduler=d.FlowMatchEulerDiscreteScheduler(shift=6.93),
                vae=flux2_vae(),
                text_encoder=qwen3_vl([2, 1, 1], 8, 12, 33, 2, 1, len(words), depth=1),
                tokenizer=processor(words, 2),
                transformer=d.Flux3Transformer2DModel(joint_attention_dim=64, **sizes),
            )
        case "chroma":
            t5s, config = t5_tokenizer(), flux.t5_config(8, 3, 4, 20, 2)
            config.vocab_size = len(t5s)
            sizes = {
                "num_layers": 2,
                "num_single_layers": 2,
                "joint_attention_dim": 8,
                "axes_dims_rope": (4, 6, 6),
            }
            transformer = d.ChromaTransformer2DModel(
                approximator_hidden_dim=24, approximator_layers=2, **sizes, **heads
            )
            return d.ChromaPipeline(fixed, vae, t.T5EncoderModel(config), t5s, transformer)
        case "ernie-image":
            words = with_start_mark(byte_pairs("", ["<s>", "</s>"]))
            # Its four pairs are kept, blended and slowed.
            encoder = ministral(
                8, 8, 12, 3, 2, 1, len(words), rope_theta=100.0, original_max_position_embeddings=300
            )
            sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 24}
            transformer = d.ErnieImageTransformer2DModel(text_in_dim=8, rope_axes_dim=(4, 6, 6), **sizes)
            return d.ErnieImagePipeline(
                transformer, flux2_vae(), encoder, words, d.FlowMatchEulerDiscreteScheduler(shift=4.0)
            )
        case "ideogram4":
            words = chat_tokenizer("", marks[:3], pad_token=marks[0], chat_template=TURNS)
            sizes = {"num_layers": 2, "intermediate_size": 24, "adaln_dim": 12, "llm_features_dim": 13 * 8}
            sizes |= {"mrope_section": (4, 2, 2)} | heads
            both = [d.Ideogram4Transformer2DModel(**sizes) for _ in range(2)]
            encoder = qwen3_vl([2, 1, 1], 8, 12, 36, 2, 1, len(words))
            return d.Ideogram4Pipeline(
                d.FlowMatchEulerDiscreteScheduler(), flux2_vae(), encoder, words, *both
            )
        case "sd3":
            merges, t5s, config = sdxl.clip_merges()[:40], t5_tokenizer(), flux.t5_config(48, 3, 4, 20, 2)
            config.vocab_size = len(t5s)
            sizes = {"num_layers": 2, "dual_attention_layers": (0,), "pos_embed_max_size": 9} | heads
            sizes |= {"joint_attention_dim": 48, "pooled_projection_dim": sum(clip_sizes.text_widths)}
            return d.StableDiffusion3Pipeline(
                transformer=sd3(**sizes),
                scheduler=fixed,
                vae=sd3_vae(vae),
                tokenizer=sdxl.build_tokenizer(merges, sdxl.END),
                tokenizer_2=sdxl.build_tokenizer(merges, "!"),
                text_encoder_3=t.T5EncoderModel(config),
                tokenizer_3=t5s,
                **clips(clip_sizes, len(sdxl.vocabulary(merges)), 77),
            )
    return tiny_hidream(fixed, vae, clip_sizes)


def flux2_vae() -> d.AutoencoderKLFlux2:
    return d.AutoencoderKLFlux2(block_out_channels=(8, 8, 12, 12), norm_num_groups=4, layers_per_block=1)


def t5_tokenizer() -> t.T5Tokenizer:
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz0123456789,'", "\u2581cat"]
    return t.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def with_start_mark(words: tokenizers.Tokenizer) -> t.PreTrainedTokenizerFast:
    start = [("<s>", words.token_to_id("<s>"))]
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=start)
    return t.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")


def tiny_seeing(family: str, heads: dict[str, int]) -> Any:
    marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *VISION_MARKS]
    chat = d.QwenImageEditPipeline(None, None, None, None, None, None).prompt_template_encode
    words = chat_tokenizer(re.sub(r"<\|\w+\|>", "", chat), marks, pad_token=marks[0])
    scheduler = d.FlowMatchEulerDiscreteScheduler(**QWENS_SHIFTS)
    sizes = {"num_layers": 2, "axes_dims_rope": (4, 6, 6)} | heads
    tower = {"depth": 2, "hidden_size": 16}
    if family == "qwen-image-edit":
        tower |= {"patch_size": 14, "fullatt_block_indexes": [1]}
        return d.QwenImageEditPlusPipeline(
            scheduler,
            d.AutoencoderKLQwenImage(base_dim=8, dim_mult=[1, 1, 1, 2], num_res_blocks=1),
            qwen_vl([2, 1, 1], 16, 12, 2, 2, 1, len(words), words=words, **tower),
            words,
            processor(words, 14),
            d.QwenImageTransformer2DModel(joint_attention_dim=16, zero_cond_t=True, **sizes),
        )
    # It halves an image once less than the real one, and so the tower's patches are half as wide.
    levels = {"dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True], "num_res_blocks": 1}
    statistics = {"latents_mean": torch.randn(16).tolist(), "latents_std": (torch.rand(16) + 1).tolist()}
    tower |= {"patch_size": 8, "deepstack_visual_indexes": [0]}
    return d.QwenImage21Pipeline(
        scheduler,
        d.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=4, z_dim=16, **levels, **statistics),
        qwen3_vl([2, 1, 1], 16, 12, 2, 2, 1, len(words), words=words, **tower),
        processor(words, 8),
        d.QwenImage21Transformer2DModel(
            in_channels=16, out_channels=16, context_in_dim=16, mlp_ratio=1, **sizes
        ),
    )


def tiny_hidream(scheduler: Any, vae: Any, clip_sizes: sdxl.Sizes) -> d.HiDreamImagePipeline:
    clip_words = sdxl.build_tokenizer(sdxl.clip_merges()[:40], sdxl.END)
    t5_words, t5_config = t5_tokenizer(), flux.t5_config(8, 3, 4, 20, 2)
    t5_config.vocab_size = len(t5_words)
    words = with_start_mark(byte_pairs("", ["<s>", "</s>"]))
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
        text_encoder_4=llama(rope, 16, 12, 3, 2, 1, len(words)),
        tokenizer_4=words,
        **clips(clip_sizes, len(clip_words)),
    )


def load(folder: Path) -> Any:
    if (folder / INDEX).exists():
        return Modular.from_pretrained(folder)
    return adjusted(d.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32))


def adjusted(pipeline: Any) -> Any:
    """For small images, and without two faults of diffusers."""
    pipeline.set_progress_bar_config(disable=True)
    # Flux.2 would refuse to edit so small an image, and HiDream and Qwen's would enlarge it.
    pipeline.image_processor.check_image_input = lambda image: image
    pipeline.default_sample_size = (WIDTH * HEIGHT + 1) ** 0.5 / 8
    module: Any = sys.modules[type(pipeline).__module__]
    if hasattr(module, "calculate_dimensions"):
        usual = module.__dict__.setdefault("usual_dimensions", module.calculate_dimensions)

        def dimensions(area: int, aspect: float) -> tuple[Any, ...]:
            own = usual(area, aspect)
            sides = (round((WIDTH * HEIGHT * shape) ** 0.5) for shape in [aspect, 1 / aspect])
            return (*sides, *own[2:]) if area == 1024**2 else own

        module.calculate_dimensions = dimensions
    if isinstance(pipeline, d.QwenImage21Pipeline):
        pipeline.vae_scale_factor = 2 ** len(pipeline.vae.config.temperal_downsample)
    if isinstance(pipeline, d.QwenImageEditPipeline | d.QwenImageEditPlusPipeline):
        # Without these, transformers puts an image's tokens in one line.
        def with_kinds(encoder: Any, arguments: Any, told: Any) -> Any:
            return arguments, told | {
                "mm_token_type_ids": (told["input_ids"] == encoder.config.image_token_id).int()
            }

        pipeline.text_encoder.register_forward_pre_hook(with_kinds, with_kwargs=True)

        # Pillow's filter has finer weights, so 0.6% of its values are one level from torchvision's and ours.
        def resized(image: Any, height: int, width: int, **_: Any) -> Any:
            pixels = vision.resize(
                vision.pil_to_tensor(image), [height, width], vision.InterpolationMode.LANCZOS
            )
            return vision.to_pil_image(pixels)

        pipeline.image_processor.resize = resized
    if isinstance(pipeline, d.ChromaPipeline):
        # A mask of floats is added to the scores, and hides nothing.
        of_floats = d.ChromaPipeline._prepare_attention_mask

        def of_booleans(**told: Any) -> Any:
            return None if told["attention_mask"] is None else of_floats(pipeline, **told).bool()

        pipeline._prepare_attention_mask = of_booleans
    return pipeline


def call(pipeline: Any, family: str, prompt: str, guidance: float, **more: Any) -> Any:
    """`guidance` means what `lorakiln sample --cfg` means."""
    scale: dict[str, Any] = {"guidance_scale": guidance}
    if family.startswith("qwen-image"):
        scale = {"true_cfg_scale": guidance} | ({"negative_prompt": ""} if guidance > 1 else {})
    if family == "ideogram4":
        steps = more["num_inference_steps"]
        eased = -(-steps // 16)
        scale = {"guidance_schedule": [guidance] * (steps - eased) + [min(guidance, 3)] * eased}
    settings: dict[str, Any] = {"width": WIDTH, "height": HEIGHT, "max_sequence_length": LENGTHS[family]}
    own = {"qwen-image-2.1": {"use_kv_cache": False, "output_type": "np"}, "ernie-image": {"use_pe": False}}
    if family in own:
        settings = {"width": WIDTH, "height": HEIGHT} | own[family]
    generator = torch.Generator("cpu").manual_seed(7)
    image = pipeline(prompt=prompt, generator=generator, **settings, **scale, **more).images[0]
    if family == "qwen-image-2.1":
        on_white = 1 + image[..., 3:] * (image[..., :3] - 1)
        return pipeline.image_processor.numpy_to_pil(on_white)[0]
    return image
