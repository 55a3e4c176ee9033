//! The `config.json` of diffusers' `ControlNetModel`.

use serde_json::{Value, json};

use super::{HINT, Host};
use crate::weights::Weights;

/// Settings that change the result and no tensor's shape.
const UNSEEN: [&str; 10] = [
    "act_fn",
    "attention_head_dim",
    "controlnet_conditioning_channel_order",
    "downsample_padding",
    "flip_sin_to_cos",
    "freq_shift",
    "global_pool_conditions",
    "mid_block_scale_factor",
    "norm_eps",
    "norm_num_groups",
];

fn side(weights: &Weights, layer: &str, axis: usize) -> Option<usize> {
    weights.tensors.get(&format!("{layer}.weight"))?.shape.get(axis).copied()
}

pub fn context_width(weights: &Weights) -> Option<usize> {
    side(weights, "mid_block.attentions.0.transformer_blocks.0.attn2.to_k", 1)
}

pub fn of(host: &Host, weights: &Weights) -> Value {
    let widths: Vec<_> = host.skip_widths.iter().filter_map(|widths| widths.last().copied()).collect();
    let depth = |block: &str| weights.count(&format!("{block}.attentions.0.transformer_blocks"));
    let depths: Vec<_> = (0..widths.len()).map(|level| depth(&format!("down_blocks.{level}"))).collect();
    let heads = widths.iter().enumerate().map(|(level, &width)| width / host.config.head_width(level, width).max(1));
    let hint_layers = (0..host.halvings).map(|level| format!("blocks.{}", 2 * level + 1));
    let hint_widths = ["conv_in".to_owned()].into_iter().chain(hint_layers);
    let added = host.inputs.pooled.zip(side(weights, "add_embedding.linear_1", 1));
    json!({
        "_class_name": "ControlNetModel",
        "act_fn": "silu",
        "addition_embed_type": added.map(|_| "text_time"),
        "addition_time_embed_dim": added.map(|(pooled, inputs)| inputs.saturating_sub(pooled) / 6),
        // For historical reasons, the number of heads.
        "attention_head_dim": heads.collect::<Vec<_>>(),
        "block_out_channels": widths,
        "conditioning_channels": 3,
        "conditioning_embedding_out_channels": hint_widths.map(|layer| side(weights, &format!("{HINT}.{layer}"), 0)).collect::<Vec<_>>(),
        "controlnet_conditioning_channel_order": "rgb",
        "cross_attention_dim": host.inputs.context,
        "down_block_types": depths.iter().map(|&depth| if depth > 0 { "CrossAttnDownBlock2D" } else { "DownBlock2D" }).collect::<Vec<_>>(),
        "downsample_padding": 1,
        "flip_sin_to_cos": true,
        "freq_shift": 0,
        "global_pool_conditions": false,
        "in_channels": host.inputs.latents,
        "layers_per_block": weights.count("down_blocks.0.resnets"),
        "mid_block_scale_factor": 1,
        "norm_eps": 1e-5,
        "norm_num_groups": host.config.groups,
        "projection_class_embeddings_input_dim": added.map(|(_, inputs)| inputs),
        "transformer_layers_per_block": depths.iter().map(|&depth| depth.max(1)).collect::<Vec<_>>(),
        "use_linear_projection": side(weights, "mid_block.attentions.0.proj_in", 2).is_none(),
    })
}

/// One number may stand for the same number at each level.
pub fn agree(ours: &Value, theirs: &Value) -> bool {
    match (ours, theirs) {
        (Value::Array(each), Value::Number(_)) => each.iter().all(|ours| agree(ours, theirs)),
        (Value::Number(_), _) => ours.as_f64() == theirs.as_f64(),
        _ => ours == theirs,
    }
}

/// A setting of `theirs` that makes another network than the one that we would build.
pub fn disagreement<'a>(ours: &Value, theirs: &'a Value) -> Option<(&'static str, &'a Value)> {
    let given = |key: &str| theirs.get(key).filter(|value| !value.is_null());
    let newer_name = |key: &str| given("num_attention_heads").filter(|_| key == "attention_head_dim");
    let mut settings = UNSEEN.into_iter().filter_map(|key| Some((key, newer_name(key).or(given(key))?)));
    settings.find(|(key, theirs)| !agree(&ours[key], theirs))
}
