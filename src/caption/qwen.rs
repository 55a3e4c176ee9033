//! Qwen2.5-VL (Bai et al., arXiv 2502.13923) and Qwen3-VL (arXiv 2511.21631), as transformers'
//! `Qwen2_5_VLForConditionalGeneration` and `Qwen3VLForConditionalGeneration`.

use image::RgbImage;

use super::captioner::Settings;
use super::files::ModelFiles;
use super::vision::{Piece, Vision, tower_config};
use crate::error::Result;
use crate::networks::vit::QwenTower;
use crate::nn::{Loader, Step};

/// Qwen2.5-VL's chat template adds it, and Qwen3-VL's adds none.
const SYSTEM_TURN: &str = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n";

struct Qwen {
    tower: QwenTower,
    /// The least and the most pixels.
    areas: [f64; 2],
    system_turn: &'static str,
}

pub fn load(files: &ModelFiles, loader: &Loader, width: usize, settings: &Settings) -> Result<Box<dyn Vision>> {
    let config = files.settings(&files.config["vision_config"])?;
    let weights = files.part_with("patch_embed.proj.weight")?;
    let area = |old: &str, new: &str| {
        files.settings::<f64>(
            files.processor.get(old).filter(|own| own.is_number()).unwrap_or(&files.processor["size"][new]),
        )
    };
    let most = area("max_pixels", "longest_edge")?.min(settings.resolution.pow(2) as f64);
    Ok(Box::new(Qwen {
        tower: QwenTower::new(weights, loader, tower_config(files)?, config, width)?,
        areas: [area("min_pixels", "shortest_edge")?.min(most), most],
        system_turn: if files.config["model_type"] == "qwen2_5_vl" { SYSTEM_TURN } else { "" },
    }))
}

impl Vision for Qwen {
    fn opening(&self, step: &Step, image: &RgbImage) -> Result<Vec<Piece>> {
        Ok(vec![
            Piece::Text(format!("{}<|im_start|>user\n<|vision_start|>", self.system_turn)),
            Piece::Image(self.tower.tokens(step, image, self.areas)?),
            Piece::Text("<|vision_end|>".into()),
        ])
    }

    fn closing(&self) -> &'static str {
        "<|im_end|>\n<|im_start|>assistant\n"
    }

    fn endings(&self) -> &'static [&'static str] {
        &["<|im_end|>", "<|endoftext|>"]
    }
}
