//! Flux.2 and Flux.2 Klein (github.com/black-forest-labs/flux2), as diffusers' `Flux2Pipeline` and `Flux2KleinPipeline`.
//! They differ in their language model, and in how they are guided.

mod names;
mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Levels, Pipeline, Targets, single_file};
use super::{FamilySpec, Guidance, PublishedSize, Registration, TextSource, z_image};
use crate::adapters::{Naming, Target};
use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::config::{Block, Need};
use crate::error::Result;
use crate::networks::dit::{Order, patches};
use crate::networks::llm::{Padding, Reading};
use crate::networks::vae::{Autoencoder, Statistics, VaeConfig};
use crate::weights::{INDEX, Weights};
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Flux.2",
    pipelines: &["Flux2Pipeline"],
    is_in: |file| is_told_guidance(file) == Some(true),
    components: &[TRANSFORMER, VAE, MISTRAL],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("flux2", include_str!("../../../configs/flux2-lora-12gb.toml"))],
};
pub const KLEIN: Registration = Registration {
    name: "Flux.2 Klein",
    pipelines: &["Flux2KleinPipeline"],
    is_in: |file| is_told_guidance(file) == Some(false),
    components: &[TRANSFORMER, VAE, QWEN3],
    open: |components| Ok(Box::new(open_klein(components)?)),
    sizes: &[
        PublishedSize::folder("klein-4b", include_str!("../../../configs/klein-4b-lora-12gb.toml")),
        PublishedSize::folder("klein-9b", include_str!("../../../configs/klein-9b-lora-12gb.toml")),
    ],
};

const TRANSFORMER: Component = Component { marks: &["double_stream_modulation_img."], ..Component::TRANSFORMER };
pub(super) const VAE: Component = Component {
    usual_file: |_| {
        let names = &["flux2vae", "flux2ae", "fullencodersmalldecoder"];
        Some(UsualFile { names, id: "Comfy-Org/flux2-dev/split_files/vae/flux2-vae.safetensors" })
    },
    ..Component::VAE
};
const MISTRAL: Component = Component {
    usual_file: |_| {
        let id = "Comfy-Org/flux2-dev/split_files/text_encoders/mistral_3_small_flux2_bf16.safetensors";
        Some(UsualFile { names: &["mistral3smallflux2", "mistralsmall3224binstruct2506"], id })
    },
    ..Component::LLM
};
const QWEN3: Component = Component {
    usual_file: |file| {
        let text_width =
            names::ours(TRANSFORMER.inside(file)?).tensors.get("context_embedder.weight")?.shape.get(1).copied();
        Some(if text_width == Some(3 * 4096) {
            UsualFile { names: &["qwen38b"], id: "Qwen/Qwen3-8B" }
        } else {
            z_image::QWEN3_4B
        })
    },
    ..Component::LLM
};

/// `None` if `file` holds neither of the two.
fn is_told_guidance(file: &Weights) -> Option<bool> {
    TRANSFORMER.inside(file).map(|own| own.has("guidance_in.") || own.has("time_guidance_embed.guidance_embedder."))
}

/// Those of diffusers' scripts. Only a single block's last layer is called `attn.to_out`.
const USUAL_LAYERS: &str = "to_q,to_k,to_v,to_out.0,to_qkv_mlp_proj,attn.to_out";
/// The model was trained with these words.
const INSTRUCTION: &str = "You are an AI that reasons about image descriptions. You give structured responses \
    focusing on object relationships, object\nattribution and actions without speculation.";

#[derive(Deserialize)]
struct Config {
    axes_dims_rope: [usize; 4],
    rope_theta: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { axes_dims_rope: [32; 4], rope_theta: 2000.0 }
    }
}

#[derive(Default, Deserialize)]
struct Vae {
    batch_norm_eps: Option<f32>,
}

#[derive(Deserialize)]
struct Index {
    #[serde(default)]
    is_distilled: bool,
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let chat = |text: &str| {
        format!("<s>[SYSTEM_PROMPT]{INSTRUCTION}[/SYSTEM_PROMPT][INST]{}[/INST]", text.replace("[IMG]", ""))
    };
    assemble(components, FAMILY.name, "flux-2-dev", (LlmKind::Mistral, chat, [10, 20, 30]), Guidance::Told)
}

