//! HiDream-I1: Full, Dev and Fast.

mod experts;
mod text;
mod transformer;

use std::rc::Rc;

use serde::Deserialize;

use super::Facts;
use super::flow::{Autoencoder, Habits, Levels, Pipeline, Source, patches};
use crate::config::Block;
use crate::error::Result;
use text::Encoders;
use transformer::Transformer;

const NAME: &str = "HiDream";

#[derive(Deserialize)]
struct Config {
    attention_head_dim: usize,
    axes_dims_rope: [usize; 3],
    num_activated_experts: std::num::NonZeroUsize,
    /// For each block, the layer of Llama that it reads, from 0.
    llama_layers: Vec<usize>,
    /// In latents.
    max_resolution: [u16; 2],
}

pub fn open(source: &Source) -> Result<Pipeline> {
    let ((weights, config), encoders) = (source.transformer::<Config>()?, Encoders::open(source)?);
    let axes = source.rotary_axes(&config.axes_dims_rope, config.attention_head_dim, 10_000.0)?;
    let (of_vae, vae_config) = source.usual_vae()?;
    let (vae, text, habits) =
        (Autoencoder::new(of_vae, vae_config, None)?, encoders.sizes()?, source.habits(3.0, 1e3)?);
    let facts = Facts {
        usual_layers: "to_q,to_k,to_v,to_out",
        ..source.facts(NAME, "hidream-i1", "https://github.com/HiDream-ai/HiDream-I1", &vae)
    };
    let tokens = config.max_resolution.map(usize::from).iter().product::<usize>() / patches::AREA;
    Ok(Pipeline {
        facts,
        habits: Habits { schedule: habits.schedule.with(Levels::SchedulersOwn { tokens }), ..habits },
        vae,
        encoders: Rc::new(encoders),
        weights,
        transformer: Box::new(move |at| {
            Ok(Box::new(Transformer::new(at, facts.latent_channels, text, &axes, &config)?))
        }),
        lists: &[("double_stream_blocks", Some(Block::DOUBLE)), ("single_stream_blocks", Some(Block::SINGLE))],
        warnings: source.warnings(NAME),
    })
}
