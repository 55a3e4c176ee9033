//! Opens the vision tower of a Qwen that encodes text.

use std::num::NonZeroU8;

use serde::Deserialize;
use serde_json::json;

use super::component::Found;
use super::open::LlmKind;
use crate::networks::llm::Tower;
use crate::networks::vit::{self, Normalisation, QwenConfig};
use crate::ops::Activation;

const FIRST_LAYER: &str = "patch_embed.proj.weight";
const AS_FOR_CLIP: Normalisation =
    Normalisation { mean: [0.481_454_66, 0.457_827_5, 0.408_210_73], std: [0.268_629_54, 0.261_302_6, 0.275_777_1] };

#[derive(Deserialize)]
struct File {
    num_heads: NonZeroU8,
    patch_size: NonZeroU8,
    #[serde(flatten)]
    config: QwenConfig,
}

impl Found {
    /// A single file is taken for Qwen2.5-VL 7B or for Qwen3-VL 8B. The error says why there is none.
    pub fn tower(&self, kind: LlmKind) -> Result<Tower, String> {
        let origin = &self.weights.origin;
        let prefix = self.weights.tensors.keys().find_map(|name| name.strip_suffix(FIRST_LAYER)).ok_or_else(|| {
            format!("{origin} has no vision tower, which must see the reference images. Set text_encoder to a .safetensors file or a folder of the whole model: a GGUF file holds only its language half.")
        })?;
        let (published, normalisation) = match kind {
            LlmKind::Qwen25 => (
                json!({"num_heads": 16, "patch_size": 14, "spatial_merge_size": 2, "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}),
                AS_FOR_CLIP,
            ),
            _ => (
                json!({"num_heads": 16, "patch_size": 16, "spatial_merge_size": 2, "deepstack_visual_indexes": [8, 16, 24]}),
                Normalisation { mean: [0.5; 3], std: [0.5; 3] },
            ),
        };
        let File { num_heads, patch_size, config } = File::deserialize(
            self.config.as_ref().map_or(&published, |config| &config["vision_config"]),
        )
        .map_err(|cause| format!("The vision_config of {origin} cannot be read: {cause}. Download it again."))?;
        let of_blocks = vit::Config {
            heads: num_heads.get().into(),
            patch_side: patch_size.get().into(),
            epsilon: 1e-6,
            activation: Activation::TanhGelu,
            normalisation,
        };
        Ok(Tower { weights: self.weights.without_prefix(prefix), of_blocks, config })
    }
}
