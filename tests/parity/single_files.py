"""Small models with the published figures, such as heads of 128, and their tensors' names in single files."""

import base64
import copy
import gzip
import json
import re
from typing import Any

import diffusers as d
import tokenizers
import torch
import transformers as t
from diffusers.loaders import single_file_utils as converters
from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
from transformers.convert_slow_tokenizer import bytes_to_unicode

import flow
import flux
import make_qwen_tokens
import sdxl
from containers import Tensors
from make_fixtures import FIXTURES
from modular import Modular

TEXT_WIDTH = 32
HEADS = {"attention_head_dim": 128, "num_attention_heads": 1}
MISTRALS_MARKS = ["<unk>", "<s>", "<pad>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"]


@torch.no_grad()
def randomise(network: torch.nn.Module) -> Any:
    """Rows repeat, and so do a language model's layers, so that files pack well. Every value is a bf16."""
    first = {}
    for name, tensor in network.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith(("gamma", "running_var")) or tensor.dim() == 1 and name.endswith("weight"):
            values = torch.rand(7)[torch.arange(len(tensor)) % 7] * 0.6 + 0.7
            values = values.reshape(-1, *[1] * (tensor.dim() - 1))
            # Its norms add 1 to their weights.
            values -= int(isinstance(network, d.Krea2Transformer2DModel))
        elif tensor.dim() == 1:
            values = torch.randn(7)[torch.arange(len(tensor)) % 7] * 0.1
        else:
            is_table = (
                "embed_tokens" in name
                or "embedding.weight" in name
                or name in ["shared.weight", "embed.weight"]
            )
            period = 31 if is_table else 7
            spread = 0.25 if is_table else tensor[0].numel() ** -0.5 / 2
            values = (
                torch.randint(-3, 4, (period, *tensor.shape[1:]))[torch.arange(len(tensor)) % period] * spread
            )
        alike = re.sub(r"(model\.layers|visual\.blocks)\.(\d+)", lambda at: f"{at[1]}{int(at[2]) % 2}", name)
        tensor.copy_(first.setdefault(alike, values.bfloat16()))
    return network.eval()


def byte_pairs(marks: list[str]) -> tokenizers.Tokenizer:
    """With Llama 3's rule for words, and with its marks first."""
    word = tokenizers.Regex(make_qwen_tokens.WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
    steps = tokenizers.pre_tokenizers
    plain = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    plain.pre_tokenizer = steps.Sequence(
        [steps.Split(word, "isolated"), steps.ByteLevel(False, use_regex=False)]
    )
    settings = {
        "initial_alphabet": steps.ByteLevel.alphabet(),
        "special_tokens": marks,
        "show_progress": False,
    }
    plain.train_from_iterator(
        [SYSTEM_MESSAGE, "a photo of a cat"], tokenizers.trainers.BpeTrainer(**settings)
    )
    return plain


def tekken(words: Any) -> torch.Tensor:
    """The tokenizer in the form of Mistral's tekken.json."""
    tokens = sorted(words.get_vocab(), key=words.get_vocab().get)
    marks, own = tokens[: len(MISTRALS_MARKS)], tokens[len(MISTRALS_MARKS) :]
    bytes_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    encoded = [base64.b64encode(bytes(map(bytes_of.get, token))).decode() for token in own]
    file = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": len(marks)},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate([*encoded, "enp6"])],
        "special_tokens": [{"rank": rank, "token_str": mark} for rank, mark in enumerate(marks)],
    }
    return torch.tensor(list(json.dumps(file).encode()), dtype=torch.uint8)


def t5_tokenizer() -> t.PreTrainedTokenizerFast:
    file = gzip.decompress((sdxl.ROOT / "src/networks/t5/tokenizer.json.gz").read_bytes())
    return t.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(file.decode()), pad_token="<pad>"
    )


