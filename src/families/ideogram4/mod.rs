//! Ideogram 4 (github.com/ideogram-oss/ideogram4), as diffusers' `Ideogram4Pipeline` without the head that rewrites prompts.

mod guided;
mod names;
mod transformer;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Levels, Pipeline};
use super::{FamilySpec, Guidance, PublishedSize, Registration, TextSource, flux2, qwen_image21};
use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::config::PartOption;
use crate::error::{Error, Result};
use crate::networks::dit::{Order, patches};
use crate::networks::layerwise::{Embeddings, Layerwise, Text, Tokens};
use crate::networks::llm::Reading;
use crate::nn::{Loader, Pairing};
use guided::Guided;
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Ideogram 4",
    pipelines: &["Ideogram4Pipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, flux2::VAE, LLM, UNCONDITIONAL],
    open: |components| Ok(Box::new(Guided::new(open(components)?, components))),
    sizes: &[PublishedSize::folder("ideogram4", include_str!("../../../configs/ideogram4-lora-12gb.toml"))],
};

const TRANSFORMER: Component = Component { marks: &["embed_image_indicator."], ..Component::TRANSFORMER };
const LLM: Component = Component { tokenizer: None, ..qwen_image21::LLM };
const UNCONDITIONAL: Component = Component {
    folder: "unconditional_transformer",
    what: "unconditional transformer",
    options: &[PartOption::UnconditionalDit],
    is_optional: true,
    usual_file: |_| {
        let id = "Comfy-Org/Ideogram-4/diffusion_models/ideogram4_unconditional_fp8_scaled.safetensors";
        Some(UsualFile { names: &["ideogram4unconditional"], id })
    },
    ..TRANSFORMER
};
const DEPTHS: [usize; 13] = [1, 4, 7, 10, 13, 16, 19, 22, 25, 28, 31, 34, 36];
/// Those of the chat after the user's text.
const CLOSING_TOKENS: usize = 5;

#[derive(Deserialize)]
struct Config {
    rope_theta: f64,
    mrope_section: [usize; 3],
    #[serde(default = "usual_epsilon")]
    norm_eps: f32,
}

fn usual_epsilon() -> f32 {
    1e-5
}

impl Default for Config {
    fn default() -> Self {
        Self { rope_theta: 5e6, mrope_section: [24, 20, 20], norm_eps: usual_epsilon() }
    }
}

/// Gives the layers that are read as one.
struct Encoder(Reading);

impl Layerwise for Encoder {
    fn encode(&self, loader: &Loader, texts: &[Text]) -> Result<Vec<Embeddings>> {
        Ok(self.0.encode(loader, texts)?.into_iter().map(|layers| vec![Tokens::interleaved(&layers)]).collect())
    }

    fn truncates(&self, text: &str) -> bool {
        self.0.truncates(text)
    }
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    if components.source.file().is_some() && components.name().holds("unconditional") {
        return Err(Error::input(format!(
            "By its name, {} is the transformer that reads no text. Give it as unconditional_dit, and the other as the model.",
            found.weights.origin
        )));
    }
    let config: Config = found.config()?;
    let own = names::ours(found.weights.clone());
    let head_width = own.get("layers.0.attention.norm_q.weight")?.count();
    let axes = flow::rotary_axes(found, &[head_width], head_width, config.rope_theta)?;
    let axes = axes.interleaved(config.mrope_section).in_fp32().pairing(Pairing::Halves);
    let axes = axes.ok_or_else(|| found.unsupported(&format!("heads of {head_width}")))?;

    let llm = components.get(Component::LLM);
    let usual = llm.llm(LlmKind::Qwen3Vl, components.plan.text_length.unwrap_or(1024))?;
    let reading = Reading {
        llm: usual.llm.without_last_norm(),
        chat: Some(|text| format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")),
        closing: CLOSING_TOKENS,
        depths: DEPTHS.into(),
        ..usual
    };
    let text_width = DEPTHS.len() * reading.check()?;
    // diffusers' own VAE has its statistics in the order of these tokens. Any other is Flux.2's.
    let is_diffusers = !names::is_original(&found.weights) && components.get(Component::VAE).has_config();
    let vae = flux2::vae(components, None, if is_diffusers { Order::ByLatent } else { Order::ByChannel })?;
    let spec = FamilySpec {
        usual_steps: 48,
        usual_guidance: 7.0,
        usual_layers: "to_qkv,to_out.0",
        guidance: Guidance::Eased,
        ..FamilySpec::usual(FAMILY.name, "ideogram-4", "https://github.com/ideogram-oss/ideogram4", &vae)
    };
    let schedule = FlowSchedule::UNSHIFTED.with(Levels::LogitNormal { deviation: 1.5 });
    Ok(Pipeline {
        spec,
        conventions: FlowConventions {
            arrange_noise: |size, tokens| patches::from_tokens(Order::ByLatent, size, tokens),
            ..flux2::conventions(schedule)
        },
        vae,
        text: vec![TextSource::layerwise(&[llm], reading.length, Encoder(reading))],
        targets: names::targets(&own),
        weights: found.placed(own),
        transformer: Box::new(move |at| {
            Ok(Box::new(Transformer::new(at, spec.latent_channels, text_width, &axes, config.norm_eps)?))
        }),
    })
}
