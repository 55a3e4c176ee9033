//! Z-Image and Z-Image Turbo (Z-Image Team, arXiv 2511.22699), as diffusers' `ZImagePipeline`.

mod names;
mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Pipeline, single_file};
use super::{FamilySpec, Guidance, PublishedSize, Registration, TextSource, flux, qwen_image};
use crate::components::{Component, Components, LlmKind, SCHEDULER, UsualFile};
use crate::config::{Block, Need};
use crate::error::Result;
use crate::networks::llm::Reading;
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Z-Image",
    pipelines: &["ZImagePipeline", "ZImageImg2ImgPipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, Component::FLUX_VAE, LLM],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("z-image", include_str!("../../../configs/z-image-lora-12gb.toml"))],
};

const TRANSFORMER: Component = Component {
    marks: &["noise_refiner.0.attention.k_norm.", "noise_refiner.0.attention.norm_k."],
    ..Component::TRANSFORMER
};
pub(super) const QWEN3_4B: UsualFile =
    UsualFile { names: &["qwen34b"], id: "Comfy-Org/z_image_turbo/split_files/text_encoders/qwen_3_4b.safetensors" };
const LLM: Component = Component { usual_file: |_| Some(QWEN3_4B), ..Component::LLM };
const ASSISTANT: UsualFile = UsualFile {
    names: &["zimageturbotrainingadapterv2"],
    id: "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors",
};
const PUBLISHED_WIDTH: usize = 3840;
const TURBOS_SHIFT: f64 = 3.0;

#[derive(Deserialize)]
struct Config {
    axes_dims: [usize; 3],
    rope_theta: f64,
    norm_eps: f32,
    t_scale: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self { axes_dims: [32, 48, 48], rope_theta: 256.0, norm_eps: 1e-5, t_scale: 1000.0 }
    }
}

fn is_turbo(components: &Components, width: usize) -> Result<Option<bool>> {
    let name = components.name();
    let shift = components.source.json(SCHEDULER)?.and_then(|schedule: FlowSchedule| schedule.fixed_shift());
    let tells = match () {
        () if name.holds("deturbo") || name.holds("dedistill") => Some(false),
        () if name.holds("turbo") => Some(true),
        () if name.holds("base") || name.is_one_of(&["zimage"]) => Some(false),
        () => shift.map(|shift| shift == TURBOS_SHIFT && width == PUBLISHED_WIDTH),
    };
    Ok(single_file::is_distilled(components, tells))
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let config: Config = found.config()?;
    if config.t_scale != 1000.0 {
        return Err(found.unsupported(&format!("a t_scale of {}", config.t_scale)));
    }
    let own = names::ours(found.weights.clone());
    let head_width = own.get("noise_refiner.0.attention.norm_k.weight")?.count();
    let axes = flow::rotary_axes(found, &config.axes_dims, head_width, config.rope_theta)?;
    let is_distilled = is_turbo(components, own.get("x_pad_token")?.count())?;
    let llm = components.get(LLM);
    let usual = llm.llm(LlmKind::Qwen3, components.plan.text_length.unwrap_or(512))?;
    let reading = Reading { chat: Some(qwen_image::user_turn), depths: vec![usual.llm.layers() - 1], ..usual };
    let text_width = reading.check()?;
    let vae = components.get(Component::VAE).vae(flux::USUAL_VAE)?;
    let usual = FamilySpec::usual(FAMILY.name, "z-image", "https://github.com/Tongyi-MAI/Z-Image", &vae);
    let (usual_steps, usual_guidance, shift) = match is_distilled {
        Some(true) => (8, 0.0, TURBOS_SHIFT),
        _ => (usual.usual_steps, usual.usual_guidance, 6.0),
    };
    let conventions = FlowConventions::usual(components, FlowSchedule::shifted_by(shift), 3.0, 1e3)?;
    Ok(Pipeline {
        spec: FamilySpec {
            guidance: Guidance::FromPrompt,
            meets: &[Need::FlowMatching, Need::TextLength, Need::Distillable],
            usual_steps,
            usual_guidance,
            is_distilled,
            assistant: Some(ASSISTANT),
            ..usual
        },
        conventions: FlowConventions { trains_on_means: true, ..conventions },
        vae,
        text: vec![TextSource::layerwise(&[llm], reading.length, reading)],
        weights: found.placed(own.clone()),
        transformer: Box::new(move |at| {
            Ok(Box::new(Transformer::new(at, usual.latent_channels, text_width, &axes, config.norm_eps)?))
        }),
        targets: flow::lycoris_targets(
            &[("noise_refiner", None), ("context_refiner", None), ("layers", Some(Block::SINGLE))],
            names::map(&own),
        ),
    })
}