def build(family: str) -> Any:
    scheduler = d.FlowMatchEulerDiscreteScheduler
    flux_vae = d.AutoencoderKL.from_pretrained(FIXTURES / "flux/dev/vae", torch_dtype=torch.float32)
    qwens = make_qwen_tokens.tokenizer(chat_template=flow.CHATML)
    match family:
        case "z-image":
            sizes = {"dim": 128, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 1, "n_kv_heads": 1}
            transformer = d.ZImageTransformer2DModel(cap_feat_dim=TEXT_WIDTH, **sizes)
            # At this width its own would be no multiple of 4.
            for block in [*transformer.noise_refiner, *transformer.context_refiner, *transformer.layers]:
                block.feed_forward = type(block.feed_forward)(128, 256)
            encoder = randomise(flow.qwen3(128, TEXT_WIDTH, 256, 3, 2, 1, 151936))
            return d.ZImagePipeline(scheduler(shift=6.0), flux_vae, encoder, qwens, randomise(transformer))
        case "qwen-image":
            return d.QwenImagePipeline(
                scheduler(**flow.QWENS_SHIFTS),
                randomise(d.AutoencoderKLQwenImage(base_dim=8)),
                randomise(flow.qwen_vl([16, 24, 24], 128, 32, 2, 1, 1, 152064)),
                qwens,
                randomise(d.QwenImageTransformer2DModel(num_layers=1, joint_attention_dim=128, **HEADS)),
            )
        case "krea2":
            sizes = {
                "num_layers": 1,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "intermediate_size": 32,
            }
            sizes |= {
                "text_hidden_dim": TEXT_WIDTH,
                "text_num_attention_heads": 1,
                "text_num_key_value_heads": 1,
            }
            return d.Krea2Pipeline(
                scheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
                randomise(d.AutoencoderKLQwenImage(base_dim=8)),
                randomise(flow.qwen3_vl([24, 20, 20], TEXT_WIDTH, 32, 36, 1, 1, 151936)),
                qwens,
                randomise(d.Krea2Transformer2DModel(text_intermediate_size=32, **sizes)),
            )
        case "qwen-image-2.1":
            tower = {
                "depth": 25,
                "hidden_size": 64,
                "num_heads": 16,
                "patch_size": 16,
                "deepstack_visual_indexes": [8, 16, 24],
            }
            return d.QwenImage21Pipeline(
                scheduler(**flow.QWENS_SHIFTS),
                randomise(d.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=4)),
                randomise(
                    flow.qwen3_vl([24, 20, 20], TEXT_WIDTH, 32, 36, 1, 1, 151936, words=qwens, **tower)
                ),
                flow.processor(qwens, 16),
                randomise(d.QwenImage21Transformer2DModel(num_layers=1, context_in_dim=TEXT_WIDTH, **HEADS)),
            )
        case "qwen-image-edit":
            tower = {"depth": 8, "hidden_size": 64, "num_heads": 16, "patch_size": 14}
            return d.QwenImageEditPlusPipeline(
                scheduler(**flow.QWENS_SHIFTS),
                randomise(d.AutoencoderKLQwenImage(base_dim=8)),
                randomise(flow.qwen_vl([16, 24, 24], 128, 32, 2, 1, 1, 152064, words=qwens, **tower)),
                qwens,
                flow.processor(qwens, 14),
                randomise(d.QwenImageTransformer2DModel(num_layers=1, joint_attention_dim=128, **HEADS)),
            )
        case "anima":
            sizes = {
                "source_dim": TEXT_WIDTH,
                "target_dim": 32,
                "model_dim": 32,
                "num_layers": 1,
                "num_attention_heads": 1,
            }
            return Modular(
                "AnimaModularPipeline",
                scheduler=scheduler(shift=3.0),
                vae=randomise(d.AutoencoderKLQwenImage(base_dim=8)),
                text_encoder=randomise(flow.qwen3(128, TEXT_WIDTH, 32, 2, 1, 1, 151936)).model,
                tokenizer=qwens,
                t5_tokenizer=t5_tokenizer(),
                text_conditioner=randomise(d.AnimaTextConditioner(**sizes)),
                transformer=randomise(
                    flow.cosmos(num_layers=1, text_embed_dim=32, adaln_lora_dim=32, **HEADS)
                ),
            )
        case "flux3":
            sizes = {
                "num_layers": 1,
                "num_single_layers": 1,
                "joint_attention_dim": 8 * TEXT_WIDTH,
                "mlp_ratio": 1.0,
            }
            return Modular(
                "Flux3DistilledModularPipeline",
                scheduler=scheduler(shift=6.93),
                vae=randomise(flow.flux2_vae()),
                text_encoder=randomise(
                    flow.qwen3_vl([24, 20, 20], TEXT_WIDTH, 32, 36, 1, 1, 151936, depth=1)
                ),
                tokenizer=flow.processor(qwens, 2),
                transformer=randomise(d.Flux3Transformer2DModel(flow_map=True, **sizes, **HEADS)),
            )
        case "chroma":
            sizes = {
                "num_layers": 1,
                "num_single_layers": 1,
                "joint_attention_dim": 32,
                "approximator_hidden_dim": 32,
            }
            encoder = randomise(t.T5EncoderModel(flux.t5_config(32, 2, 16, 32, 2)))
            transformer = randomise(d.ChromaTransformer2DModel(**sizes, **HEADS))
            return d.ChromaPipeline(scheduler(shift=3.0), flux_vae, encoder, t5_tokenizer(), transformer)
        case "ernie-image":
            words = flow.with_start_mark(byte_pairs(MISTRALS_MARKS))
            words.bos_token, words.eos_token = "<s>", None
            sizes = {"hidden_size": 128, "num_attention_heads": 1, "num_layers": 1, "ffn_hidden_size": 256}
            return d.ErnieImagePipeline(
                randomise(d.ErnieImageTransformer2DModel(text_in_dim=TEXT_WIDTH, **sizes)),
                randomise(flow.flux2_vae()),
                randomise(flow.ministral(128, TEXT_WIDTH, 32, 3, 1, 1, len(words))),
                words,
                scheduler(shift=4.0),
            )
        case "ideogram4":
            sizes = {"num_layers": 1, "num_attention_heads": 1, "intermediate_size": 32, "adaln_dim": 32}
            both = [
                d.Ideogram4Transformer2DModel(llm_features_dim=13 * TEXT_WIDTH, **sizes) for _ in range(2)
            ]
            return d.Ideogram4Pipeline(
                scheduler(),
                randomise(flow.flux2_vae()),
                randomise(flow.qwen3_vl([24, 20, 20], TEXT_WIDTH, 32, 36, 1, 1, 151936)),
                make_qwen_tokens.tokenizer(chat_template=flow.TURNS),
                *map(randomise, both),
            )
        case "sd3":
            return build_sd3(scheduler(shift=3.0), flux_vae)
        case "hidream":
            return build_hidream(scheduler(shift=3.0), flux_vae)
    vae = flow.flux2_vae()
    sizes = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 3 * TEXT_WIDTH} | HEADS
    transformer = randomise(d.Flux2Transformer2DModel(guidance_embeds=family == "flux2", **sizes))
    parts = [scheduler(use_dynamic_shifting=True), randomise(vae)]
    if family == "klein":
        encoder = randomise(flow.qwen3(128, TEXT_WIDTH, 32, 28, 1, 1, 151936))
        return d.Flux2KleinPipeline(*parts, encoder, qwens, transformer)
    settings = {"pad_token": "<pad>", "padding_side": "left", "chat_template": flow.MISTRALS}
    words = t.PreTrainedTokenizerFast(
        tokenizer_object=byte_pairs(MISTRALS_MARKS), bos_token="<s>", **settings
    )
    encoder = randomise(flow.mistral(128, TEXT_WIDTH, 32, 31, 1, 1, len(words)))
    return d.Flux2Pipeline(*parts, encoder, words, transformer)


