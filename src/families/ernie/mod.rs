//! ERNIE-Image and its Turbo, as diffusers' `ErnieImagePipeline` without the model that rewrites prompts.

mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Pipeline, single_file};
use super::{FamilySpec, PublishedSize, Registration, TextSource, flux2};
use crate::adapters::Naming;
use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::config::{Block, Need};
use crate::error::Result;
use crate::networks::dit::Order;
use crate::networks::llm::Reading;
use crate::nn::Pairing;
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "ERNIE-Image",
    pipelines: &["ErnieImagePipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, flux2::VAE, LLM],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("ernie-image", include_str!("../../../configs/ernie-image-lora-12gb.toml"))],
};

const TRANSFORMER: Component = Component { marks: &["layers.0.adaLN_sa_ln."], ..Component::TRANSFORMER };
const LLM: Component = Component {
    usual_file: |_| {
        let id = "Comfy-Org/ERNIE-Image/text_encoders/ministral-3-3b.safetensors";
        Some(UsualFile { names: &["ministral33b"], id })
    },
    ..Component::LLM
};
/// Its pipeline takes this, whatever the VAE's config says.
const BATCH_NORM_EPSILON: f32 = 1e-5;

#[derive(Deserialize)]
struct Config {
    rope_axes_dim: [usize; 3],
    rope_theta: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { rope_axes_dim: [32, 48, 48], rope_theta: 256.0 }
    }
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let config: Config = found.config()?;
    let head_width = found.weights.get("layers.0.self_attention.norm_q.weight")?.count();
    let axes = flow::rotary_axes(found, &config.rope_axes_dim, head_width, config.rope_theta)?;
    let axes = axes.pairing(Pairing::HalvesAtNeighboursAngles);
    let axes = axes.ok_or_else(|| found.unsupported(&format!("heads of {head_width}")))?;
    let llm = components.get(LLM);
    let usual = llm.llm(LlmKind::Ministral, components.plan.text_length.unwrap_or(512))?;
    let reading = Reading { chat: Some(|text| format!("<s>{text}")), depths: vec![usual.llm.layers() - 1], ..usual };
    let text_width = reading.check()?;
    let vae = flux2::vae(components, Some(BATCH_NORM_EPSILON), Order::ByChannel)?;
    let name = components.name();
    let tells = if name.holds("turbo") { Some(true) } else { name.is_one_of(&["ernieimage"]).then_some(false) };
    let is_distilled = single_file::is_distilled(components, tells);
    let (usual_steps, usual_guidance) = if is_distilled == Some(true) { (8, 1.0) } else { (50, 4.0) };
    let spec = FamilySpec {
        meets: &[Need::FlowMatching, Need::TextLength, Need::Distillable],
        usual_steps,
        usual_guidance,
        is_distilled,
        ..FamilySpec::usual(FAMILY.name, "ernie-image", "https://github.com/baidu/ERNIE-Image", &vae)
    };
    let targets = flow::lycoris_targets(&[("layers", Some(Block::SINGLE))], Default::default());
    Ok(Pipeline {
        spec,
        conventions: flux2::conventions(
            FlowConventions::usual(components, FlowSchedule::shifted_by(4.0), 3.0, 1e3)?.schedule,
        ),
        vae,
        text: vec![TextSource::layerwise(&[llm], reading.length, reading)],
        targets: flow::under_original_names(targets, Naming::Usual),
        weights: found.placed(found.weights.clone()),
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, spec.latent_channels, text_width, &axes)?))),
    })
}
