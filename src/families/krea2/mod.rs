//! Krea 2 Raw and Turbo (github.com/krea-ai/krea-2), as diffusers' `Krea2Pipeline`.

mod block;
mod names;
mod text_fusion;
mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Pipeline, single_file};
use super::{FamilySpec, Guidance, PublishedSize, Registration, TextSource, qwen_image};
use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::config::{Block, Need};
use crate::error::Result;
use crate::networks::dit::patches;
use crate::networks::llm::Reading;
use crate::weights::INDEX;
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Krea 2",
    pipelines: &["Krea2Pipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, qwen_image::VAE, LLM],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("krea2", include_str!("../../../configs/krea2-lora-12gb.toml"))],
};

const TRANSFORMER: Component =
    Component { marks: &["txtfusion.projector.", "text_fusion.projector."], ..Component::TRANSFORMER };
pub(super) const LLM: Component = Component {
    usual_file: |_| Some(UsualFile { names: &["qwen3vl4b", "qwen3vl4binstruct"], id: "Qwen/Qwen3-VL-4B-Instruct" }),
    ..Component::LLM
};

/// The logarithm of the shift that Turbo was distilled at, which ComfyUI uses for both.
const TURBOS_LOG_SHIFT: f64 = 1.15;
/// Those of the chat after the user's text.
const CLOSING_TOKENS: usize = 5;

#[derive(Deserialize)]
struct Config {
    axes_dims_rope: [usize; 3],
    rope_theta: f64,
    norm_eps: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self { axes_dims_rope: [32, 48, 48], rope_theta: 1000.0, norm_eps: 1e-5 }
    }
}

#[derive(Default, Deserialize)]
struct Index {
    text_encoder_select_layers: Option<Vec<usize>>,
    is_distilled: Option<bool>,
    patch_size: Option<usize>,
}

fn is_turbo(components: &Components, index: &Index) -> Option<bool> {
    let name = components.name();
    let by_name =
        if name.holds("turbo") { Some(true) } else { (name.holds("raw") || name.holds("base")).then_some(false) };
    single_file::is_distilled(components, index.is_distilled.or(by_name))
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let config: Config = found.config()?;
    let index: Index = components.source.json(INDEX)?.unwrap_or_default();
    let is_distilled = is_turbo(components, &index);
    let depths = index.text_encoder_select_layers.unwrap_or_else(|| (2..=35).step_by(3).collect());
    if index.patch_size.is_some_and(|side| side != patches::SIDE)
        || !depths.is_sorted_by(|a, b| a < b)
        || depths.contains(&0)
    {
        return Err(found.unsupported("other patches, or the text encoder's layers in another order"));
    }
    let own = names::ours(found.weights.clone());
    let head_width = own.get("transformer_blocks.0.attn.norm_q.weight")?.count();
    let axes = flow::rotary_axes(found, &config.axes_dims_rope, head_width, config.rope_theta)?;

    let llm = components.get(LLM);
    let text_layers = depths.len();
    let reading = Reading {
        chat: Some(qwen_image::chat),
        dropped: qwen_image::CHAT_TOKENS,
        closing: CLOSING_TOKENS,
        depths,
        ..llm.llm(LlmKind::Qwen3Vl, components.plan.text_length.unwrap_or(512))?
    };
    let text_width = reading.check()?;
    let vae = qwen_image::vae::open(components.get(Component::VAE))?;
    let usual = FamilySpec::usual(FAMILY.name, "krea-2", "https://github.com/krea-ai/krea-2", &vae);
    let shift = TURBOS_LOG_SHIFT.exp();
    let (usual_steps, usual_guidance, conventions) = match is_distilled {
        Some(true) => (8, 0.0, FlowConventions::of(FlowSchedule::shifted_by(shift).in_comfyui(shift, 1e4))),
        _ => (28, 4.5, FlowConventions::usual(components, FlowSchedule::KREAS, shift, 1e4)?),
    };
    Ok(Pipeline {
        spec: FamilySpec {
            guidance: Guidance::FromPrompt,
            meets: &[Need::FlowMatching, Need::TextLength, Need::Distillable],
            usual_steps,
            usual_guidance,
            is_distilled,
            ..usual
        },
        conventions,
        vae,
        text: vec![TextSource::layerwise(&[llm], reading.length, reading)],
        targets: flow::lycoris_targets(
            &[("transformer_blocks", Some(Block::SINGLE)), ("text_fusion", None)],
            names::map(&own),
        ),
        weights: found.placed(own),
        transformer: Box::new(move |at| {
            let text = [text_layers, text_width];
            Ok(Box::new(Transformer::new(at, usual.latent_channels, text, &axes, config.norm_eps)?))
        }),
    })
}