def build_hidream(scheduler: Any, vae: Any) -> d.HiDreamImagePipeline:
    clip_words = sdxl.build_tokenizer(sdxl.clip_merges(), sdxl.END)
    words = byte_pairs(["<s>", "</s>"])
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    sizes = {"patch_size": 2, "in_channels": 16, "num_layers": 1, "num_single_layers": 2} | HEADS
    sizes |= {"caption_channels": [32, 128], "text_emb_dim": 192, "axes_dims_rope": (64, 32, 32)}
    clips = flow.clips(sdxl.Sizes(text_widths=(64, 128), text_layers=(1, 1)), len(clip_words))
    return d.HiDreamImagePipeline(
        scheduler=scheduler,
        vae=vae,
        transformer=randomise(d.HiDreamImageTransformer2DModel(llama_layers=[0, 1, 1], **sizes)),
        tokenizer=clip_words,
        tokenizer_2=clip_words,
        text_encoder_3=randomise(t.T5EncoderModel(flux.t5_config(32, 2, 16, 32, 2))),
        tokenizer_3=t5_tokenizer(),
        text_encoder_4=randomise(flow.llama(flow.LLAMA3, 128, 32, 2, 1, 1, words.get_vocab_size())),
        tokenizer_4=t.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>"),
        **{name: randomise(clip) for name, clip in clips.items()},
    )