pub(super) fn open_klein(components: &Components) -> Result<Pipeline> {
    let chat =
        |text: &str| format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n");
    let name = components.name();
    let by_name = match () {
        () if name.holds("base") => Some(false),
        () => (name.holds("distill") || name.is_one_of(&["flux2klein4b", "flux2klein9b"])).then_some(true),
    };
    let tells = components.source.json(INDEX)?.map(|index: Index| index.is_distilled).or(by_name);
    let is_distilled = single_file::is_distilled(components, tells);
    let guidance = if is_distilled == Some(true) { Guidance::None } else { Guidance::Usual };
    let own = assemble(components, KLEIN.name, "flux-2-klein", (LlmKind::Qwen3, chat, [9, 18, 27]), guidance)?;
    Ok(Pipeline { spec: FamilySpec { is_distilled, ..own.spec }, ..own })
}

/// The language model, the chat that a text is put in, and the layers that are read.
type Text = (LlmKind, fn(&str) -> String, [usize; 3]);

fn assemble(
    components: &Components,
    name: &'static str,
    id: &'static str,
    (kind, chat, depths): Text,
    guidance: Guidance,
) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let config: Config = found.config()?;
    let own = names::ours(found.weights.clone());
    let head_width = own.get("transformer_blocks.0.attn.norm_q.weight")?.count();
    let axes = flow::rotary_axes(found, &config.axes_dims_rope, head_width, config.rope_theta)?;
    let llm = components.get(Component::LLM);
    let usual = llm.llm(kind, components.plan.text_length.unwrap_or(512))?;
    let reading = Reading { chat: Some(chat), padding: Padding::WithItsToken, depths: depths.into(), ..usual };
    let text_width = depths.len() * reading.check()?;
    let vae = vae(components, None, Order::ByChannel)?;
    let spec = FamilySpec {
        meets: match guidance {
            Guidance::Told => &[Need::FlowMatching, Need::TextLength, Need::DistilledGuidance],
            _ => &[Need::FlowMatching, Need::TextLength, Need::Distillable],
        },
        usual_steps: if guidance == Guidance::None { 4 } else { 50 },
        usual_guidance: 4.0,
        usual_layers: USUAL_LAYERS,
        guidance,
        reads_references: true,
        ..FamilySpec::usual(name, id, "https://github.com/black-forest-labs/flux2", &vae)
    };
    let schedule =
        FlowConventions::usual(components, FlowSchedule::BY_SIZE, 2.02_f64.exp(), 1e4)?.schedule.with(Levels::Fitted);
    Ok(Pipeline {
        spec,
        conventions: conventions(schedule),
        vae,
        text: vec![TextSource::layerwise(&[llm], reading.length, reading)],
        targets: targets(&own),
        weights: found.placed(own),
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, spec.latent_channels, text_width, &axes)?))),
    })
}

/// Of each family that has this VAE.
pub(super) fn conventions(schedule: FlowSchedule) -> FlowConventions {
    FlowConventions { trains_on_means: true, arrange_noise: patches::from_planes, ..FlowConventions::of(schedule) }
}

fn targets(weights: &Weights) -> Targets {
    let originals = names::map(weights.count("transformer_blocks"), weights.count("single_transformer_blocks"));
    let usual = flow::lycoris_targets(
        &[("transformer_blocks", Some(Block::DOUBLE)), ("single_transformer_blocks", Some(Block::SINGLE))],
        originals,
    );
    let conditioning = names::of_conditioning();
    Box::new(move |weights, site| {
        let original = site.path.strip_prefix("transformer.").and_then(|path| conditioning.theirs(path));
        let naming = original.map(|path| Naming::OnlyKohyas(format!("lora_unet_{}", path.replace('.', "_"))));
        let naming = naming.or(site.path.ends_with(names::LAST_MODULATION).then_some(Naming::SwappedInOriginal));
        let target = usual(weights, site)?;
        Some(Target { naming: naming.unwrap_or(target.naming), ..target })
    })
}

/// The statistics are those that a batch norm over tokens in this `order` has kept. An `epsilon` beats the config's.
pub(super) fn vae(components: &Components, epsilon: Option<f32>, order: Order) -> Result<Autoencoder> {
    let found = components.get(Component::VAE);
    let usual = found.vae(VaeConfig::unscaled(32))?;
    let batch_norm_eps = epsilon.or(found.config::<Vae>()?.batch_norm_eps).unwrap_or(1e-4);
    let means = found.weights.get("bn.running_mean")?.to_vec();
    let variances = found.weights.get("bn.running_var")?.to_vec();
    let deviations = Vec::from_iter(variances.iter().map(|variance| (variance + batch_norm_eps).sqrt()));
    usual.with_statistics(Statistics::of_tokens(&means, &deviations).in_order(order))
}
