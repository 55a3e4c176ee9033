//! Qwen-Image-Edit, as diffusers' `QwenImageEditPipeline`; and its versions 2509 and 2511, as `QwenImageEditPlusPipeline`.

use serde::Deserialize;

use crate::components::{Components, Found, LlmKind};
use crate::error::Result;
use crate::networks::llm::{Reading, Seeing};
use crate::weights::INDEX;

/// An empty tensor in ComfyUI's files.
pub const MARK_OF_2511: &str = "__index_timestep_zero__";
/// The model was trained with these words.
const INSTRUCTION: &str = "Describe the key features of the input image (color, shape, size, texture, objects, \
    background), then explain how the user's text instruction should alter or modify the image. Generate a new image \
    that meets the user's requirements while maintaining consistency with the original input where appropriate.";
/// Those of the chat before the user's text.
const CHAT_TOKENS: usize = 64;
/// The later versions' tower sees a square of this side, in the reference's shape.
const SEEN_SIDE: usize = 384;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edit {
    First,
    Of2509,
    /// Its references are at sigma 0.
    Of2511,
}

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    class: String,
}

impl Edit {
    /// `None` for Qwen-Image itself. The files before 2511 have its tensors, so only their names tell.
    pub fn of(components: &Components, is_marked_as_2511: bool) -> Result<Option<Self>> {
        let name = components.name();
        let class = components.source.json(INDEX)?.map(|index: Index| index.class);
        Ok(match class.as_deref() {
            _ if is_marked_as_2511 => Some(Self::Of2511),
            Some("QwenImageEditPlusPipeline") => Some(Self::Of2509),
            Some("QwenImageEditPipeline") => Some(Self::First),
            Some(_) => None,
            None if name.holds("2511") => Some(Self::Of2511),
            None if name.holds("2509") => Some(Self::Of2509),
            None => (name.holds("imageedit") || name.holds("qwenedit")).then_some(Self::First),
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::First => "Qwen-Image-Edit",
            Self::Of2509 => "Qwen-Image-Edit 2509",
            Self::Of2511 => "Qwen-Image-Edit 2511",
        }
    }

    pub fn seeing(self, llm: &Found, reading: Reading) -> Seeing {
        Seeing {
            reading: Reading {
                chat: Some(|text| super::chat_after(INSTRUCTION, text)),
                dropped: CHAT_TOKENS,
                ..reading
            },
            tower: llm.tower(LlmKind::Qwen25),
            label: if self == Self::First { |_| String::new() } else { |number| format!("Picture {number}: ") },
            if_empty: "",
            area: (self != Self::First).then_some(SEEN_SIDE * SEEN_SIDE),
            gives_images: true,
        }
    }
}