def build_sd3(scheduler: Any, flux_vae: Any) -> d.StableDiffusion3Pipeline:
    """SD 3 itself, which has no norms of queries and keys; but with 3.5's second attention."""
    merges, vae = sdxl.clip_merges(), flow.sd3_vae(flux_vae)
    vae.load_state_dict(flux_vae.state_dict())
    sizes = {"num_layers": 2, "num_attention_heads": 2, "dual_attention_layers": (0,), "qk_norm": None}
    sizes |= {"joint_attention_dim": 128, "pooled_projection_dim": 128, "pos_embed_max_size": 8}
    clips = flow.clips(sdxl.Sizes(text_widths=(64, 64), text_layers=(2, 2)), 49408, 77)
    return d.StableDiffusion3Pipeline(
        transformer=randomise(flow.sd3(**sizes)),
        scheduler=scheduler,
        vae=vae,
        tokenizer=sdxl.build_tokenizer(merges, sdxl.END),
        tokenizer_2=sdxl.build_tokenizer(merges, "!"),
        text_encoder_3=randomise(t.T5EncoderModel(flux.t5_config(128, 2, 16, 32, 2))),
        tokenizer_3=t5_tokenizer(),
        **{name: randomise(clip) for name, clip in clips.items()},
    )


def rename(tensors: Tensors, rules: list[tuple[str, Any]]) -> Tensors:
    """Tensors that get one name are stacked, in their order."""
    stacks: dict[str, list[torch.Tensor]] = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        stacks.setdefault(name, []).append(tensor)
    return {name: torch.cat(stack) if len(stack) > 1 else stack[0] for name, stack in stacks.items()}


