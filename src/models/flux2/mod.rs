//! Flux.2 and Flux.2 Klein. They differ in their language model, and in how they are guided.

mod transformer;

use std::rc::Rc;

use serde::Deserialize;

use super::decoder::{Padding, Reading};
use super::flow::{Autoencoder, Habits, Levels, Pipeline, Source, Statistics};
use super::{Facts, Guidance};
use crate::config::Block;
use crate::error::Result;
use transformer::Transformer;

/// Those of diffusers' scripts. Only a single block's last layer is called `attn.to_out`.
const USUAL_LAYERS: &str = "to_q,to_k,to_v,to_out.0,to_qkv_mlp_proj,attn.to_out";
/// The model was trained with these words.
const INSTRUCTION: &str = "You are an AI that reasons about image descriptions. You give structured responses \
    focusing on object relationships, object\nattribution and actions without speculation.";

#[derive(Deserialize)]
struct Config {
    attention_head_dim: usize,
    axes_dims_rope: [usize; 4],
    rope_theta: f64,
}

#[derive(Deserialize)]
struct Vae {
    batch_norm_eps: f32,
}

#[derive(Deserialize)]
struct Index {
    #[serde(default)]
    is_distilled: bool,
}

pub fn open(source: &Source) -> Result<Pipeline> {
    let chat = |text: &str| {
        format!("<s>[SYSTEM_PROMPT]{INSTRUCTION}[/SYSTEM_PROMPT][INST]{}[/INST]", text.replace("[IMG]", ""))
    };
    assemble(source, ["Flux.2", "flux-2-dev"], chat, [10, 20, 30], Guidance::Told)
}

pub fn open_klein(source: &Source) -> Result<Pipeline> {
    let chat =
        |text: &str| format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n");
    let guidance = if source.folder.index::<Index>()?.is_distilled { Guidance::None } else { Guidance::Usual };
    assemble(source, ["Flux.2 Klein", "flux-2-klein"], chat, [9, 18, 27], guidance)
}

fn assemble(
    source: &Source,
    [name, id]: [&'static str; 2],
    chat: fn(&str) -> String,
    depths: [usize; 3],
    guidance: Guidance,
) -> Result<Pipeline> {
    let ((weights, config), (decoder, tokenizer)) = (source.transformer::<Config>()?, source.decoder("")?);
    let axes = source.rotary_axes(&config.axes_dims_rope, config.attention_head_dim, config.rope_theta)?;
    let (length, padding) = (source.text_length(512), Padding::WithItsToken);
    let reading = Reading { decoder, tokenizer, chat: Some(chat), dropped: 0, length, padding, depths: depths.into() }
        .checked()?;
    let (vae, text_width, habits) =
        (vae(source)?, depths.len() * reading.width()?, source.habits(2.02_f64.exp(), 1e4)?);
    let facts = Facts {
        usual_steps: if guidance == Guidance::None { 4 } else { 50 },
        usual_guidance: 4.0,
        usual_layers: USUAL_LAYERS,
        guidance,
        reads_references: true,
        ..source.facts(name, id, "https://github.com/black-forest-labs/flux2", &vae)
    };
    Ok(Pipeline {
        facts,
        habits: Habits { schedule: habits.schedule.with(Levels::Fitted), trains_on_means: true, draws_tokens: true },
        vae,
        encoders: Rc::new(reading),
        weights,
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, facts.latent_channels, text_width, &axes)?))),
        lists: &[("transformer_blocks", Some(Block::DOUBLE)), ("single_transformer_blocks", Some(Block::SINGLE))],
        warnings: source.warnings(name),
    })
}

/// The statistics are those that a batch norm over tokens has kept.
fn vae(source: &Source) -> Result<Autoencoder> {
    let ((weights, config), (_, Vae { batch_norm_eps })) = (source.usual_vae()?, source.vae()?);
    let (means, variances) = (weights.get("bn.running_mean")?.to_vec(), weights.get("bn.running_var")?.to_vec());
    let deviations = Vec::from_iter(variances.iter().map(|variance| (variance + batch_norm_eps).sqrt()));
    Autoencoder::new(weights, config, Some(Statistics::of_tokens(&means, &deviations)))
}
