//! Flux.1 dev, schnell and Kontext (Black Forest Labs, arXiv 2506.15742), as diffusers' `FluxPipeline`.
//! Kontext has dev's layers, so any of them reads a reference image if it is given one.

pub(super) mod names;
#[cfg(test)]
pub mod parity;
pub(super) mod targets;
mod text;
pub(super) mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Pipeline};
use super::{FamilySpec, Guidance, PublishedSize, Registration};
use crate::components::{Component, Components, Found, SCHEDULER, Source, UsualFile};
use crate::config::{AdapterLayout, Need, PartOption};
use crate::error::Result;
use crate::networks::vae::VaeConfig;
use crate::nn::RotaryAxes;
use crate::weights::{Weights, unpack};
use text::{CLIP, T5};
use transformer::Transformer;

/// Chroma's transformer has Flux's marks too.
pub(super) const CHROMAS: Component = Component { marks: &["distilled_guidance_layer."], ..Component::TRANSFORMER };

pub const FAMILY: Registration = Registration {
    name: "Flux",
    pipelines: &[
        "FluxPipeline",
        "FluxImg2ImgPipeline",
        "FluxInpaintPipeline",
        "FluxKontextPipeline",
        "FluxKontextInpaintPipeline",
    ],
    is_in: |file| TRANSFORMER.inside(file).is_some() && CHROMAS.inside(file).is_none(),
    components: &[TRANSFORMER, VAE, CLIP, T5],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize {
        id: "flux1",
        preset: include_str!("../../../configs/flux-lora-12gb.toml"),
        random: |_| Ok(random_with_blocks(19, 38)),
    }],
};

const TRANSFORMER: Component = Component {
    marks: &["double_blocks.0.img_mod.lin.weight", "single_transformer_blocks.0.proj_mlp.weight"],
    ..Component::TRANSFORMER
};
pub(super) const VAE: Component = Component { options: &[PartOption::Ae, PartOption::Vae], ..Component::FLUX_VAE };
pub(super) const USUAL_VAE: VaeConfig =
    VaeConfig { latent_scale: 0.3611, latent_shift: 0.1159, ..VaeConfig::unscaled(16) };
const ASSISTANT: UsualFile = UsualFile {
    names: &["flux1schnelltrainingadapter"],
    id: "ostris/FLUX.1-schnell-training-adapter/pytorch_lora_weights.safetensors",
};
/// Those of diffusers' script.
pub(super) const USUAL_LAYERS: &str = "attn.to_q,attn.to_k,attn.to_v,attn.to_out.0,attn.add_q_proj,attn.add_k_proj,\
    attn.add_v_proj,attn.to_add_out,ff.net.0.proj,ff.net.2,ff_context.net.0.proj,ff_context.net.2";

#[derive(Default, Deserialize)]
struct Config {
    axes_dims_rope: Option<[usize; 3]>,
}

pub(super) fn rotary_axes(found: &Found, own: &Weights) -> Result<RotaryAxes> {
    let head_width = own.get("transformer_blocks.0.attn.norm_q.weight")?.count();
    let of_side = own.number("rotary_side")?.unwrap_or(head_width * 7 / 16).min(head_width / 2);
    let widths = found.config::<Config>()?.axes_dims_rope.unwrap_or([head_width - 2 * of_side, of_side, of_side]);
    flow::rotary_axes(found, &widths, head_width, 10_000.0)
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let plan = &components.plan;
    let found = components.get(TRANSFORMER);
    let own = names::ours(found.weights.clone());
    let axes = rotary_axes(found, &own)?;
    let is_schnell = !own.has("time_text_embed.guidance_embedder.");
    let schedule = if is_schnell { FlowSchedule::UNSHIFTED } else { FlowSchedule::BY_SIZE };
    let names = names::map(own.count("transformer_blocks"), own.count("single_transformer_blocks"));
    let splits_layers = plan.splits_layers;

    let vae = components.get(VAE).vae(USUAL_VAE)?;
    let text = text::open(components, plan.text_length.unwrap_or(if is_schnell { 256 } else { 512 }))?;
    let spec = FamilySpec {
        architecture: if is_schnell { "flux-1-schnell" } else { "flux-1-dev" },
        usual_steps: if is_schnell { 4 } else { 28 },
        usual_guidance: 3.5,
        usual_layers: USUAL_LAYERS,
        usual_layout: AdapterLayout::Kohya,
        guidance: Guidance::Told,
        meets: match is_schnell {
            true => &[Need::FlowMatching, Need::TextLength, Need::T5Mask],
            false => &[Need::FlowMatching, Need::TextLength, Need::T5Mask, Need::DistilledGuidance],
        },
        reads_references: true,
        is_distilled: Some(is_schnell),
        assistant: Some(ASSISTANT),
        ..FamilySpec::usual(FAMILY.name, "flux1", "https://github.com/black-forest-labs/flux", &vae)
    };
    Ok(Pipeline {
        spec,
        conventions: FlowConventions::of(components.source.json(SCHEDULER)?.unwrap_or(schedule)),
        weights: found.placed(own).joined([&vae.weights, &text.weights]),
        vae,
        text: text.sources,
        transformer: Box::new(move |at| {
            Ok(Box::new(Transformer::new(at, spec.latent_channels, text.t5_width, text.clip_width, &axes)?))
        }),
        targets: Box::new(move |weights, site| targets::target(weights, &names, splits_layers, site)),
    })
}

/// Random weights at the real widths, with this many double and single blocks. T5 has as many as both, up to its 24.
pub fn random_with_blocks(double: usize, single: usize) -> Source {
    let lists = [("double_blocks.", double), ("single_blocks.", single), ("encoder.block.", double + single)];
    let is_kept = |name: &str| {
        let index = |list: &str| name.split_once(list)?.1.split('.').next()?.parse::<usize>().ok();
        lists.iter().all(|&(list, count)| index(list).is_none_or(|index| index < count))
    };
    let whole = Weights::random("the random Flux", &unpack(include_bytes!("layout.tsv.gz")));
    Source::from(whole.renamed(|name| is_kept(name).then(|| name.to_owned())))
}