Z_IMAGE = [
    (r"to_[qkv]\.", "qkv."),
    (r"to_out\.0", "out"),
    (r"norm_([qk])\.", r"\1_norm."),
    (r"all_(\w+)\.2-1", r"\1"),
]
FLUX2 = [
    (r"^x_embedder", "img_in"),
    (r"^context_embedder", "txt_in"),
    (r"^proj_out", "final_layer.linear"),
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    (r"(modulation\w*)\.linear", r"\1.lin"),
    (r"time_guidance_embed\.timestep_embedder", "time_in"),
    (r"time_guidance_embed\.guidance_embedder", "guidance_in"),
    (r"linear_1", "in_layer"),
    (r"linear_2", "out_layer"),
    (r"^single_transformer_blocks\.(\d+)\.attn", r"single_blocks.\1"),
    (r"to_qkv_mlp_proj", "linear1"),
    (r"(\d)\.to_out", r"\1.linear2"),
    (r"^transformer_blocks", "double_blocks"),
    (r"attn\.add_[qkv]_proj", "txt_attn.qkv"),
    (r"attn\.to_add_out", "txt_attn.proj"),
    (r"attn\.norm_added_", "txt_attn.norm_"),
    (r"\.attn\.to_[qkv]\.", ".img_attn.qkv."),
    (r"\.attn\.to_out\.0", ".img_attn.proj"),
    (r"\.attn\.", ".img_attn."),
    (r"norm_q\.weight", "norm.query_norm.scale"),
    (r"norm_k\.weight", "norm.key_norm.scale"),
    (r"ff_context\.", "txt_mlp."),
    (r"\.ff\.", ".img_mlp."),
    (r"linear_in", "0"),
    (r"linear_out", "2"),
]
KREA2 = [
    (r"^img_in", "first"),
    (r"^time_embed\.linear_(\d)", lambda match: f"tmlp.{2 * int(match[1]) - 2}"),
    (r"^time_mod_proj", "tproj.1"),
    (r"^txt_in\.norm\.weight", "txtmlp.0.scale"),
    (r"^txt_in\.linear_(\d)", lambda match: f"txtmlp.{2 * int(match[1]) - 1}"),
    (r"^text_fusion", "txtfusion"),
    (r"^transformer_blocks", "blocks"),
    (r"^final_layer\.scale_shift_table", "last.modulation.lin"),
    (r"^final_layer\.norm\.weight", "last.norm.scale"),
    (r"^final_layer", "last"),
    (r"to_([qkv])\.", r"w\1."),
    (r"to_out\.0", "wo"),
    (r"to_gate", "gate"),
    (r"norm_([qk])\.weight", r"qknorm.\1norm.scale"),
    (r"\.ff\.", ".mlp."),
    (r"norm1\.weight", "prenorm.scale"),
    (r"norm2\.weight", "postnorm.scale"),
    (r"scale_shift_table", "mod.lin"),
]
ANIMA = [
    (r"^text_conditioner", "llm_adapter"),
    (r"^transformer\.(transformer_)?", ""),
    (r"^patch_embed\.proj", "x_embedder.proj.1"),
    (r"^time_embed\.t_embedder", "t_embedder.1"),
    (r"^time_embed\.norm", "t_embedding_norm"),
    (r"^norm_out\.linear_", "final_layer.adaln_modulation."),
    (r"^proj_out", "final_layer.linear"),
    (
        r"norm(\d)\.linear_",
        lambda at: f"adaln_modulation_{['self_attn', 'cross_attn', 'mlp'][int(at[1]) - 1]}.",
    ),
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_([qkv])\.", r"\1_proj."),
    (r"to_out\.0", "output_proj"),
    (r"norm_([qk])\.", r"\1_norm."),
    (r"ff\.net\.0\.proj", "mlp.layer1"),
    (r"ff\.net\.2", "mlp.layer2"),
]
FLUX3 = [
    (r"^x_embedders", "emb_in"),
    (r"^context_embedder", "txt_in"),
    (r"^proj_out", "final_layer.image.linear"),
    (r"(modulations\.\w+)\.linear", r"\1.lin"),
    (r"^norm_out\.linear", "final_layer.image.adaLN_modulation.1"),
    (r"^timestep_embedder", "time_in"),
    (r"^target_timestep_embedder", "ref_time_in"),
    (r"linear_1", "in_layer"),
    (r"linear_2", "out_layer"),
    (r"^mode_blocks", "content_mode_blocks"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"attn\.to_([qkv])\.", r"\1_proj."),
    (r"attn\.to_out\.0", "attn_out"),
    (r"attn\.norm_q\.weight", "norm.query_norm.scale"),
    (r"attn\.norm_k\.weight", "norm.key_norm.scale"),
    (r"ff\.linear_", "mlp_"),
]
CHROMA = [(r"linear_1", "in_layer"), (r"linear_2", "out_layer"), (r"(norms\.\d+)\.weight", r"\1.scale")]
SD3 = [
    (r"^pos_embed\.proj", "x_embedder.proj"),
    (r"^pos_embed\.pos_embed", "pos_embed"),
    (r"time_text_embed\.timestep_embedder", "t_embedder"),
    (r"time_text_embed\.text_embedder", "y_embedder"),
    (r"linear_(\d)", lambda match: f"mlp.{2 * int(match[1]) - 2}"),
    (r"^proj_out", "final_layer.linear"),
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    (r"^transformer_blocks\.(\d+)(?=.*(add|context))", r"joint_blocks.\1.context_block"),
    (r"^transformer_blocks\.(\d+)", r"joint_blocks.\1.x_block"),
    (r"norm1(_context)?\.linear", "adaLN_modulation.1"),
    (r"to_[qkv]\.|add_[qkv]_proj\.", "qkv."),
    (r"to_out\.0|to_add_out", "proj"),
    (r"norm_(?:added_)?([qk])\.", r"ln_\1."),
    (r"ff(_context)?\.net\.0\.proj", "mlp.fc1"),
    (r"ff(_context)?\.net\.2", "mlp.fc2"),
]
# Wan 2.2's levels, as ComfyUI names them.
NESTED = [
    (r"downsamples\.(\d)\.downsampler", r"downsamples.\1.downsamples.2"),
    (r"downsamples\.(\d)\.resnets", r"downsamples.\1.downsamples"),
    (r"up_blocks\.(\d)\.upsampler", r"upsamples.\1.upsamples.3"),
    (r"up_blocks\.(\d)\.resnets", r"upsamples.\1.upsamples"),
]
WAN = [
    (
        r"(resnets\.\d+|down_blocks\.\d+)\.(norm1|conv1|norm2|conv2)",
        lambda m: f"{m[1]}.residual.{RESIDUAL[m[2]]}",
    ),
    (r"conv_shortcut", "shortcut"),
    (r"^quant_conv", "conv1"),
    (r"^post_quant_conv", "conv2"),
    (r"conv_in", "conv1"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
    (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"down_blocks", "downsamples"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda match: f"upsamples.{4 * int(match[1]) + 3}"),
]
RESIDUAL = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}


