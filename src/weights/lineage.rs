//! Tells which family a model or an adapter belongs to, also for families that lorakiln cannot load.

use super::Weights;

/// Parts of names that only one family has, with `_` for dots. The first family that fits wins.
const MARKS: [(&str, &[&str]); 13] = [
    ("Anima", &["llm_adapter_", "_self_attn_output_proj", "adaln_modulation_self_attn"]),
    ("Qwen-Image 2.1", &["txt_in_text_norm", "_img_mlp_gate_"]),
    ("ERNIE-Image", &["_self_attention_to_"]),
    ("Ideogram 4", &["embed_image_indicator", "_attention_o_"]),
    ("Flux.3", &["mode_blocks_"]),
    ("Chroma", &["distilled_guidance_layer"]),
    ("Krea 2", &["txtfusion_", "text_fusion_", "_attn_to_gate", "_attn_wq"]),
    ("HiDream", &["double_stream_blocks_"]),
    ("Flux.2", &["double_stream_modulation", "to_qkv_mlp_proj"]),
    ("Flux", &["double_blocks_", "single_blocks_", "single_transformer_blocks_"]),
    ("SD3", &["joint_blocks_", "pos_embed_proj"]),
    ("Qwen-Image", &["_img_mlp_net_", "_img_mod_1"]),
    ("Z-Image", &["cap_pad_token", "layers_0_attention_to_q"]),
];

/// Layers whose inputs have another width in each family.
const WIDTHS: [(&str, &[(usize, &str)]); 4] = [
    ("attn2_to_k", &[(768, "SD 1.5"), (1024, "SD 2"), (1280, "SDXL refiner"), (2048, "SDXL")]),
    ("_attn_to_q", &[(1536, "SD3"), (2432, "SD3")]),
    ("lora_te_text_model_encoder_layers_0_self_attn", &[(768, "SD 1.5"), (1024, "SD 2")]),
    ("text_encoder_text_model_encoder_layers_0_self_attn", &[(1024, "SD 2")]),
];

/// As `MARKS`, for U-Nets of other widths, and adapters that leave those layers out.
const UNET_MARKS: [(&str, &[&str]); 3] = [
    ("SD 2", &["cond_stage_model_model_"]),
    (
        "SDXL",
        &["lllite_unet_", "add_embedding", "label_emb", "lora_te2_", "text_encoder_2_", "1_transformer_blocks_1_"],
    ),
    (
        "SD 1.5",
        &["lora_te_", "cond_stage_model_", "down_blocks_0_attentions", "input_blocks_1_1_", "up_blocks_3_attentions"],
    ),
];

/// How `ss_base_model_version` or `modelspec.architecture` starts.
const STATED: [(&str, &[&str]); 18] = [
    ("Anima", &["anima"]),
    ("Qwen-Image 2.1", &["qwen-image-2.1", "qwen_image_2.1", "qwen_image_21"]),
    ("ERNIE-Image", &["ernie"]),
    ("Ideogram 4", &["ideogram"]),
    ("Flux.3", &["flux3", "flux-3", "flux_3", "flux.3"]),
    ("Chroma", &["chroma"]),
    ("Krea 2", &["krea-2", "krea2", "krea_2"]),
    ("SDXL", &["sdxl", "stable-diffusion-xl"]),
    ("SD 1.5", &["sd_v1", "sd_1", "stable-diffusion-v1"]),
    ("SD 2", &["sd_v2", "sd_2", "stable-diffusion-v2"]),
    ("SD3", &["sd3", "stable-diffusion-3", "stable-diffusion-v3"]),
    ("Flux.2", &["flux2", "flux-2", "flux_2", "flux.2"]),
    ("Flux", &["flux"]),
    ("Qwen-Image", &["qwen"]),
    ("Z-Image", &["zimage", "z-image", "z_image"]),
    ("HiDream", &["hidream"]),
    ("Lumina", &["lumina"]),
    ("Hunyuan", &["hunyuan"]),
];

type Table = [(&'static str, &'static [&'static str])];

fn first_in(table: &Table, fits: impl Fn(&str) -> bool) -> Option<&'static str> {
    table.iter().find(|(_, marks)| marks.iter().any(|mark| fits(mark))).map(|(family, _)| *family)
}

/// The family of layers with these names, and these widths of input where they are known.
pub fn family_of_layers<'a>(layers: impl Iterator<Item = (&'a str, Option<usize>)>) -> Option<&'static str> {
    let layers: Vec<_> = layers.map(|(name, inputs)| (name.replace('.', "_"), inputs)).collect();
    let has = |mark: &str| layers.iter().any(|(name, _)| name.contains(mark));
    let by_width = || {
        WIDTHS.iter().find_map(|(mark, families)| {
            let inputs = layers.iter().filter(|(name, _)| name.contains(mark)).find_map(|(_, inputs)| *inputs)?;
            families.iter().find(|(width, _)| *width == inputs).map(|(_, family)| *family)
        })
    };
    first_in(&MARKS, has).or_else(by_width).or_else(|| first_in(&UNET_MARKS, has))
}

impl Weights {
    /// The tensors beat the metadata, which some trainers fill with a default.
    pub fn family(&self) -> Option<&'static str> {
        let layers = self.tensors.iter().map(|(name, stored)| {
            let reads_inputs = ["down.weight", "lora_A.weight", "hada_w1_b", "to_k.weight", "to_q.weight"];
            let reads_inputs = reads_inputs.iter().any(|ending| name.ends_with(ending));
            (name.as_str(), stored.shape.get(1).copied().filter(|_| reads_inputs))
        });
        let stated = |key: &str| {
            let value = self.metadata.get(key)?.to_lowercase();
            first_in(&STATED, |start| value.starts_with(start))
        };
        // SD 2 has Linears where SD 1.5 has convolutions.
        let has = |ending: &str, fits: fn(&[usize]) -> bool| {
            self.tensors.iter().any(|(name, own)| name.ends_with(ending) && fits(&own.shape))
        };
        let is_sd2 = || {
            has("proj_in.weight", |shape| shape.len() == 2)
                && !has("attn2.to_k.weight", |shape| shape.last() == Some(&768))
        };
        match (family_of_layers(layers), stated("ss_base_model_version").or(stated("modelspec.architecture"))) {
            (Some("SD 1.5"), _) if is_sd2() => Some("SD 2"),
            // A LoKr shows no widths, and these share their names.
            (Some("SD 1.5"), stated @ Some("SD 2"))
            | (Some("Z-Image"), stated @ Some("Ideogram 4"))
            | (Some("Flux"), stated @ Some("Flux.2" | "Flux.3" | "Chroma" | "Hunyuan")) => stated,
            (seen, stated) => seen.or(stated),
        }
    }
}
