//! Anima, which is built on NVIDIA's Cosmos-Predict2, as diffusers' `AnimaModularPipeline`.

mod names;
mod text;
mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Pipeline};
use super::{FamilySpec, PublishedSize, Registration, TextSource, qwen_image};
use crate::adapters::Naming;
use crate::components::{Component, Components, Found};
use crate::config::Block;
use crate::error::Result;
use crate::nn::{Pairing, RotaryAxes};
use text::{ADAPTER, Encoders, LLM};
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Anima",
    pipelines: &["AnimaModularPipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, ADAPTER, qwen_image::VAE, LLM],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("anima", include_str!("../../../configs/anima-lora-12gb.toml"))],
};

const TRANSFORMER: Component = Component {
    prefixes: &["model.diffusion_model.", "net.", ""],
    marks: &["llm_adapter.blocks.0."],
    ..Component::TRANSFORMER
};
const SHIFT: f64 = 3.0;

#[derive(Deserialize)]
struct Config {
    /// For time, rows and columns.
    rope_scale: [f64; 3],
}

impl Default for Config {
    fn default() -> Self {
        Self { rope_scale: [1.0, 4.0, 4.0] }
    }
}

/// An image is at time 0, where the base does not count.
fn rotary_axes(found: &Found, head_width: usize) -> Result<RotaryAxes> {
    let Config { rope_scale: [_, scale, of_columns] } = found.config()?;
    let side = head_width / 6 * 2;
    let base = 10_000.0 * scale.powf(side as f64 / (side as f64 - 2.0));
    let axes = flow::rotary_axes(found, &[head_width - 2 * side, side, side], head_width, base)?;
    let axes = axes.pairing(Pairing::Halves).filter(|_| scale == of_columns);
    axes.ok_or_else(|| found.unsupported("other rotary positions"))
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let own = names::ours(found.weights.clone());
    let axes = rotary_axes(found, own.get("transformer_blocks.0.attn1.norm_q.weight")?.count())?;
    let length = components.plan.text_length.unwrap_or(512);
    let encoders = Encoders::open(components, length)?;
    let text_width = encoders.width;
    let vae = qwen_image::vae::open(components.get(Component::VAE))?;
    let usual = FamilySpec::usual(FAMILY.name, "anima", "https://huggingface.co/circlestone-labs/Anima", &vae);
    let targets = flow::lycoris_targets(&[("transformer_blocks", Some(Block::SINGLE))], names::map(&own));
    Ok(Pipeline {
        spec: FamilySpec {
            usual_steps: 30,
            usual_guidance: 4.0,
            usual_layers: "to_q,to_k,to_v,to_out.0,ff.net.0.proj,ff.net.2",
            ..usual
        },
        conventions: FlowConventions::usual(components, FlowSchedule::shifted_by(SHIFT), SHIFT, 1e3)?,
        vae,
        text: vec![TextSource::layerwise(&[LLM, ADAPTER].map(|own| components.get(own)), length, encoders)],
        targets: flow::under_original_names(targets, Naming::Original),
        weights: found.placed(own),
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, usual.latent_channels, text_width, &axes)?))),
    })
}