def assert_same(converted: Tensors, own: Tensors) -> None:
    assert converted.keys() == own.keys(), converted.keys() ^ own.keys()
    assert all(torch.equal(converted[name], own[name]) for name in own)


def denoiser_tensors(family: str, network: Any) -> Tensors:
    """As diffusers' converter reads them back."""
    own = network.state_dict()
    match family:
        case "z-image":
            file = rename(own, Z_IMAGE)
            converter = converters.convert_z_image_transformer_checkpoint_to_diffusers
        case "flux2" | "klein":
            file, last = rename(own, FLUX2), "final_layer.adaLN_modulation.1.weight"
            file[last] = torch.cat(file[last].chunk(2)[::-1])
            converter = converters.convert_flux2_transformer_checkpoint_to_diffusers
        case "krea2":
            file = {name: t.flatten() if ".mod." in name else t for name, t in rename(own, KREA2).items()}
            converter = converters.convert_krea2_transformer_checkpoint_to_diffusers
        case "qwen-image-2.1":
            gates_first = sorted(own, key=lambda name: "gate_layer" not in name)
            file = rename(
                {name: own[name] for name in gates_first}, [(r"mlp\.(gate_layer|proj)", "mlp.gate_up")]
            )
            converter = converters.convert_qwen_image21_transformer_checkpoint_to_diffusers
        case "anima":
            file = rename(own, ANIMA)
            alone = {name: tensor for name, tensor in file.items() if "llm_adapter" not in name}
            converted = converters.convert_cosmos_transformer_checkpoint_to_diffusers(alone)
            assert converted.keys() == network.transformer.state_dict().keys()
            return file
        case "flux3":
            file, last = rename(own, FLUX3), "final_layer.image.adaLN_modulation.1.weight"
            file[last] = torch.cat(file[last].chunk(2)[::-1])
            converter = converters.convert_flux3_transformer_checkpoint_to_diffusers
        case "chroma":
            approximator = {name: tensor for name, tensor in own.items() if name.startswith("distilled")}
            return flux.single_file_tensors(network) | rename(approximator, CHROMA)
        case "flux":
            return flux.single_file_tensors(network)
        case "ideogram4":
            return rename(own, [(r"to_[qkv]\.", "qkv."), (r"to_out\.0", "o")])
        case "sd3":
            queries_first = sorted(own, key=lambda name: "add_q_proj" not in name)
            file = rename({name: own[name] for name in queries_first}, SD3)
            for layer in ["final_layer", f"joint_blocks.{network.config.num_layers - 1}.context_block"]:
                for name in [f"{layer}.adaLN_modulation.1.{kind}" for kind in ["weight", "bias"]]:
                    file[name] = torch.cat(file[name].chunk(2)[::-1])
            converter = converters.convert_sd3_transformer_checkpoint_to_diffusers
        case "sdxl" | "sd15" | "sd2":
            return {sdxl.unet_name(name, network): tensor for name, tensor in own.items()}
        case _:
            return own
    if network.device.type != "meta":
        assert_same(converter(copy.copy(file)), own)
    return file


def vae_tensors(vae: Any) -> Tensors:
    own = vae.state_dict()
    if isinstance(vae, d.AutoencoderKLQwenImage21):
        return rename(own, WAN[:-2] + NESTED)
    if isinstance(vae, d.AutoencoderKLQwenImage):
        file = rename(own, WAN)
        if vae.device.type != "meta":
            assert_same(converters.convert_wan_vae_to_diffusers(copy.copy(file)), own)
        return file
    inside = [(r"^quant_conv", "encoder.quant_conv"), (r"^post_quant_conv", "decoder.post_quant_conv")]
    return rename(sdxl.vae_tensors(vae), inside)


def encoder_tensors(encoder: Any) -> Tensors:
    """Mistral is cut after the last layer that is read."""
    own = encoder.state_dict()
    if isinstance(encoder, t.T5EncoderModel):
        return {name: tensor for name, tensor in own.items() if "embed_tokens" not in name}
    own = rename(own, [(r"^(model\.)?language_model", "model"), (r"^model\.visual", "visual")])
    if isinstance(encoder, t.Qwen3Model):
        return {f"model.{name}": tensor for name, tensor in own.items()}
    unread = r"lm_head|(model\.)?(vision|multi)"
    if isinstance(encoder, t.Mistral3ForConditionalGeneration):
        unread += r"|model\.norm|model\.layers\.3\d"
    return {name: tensor for name, tensor in own.items() if not re.match(unread, name)}
