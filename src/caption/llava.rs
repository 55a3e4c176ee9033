//! JoyCaption: LLaVA (Liu et al., arXiv 2304.08485) with SigLIP and Llama 3.1, as transformers'
//! `LlavaForConditionalGeneration`.

use image::RgbImage;

use super::captioner::Settings;
use super::files::ModelFiles;
use super::vision::{Piece, Vision, tower_config};
use crate::error::Result;
use crate::networks::resize::{Filter, resize};
use crate::networks::vit::Projector;
use crate::networks::vit::{self, Vit, in_squares};
use crate::nn::{Loader, Step};
use crate::precision::Role;

const BEFORE_IMAGE: &str = "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n\
    Cutting Knowledge Date: December 2023\nToday Date: 26 July 2024\n\nYou are a helpful image captioner.<|eot_id|>\
    <|start_header_id|>user<|end_header_id|>\n\n<|reserved_special_token_70|>";
const AFTER_IMAGE: &str = "<|reserved_special_token_71|>";

struct Llava {
    tower: Vit,
    /// The blocks that run.
    depth: usize,
    /// Of the image, which may be more than its whole patches cover.
    side: usize,
    filter: Filter,
    projector: Projector,
}

pub fn load(files: &ModelFiles, loader: &Loader, width: usize, _: &Settings) -> Result<Box<dyn Vision>> {
    let config = &files.config;
    if config["vision_config"]["model_type"] != "siglip_vision_model"
        || config["vision_feature_select_strategy"] != "full"
    {
        return Err(files.problem("is a LLaVA of another kind than JoyCaption"));
    }
    let weights = vit::ours(files.part_with("embeddings.position_embedding.weight")?);
    let tower = Vit::new(&loader.builder(&weights, "", Role::Ordinary), tower_config(files)?)?;
    // An index into transformers' hidden states, of which the first is the embedding.
    let layer = files.settings::<Option<isize>>(&config["vision_feature_layer"])?.unwrap_or(-2);
    let side = files.settings::<u16>(&files.processor["size"]["height"])?.into();
    if side / tower_config(files)?.patch_side != tower.native_patches() {
        return Err(files.problem("resizes images to another size than its tower's"));
    }
    let projector = files.part_with("linear_1.weight")?;
    let projector = loader.builder(&projector, "", Role::Ordinary);
    Ok(Box::new(Llava {
        depth: layer.rem_euclid(tower.depth().cast_signed() + 1).cast_unsigned(),
        side,
        filter: files.settings(&files.processor["resample"])?,
        projector: Projector::new(&projector, ["linear_1", "linear_2"], tower.width(), width)?,
        tower,
    }))
}

impl Vision for Llava {
    fn opening(&self, step: &Step, image: &RgbImage) -> Result<Vec<Piece>> {
        let image = resize(image, self.side, self.side, self.filter)?;
        let patches = in_squares([self.tower.native_patches(); 2], 1);
        let x = self.tower.forward(step, self.tower.embed(step, &image, &patches), None, self.depth);
        let tokens = self.projector.forward(step, &x);
        Ok(vec![Piece::Text(BEFORE_IMAGE.into()), tokens.into(), Piece::Text(AFTER_IMAGE.into())])
    }

    fn closing(&self) -> &'static str {
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    }

    fn endings(&self) -> &'static [&'static str] {
        &["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"]
    }
}
