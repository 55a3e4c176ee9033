//! Qwen-Image 2.1, which generates and edits, as diffusers' `QwenImage21Pipeline`.

mod transformer;
mod vae;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Pipeline, single_file};
use super::{FamilySpec, PublishedSize, Registration, TextSource, qwen_image};
use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::config::Block;
use crate::error::Result;
use crate::networks::llm::{Reading, Seeing};
use crate::weights::INDEX;
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Qwen-Image 2.1",
    pipelines: &["QwenImage21Pipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, VAE, LLM],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("qwen-image-2.1", include_str!("../../../configs/qwen-image-2.1-lora-12gb.toml"))],
};

const TRANSFORMER: Component = Component { marks: &["txt_in.text_norm."], ..Component::TRANSFORMER };
const VAE: Component = Component {
    usual_file: |_| {
        let id = "Comfy-Org/Qwen-Image-2.1/vae/qwen_image_2.1_vae_bf16.safetensors";
        Some(UsualFile { names: &["qwenimage21vae"], id })
    },
    ..qwen_image::VAE
};
pub(super) const LLM: Component = Component {
    tokenizer: Some("processor"),
    usual_file: |_| Some(UsualFile { names: &["qwen3vl8b", "qwen3vl8binstruct"], id: "Qwen/Qwen3-VL-8B-Instruct" }),
    ..Component::LLM
};

/// The model was trained with these words.
const INSTRUCTION: &str = "Comprehend and analyze the provided prompt.";

#[derive(Deserialize)]
struct Config {
    axes_dims_rope: [usize; 3],
    causal_condition: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { axes_dims_rope: [16, 56, 56], causal_condition: true }
    }
}

#[derive(Deserialize)]
struct Index {
    /// Only a distilled model has them.
    sample_sigmas: Option<Vec<f32>>,
}

fn text_encoder(components: &Components) -> Result<Seeing> {
    let llm = components.get(LLM);
    let usual = llm.llm(LlmKind::Qwen3Vl, components.plan.text_length.unwrap_or(512))?;
    let reading = Reading {
        chat: Some(|text| qwen_image::chat_after(INSTRUCTION, text)),
        dropped: usual.tokenizer.ids(&qwen_image::system_turn(INSTRUCTION), false)?.len(),
        llm: usual.llm.without_last_norm(),
        ..usual
    };
    Ok(Seeing {
        reading,
        tower: llm.tower(LlmKind::Qwen3Vl),
        label: |number| format!("{}<image{number}>", if number > 1 { " " } else { "" }),
        if_empty: " ",
        area: None,
        gives_images: false,
    })
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let config: Config = found.config()?;
    if !config.causal_condition {
        return Err(found.unsupported("one timestep for the text and the image"));
    }
    let own = single_file::split(found.weights.clone(), "img_mlp.gate_up", ["img_mlp.gate_layer", "img_mlp.proj"]);
    let head_width = own.get("transformer_blocks.0.attn.norm_q.weight")?.count();
    let axes = flow::rotary_axes(found, &config.axes_dims_rope, head_width, 10_000.0)?;
    let encoder = text_encoder(components)?;
    let text_width = encoder.reading.check()?;
    let vae = vae::open(components.get(VAE))?;
    let has_own_sigmas = components.source.json(INDEX)?.is_some_and(|index: Index| index.sample_sigmas.is_some());
    // Its sides are multiples of two latents, as those of other families are.
    let usual = FamilySpec::usual(FAMILY.name, "qwen-image-2.1", "https://github.com/QwenLM/Qwen-Image", &vae);
    let conventions = FlowConventions::usual(components, FlowSchedule::QWEN_IMAGES, 2.0, 1e4)?;
    Ok(Pipeline {
        spec: FamilySpec {
            usual_steps: 40,
            usual_guidance: 1.0,
            reads_references: true,
            sees_references: true,
            is_distilled: Some(has_own_sigmas || components.name().holds("turbo")),
            ..usual
        },
        conventions: FlowConventions { token_side: 1, ..conventions },
        vae,
        text: vec![TextSource::layerwise(&[components.get(LLM)], encoder.reading.length, encoder)],
        weights: found.placed(own),
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, usual.latent_channels, text_width, &axes)?))),
        targets: flow::lycoris_targets(&[("transformer_blocks", Some(Block::SINGLE))], Default::default()),
    })
}
