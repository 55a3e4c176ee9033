//! Qwen-Image (Wu et al., arXiv 2508.02324), as diffusers' `QwenImagePipeline`, and the models that edit with its layers.

mod edit;
mod transformer;
pub(super) mod vae;

use serde::Deserialize;

use super::flow::{self, FlowConventions, FlowSchedule, Pipeline};
use super::{FamilySpec, Guidance, PublishedSize, Registration, TextSource};
use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::config::Block;
use crate::error::Result;
use crate::networks::llm::Reading;
use edit::Edit;
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Qwen-Image",
    pipelines: &["QwenImagePipeline", "QwenImageImg2ImgPipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, VAE, LLM],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[
        PublishedSize::folder("qwen-image", include_str!("../../../configs/qwen-image-lora-12gb.toml")),
        PublishedSize::folder("qwen-image-edit", include_str!("../../../configs/qwen-image-edit-lora-12gb.toml")),
    ],
};

const TRANSFORMER: Component = Component { marks: &["transformer_blocks.0.img_mod.1."], ..Component::TRANSFORMER };
pub(super) const VAE: Component = Component {
    marks: &["decoder.conv1.", "decoder.norm_out.gamma"],
    usual_file: |_| {
        let id = "Comfy-Org/Qwen-Image_ComfyUI/split_files/vae/qwen_image_vae.safetensors";
        Some(UsualFile { names: &["qwenimagevae"], id })
    },
    ..Component::VAE
};
const LLM: Component = Component {
    usual_file: |_| {
        let id = "Comfy-Org/Qwen-Image_ComfyUI/split_files/text_encoders/qwen_2.5_vl_7b_fp8_scaled.safetensors";
        Some(UsualFile { names: &["qwen25vl7b", "qwen25vl7binstruct"], id })
    },
    ..Component::LLM
};

/// The model was trained with these words.
const INSTRUCTION: &str = "Describe the image by detailing the color, shape, size, texture, quantity, text, \
    spatial relationships of the objects and background:";
/// Those of the chat before the user's text.
pub(super) const CHAT_TOKENS: usize = 34;

#[derive(Deserialize)]
struct Config {
    axes_dims_rope: [usize; 3],
    #[serde(default)]
    zero_cond_t: bool,
    #[serde(default)]
    use_layer3d_rope: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { axes_dims_rope: [16, 56, 56], zero_cond_t: false, use_layer3d_rope: false }
    }
}

pub(super) fn system_turn(instruction: &str) -> String {
    format!("<|im_start|>system\n{instruction}<|im_end|>\n")
}

pub(super) fn user_turn(text: &str) -> String {
    format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
}

pub(super) fn chat_after(instruction: &str, text: &str) -> String {
    system_turn(instruction) + &user_turn(text)
}

pub(super) fn chat(text: &str) -> String {
    chat_after(INSTRUCTION, text)
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(Component::TRANSFORMER);
    let config: Config = found.config()?;
    if config.use_layer3d_rope {
        return Err(found.unsupported("a transformer for layers"));
    }
    let mut own = found.weights.clone();
    let is_marked = own.tensors.remove(edit::MARK_OF_2511).is_some();
    let edit = Edit::of(components, config.zero_cond_t || is_marked)?;
    let head_width = found.weights.get("transformer_blocks.0.attn.norm_q.weight")?.count();
    let axes = flow::rotary_axes(found, &config.axes_dims_rope, head_width, 10_000.0)?;
    let llm = components.get(Component::LLM);
    let usual = llm.llm(LlmKind::Qwen25, components.plan.text_length.unwrap_or(512))?;
    let reading = Reading { chat: Some(chat), dropped: CHAT_TOKENS, ..usual };
    let text_width = reading.check()?;
    let vae = vae::open(components.get(Component::VAE))?;
    let text = match edit {
        Some(edit) => TextSource::layerwise(&[llm], reading.length, edit.seeing(llm, reading)),
        None => TextSource::layerwise(&[llm], reading.length, reading),
    };
    let usual = FamilySpec::usual(
        edit.map_or(FAMILY.name, Edit::name),
        "qwen-image",
        "https://github.com/QwenLM/Qwen-Image",
        &vae,
    );
    Ok(Pipeline {
        spec: FamilySpec {
            usual_guidance: 4.0,
            guidance: Guidance::Renormalised,
            reads_references: edit.is_some(),
            sees_references: edit.is_some(),
            ..usual
        },
        conventions: FlowConventions::usual(components, FlowSchedule::QWEN_IMAGES, 1.15_f64.exp(), 1e4)?,
        vae,
        text: vec![text],
        weights: found.placed(own),
        transformer: Box::new(move |at| {
            Ok(Box::new(Transformer::new(at, usual.latent_channels, text_width, &axes, edit == Some(Edit::Of2511))?))
        }),
        targets: flow::lycoris_targets(&[("transformer_blocks", Some(Block::DOUBLE))], Default::default()),
    })
}
