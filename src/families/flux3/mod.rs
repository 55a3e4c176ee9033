//! Flux.3 Klein, as diffusers' `Flux3ModularPipeline`, and distilled as `Flux3DistilledModularPipeline`.

mod names;
mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowSchedule, Pipeline, Targets};
use super::{FamilySpec, Guidance, PublishedSize, Registration, TextSource, flux2, krea2, qwen_image};
use crate::adapters::{Naming, Target};
use crate::components::{Component, Components, LlmKind, SCHEDULER};
use crate::config::Block;
use crate::error::Result;
use crate::networks::dit::Order;
use crate::networks::llm::{Padding, Reading};
use crate::weights::Weights;
use transformer::Transformer;

pub const KLEIN: Registration = Registration {
    name: "Flux.3 Klein",
    pipelines: &["Flux3ModularPipeline", "Flux3DistilledModularPipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, flux2::VAE, krea2::LLM],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("flux3", include_str!("../../../configs/flux3-lora-12gb.toml"))],
};

const TRANSFORMER: Component = Component { marks: &["txt_mode_blocks.0."], ..Component::TRANSFORMER };
const SHIFT: f64 = 6.93;
/// A text is padded to a multiple of so many tokens, and the transformer sees that.
const TEXT_GRAIN: usize = 80;

#[derive(Deserialize)]
struct Config {
    axes_dims_rope: [usize; 4],
    rope_theta: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { axes_dims_rope: [32; 4], rope_theta: 10_000.0 }
    }
}

fn targets(weights: &Weights) -> Targets {
    let lists = &[("txt_mode_blocks", None), ("mode_blocks", None), ("single_transformer_blocks", Some(Block::SINGLE))];
    let usual = flow::under_original_names(flow::lycoris_targets(lists, names::map(weights)), Naming::Original);
    Box::new(move |weights, site| {
        let target = usual(weights, site)?;
        Some(match target.site.path.ends_with(names::LAST_MODULATION) {
            true => Target { name: "lycoris_norm_out_linear".into(), naming: Naming::SwappedInOriginal, ..target },
            false => target,
        })
    })
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let config: Config = found.config()?;
    let own = names::ours(found.weights.clone());
    let head_width = own.get("txt_mode_blocks.0.attn.norm_q.weight")?.count();
    let axes = flow::rotary_axes(found, &config.axes_dims_rope, head_width, config.rope_theta)?;
    let llm = components.get(Component::LLM);
    let reading = Reading {
        chat: Some(qwen_image::user_turn),
        padding: Padding::ToMultipleOf(TEXT_GRAIN),
        depths: (4..=32).step_by(4).collect(),
        ..llm.llm(LlmKind::Qwen3Vl, components.plan.text_length.unwrap_or(7 * TEXT_GRAIN))?
    };
    let text_width = reading.depths.len() * reading.check()?;
    let vae = flux2::vae(components, None, Order::ByChannel)?;
    let is_distilled = own.has("target_timestep_embedder.");
    let spec = FamilySpec {
        usual_steps: if is_distilled { 16 } else { 50 },
        usual_guidance: 3.5,
        guidance: if is_distilled { Guidance::None } else { Guidance::Usual },
        reads_references: true,
        is_distilled: Some(is_distilled),
        ..FamilySpec::usual(KLEIN.name, "flux-3-klein", "https://github.com/black-forest-labs", &vae)
    };
    Ok(Pipeline {
        spec,
        conventions: flux2::conventions(components.source.json(SCHEDULER)?.unwrap_or(FlowSchedule::shifted_by(SHIFT))),
        vae,
        text: vec![TextSource::layerwise(&[llm], reading.length, reading)],
        targets: targets(&own),
        weights: found.placed(own),
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, spec.latent_channels, text_width, &axes)?))),
    })
}
