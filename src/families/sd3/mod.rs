//! Stable Diffusion 3 and 3.5 (Esser et al., arXiv 2403.03206), as diffusers' `StableDiffusion3Pipeline`.

mod block;
mod names;
mod transformer;

use serde::Deserialize;

use super::flow::{FlowConventions, FlowSchedule, Levels, Pipeline, single_file};
use super::{FamilySpec, PublishedSize, Registration, TextSource, clip_text, sdxl, t5_text};
use crate::components::{Component, Components, UsualFile};
use crate::config::{ModelPlan, Need};
use crate::error::Result;
use crate::networks::vae::VaeConfig;
use transformer::{TextWidths, Transformer, table_side};

pub const FAMILY: Registration = Registration {
    name: "SD3",
    pipelines: &["StableDiffusion3Pipeline", "StableDiffusion3Img2ImgPipeline", "StableDiffusion3InpaintPipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, VAE, CLIPS[0], CLIPS[1], T5],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[
        PublishedSize::folder("sd35-large", include_str!("../../../configs/sd35-large-lora-12gb.toml")),
        PublishedSize::folder("sd35-medium", include_str!("../../../configs/sd35-medium-lora-12gb.toml")),
    ],
};

const TRANSFORMER: Component =
    Component { marks: &["joint_blocks.0.", "pos_embed.pos_embed"], ..Component::TRANSFORMER };
const VAE: Component = Component {
    usual_file: |_| {
        let id = "stabilityai/stable-diffusion-3.5-large/vae/diffusion_pytorch_model.safetensors";
        Some(UsualFile { names: &["sd3vae", "sd35vae"], id })
    },
    ..Component::VAE
};
const CLIPS: [Component; 2] = [Component::CLIP_L, sdxl::CLIP_G];
const T5: Component = Component { folder: "text_encoder_3", ..Component::T5 };
const USUAL_VAE: VaeConfig = VaeConfig { latent_scale: 1.5305, latent_shift: 0.0609, ..VaeConfig::unscaled(16) };
/// Those of diffusers' script.
const USUAL_LAYERS: &str =
    "attn.to_q,attn.to_k,attn.to_v,attn.to_out.0,attn.add_q_proj,attn.add_k_proj,attn.add_v_proj,attn.to_add_out";

#[derive(Default, Deserialize)]
struct Config {
    attention_head_dim: Option<usize>,
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let own = names::ours(found.weights.clone());
    let head_width = found.config::<Config>()?.attention_head_dim.unwrap_or(64);

    let clips = [components.get(CLIPS[0]).clip(false)?, components.get(CLIPS[1]).clip(true)?];
    let (t5, _) = components.get(T5).t5()?;
    let widths = TextWidths {
        pooled: clips[0].pooled_width()? + clips[1].pooled_width()?,
        clips: clips[0].width()? + clips[1].width()?,
        t5: t5.get("text_encoder_3.encoder.final_layer_norm.weight")?.count(),
    };
    let text_weights = t5.joined(clips.iter().map(|clip| &clip.weights));
    let of_clips = CLIPS.map(|clip| components.get(clip).clone());
    let text = [
        clip_text::source(of_clips.into(), clips.into(), clip_text::read_two::<2>, &ModelPlan::default())?,
        t5_text::source(components.get(T5), components.plan.text_length.unwrap_or(256), false)?,
    ];

    let vae = components.get(VAE).vae(USUAL_VAE)?;
    let is_distilled = single_file::is_distilled(components, Some(components.name().holds("turbo")));
    let (usual_steps, usual_guidance) = if is_distilled == Some(true) { (4, 1.0) } else { (28, 7.0) };
    let usual = FamilySpec::usual(FAMILY.name, "sd3", "https://github.com/Stability-AI/sd3.5", &vae);
    let spec = FamilySpec {
        architecture: "stable-diffusion-3",
        longest_side: table_side(own.get(names::POSITIONS)?) * usual.patch_side,
        meets: &[Need::FlowMatching, Need::TextLength, Need::Distillable],
        usual_steps,
        usual_guidance,
        usual_layers: USUAL_LAYERS,
        is_distilled,
        ..usual
    };
    let schedule = FlowConventions::usual(components, FlowSchedule::shifted_by(3.0), 3.0, 1e3)?.schedule;
    Ok(Pipeline {
        spec,
        conventions: FlowConventions::of(schedule.with(Levels::SchedulersOwn { tokens: 4096 })),
        vae,
        // No loader reads new tokens for this family.
        text: text.map(|source| TextSource { vocabularies: Vec::new(), ..source }.into()).into(),
        targets: names::targets(&own),
        weights: found.placed(own).joined([&text_weights]),
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, spec.latent_channels, widths, head_width)?))),
    })
}
