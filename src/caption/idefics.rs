//! SmolVLM (Marafioti et al., arXiv 2504.05299), as transformers' `Idefics3ForConditionalGeneration`.

use std::num::{NonZeroU8, NonZeroU16};

use image::{RgbImage, imageops};
use serde::Deserialize;

use super::captioner::Settings;
use super::files::ModelFiles;
use super::vision::{Piece, Vision, tower_config};
use crate::error::Result;
use crate::networks::resize::{Filter, resize};
use crate::networks::vit::{self, Norm, Vit, in_squares};
use crate::nn::{Linear, Loader, Step};
use crate::ops::reshape;
use crate::precision::Role;

const AROUND: &str = "<fake_token_around_image>";

#[derive(Deserialize)]
struct Processor {
    size: Side,
    do_image_splitting: bool,
    resample: Filter,
}

#[derive(Deserialize)]
struct Side {
    longest_edge: NonZeroU16,
}

struct Idefics {
    tower: Vit,
    norm: Norm,
    /// The side, in patches, of the square that becomes one token.
    merged: usize,
    connector: Linear,
    processor: Processor,
}

pub fn load(files: &ModelFiles, loader: &Loader, width: usize, _: &Settings) -> Result<Box<dyn Vision>> {
    let config = tower_config(files)?;
    let weights = vit::ours(files.part_with("embeddings.position_embedding.weight")?);
    let builder = loader.builder(&weights, "", Role::Ordinary);
    let tower = Vit::new(&builder, config)?;
    let merged = usize::from(files.settings::<NonZeroU8>(&files.config["scale_factor"])?.get());
    if !tower.native_patches().is_multiple_of(merged) {
        return Err(files.problem("has a scale_factor that does not divide its tiles"));
    }
    let connector = files.part_with("modality_projection.proj.weight")?;
    let connector = loader.builder(&connector, "modality_projection.proj", Role::Ordinary).delicate();
    Ok(Box::new(Idefics {
        norm: Norm::new(&builder.at("norm"), tower.width(), config.epsilon)?,
        connector: Linear::new(&connector, merged * merged * tower.width(), width)?,
        processor: files.settings(&files.processor)?,
        merged,
        tower,
    }))
}

/// `image` with a long side of `long`, and a short one that `round` makes of the side that keeps its shape.
fn fitted(image: &RgbImage, long: usize, round: impl Fn(usize) -> usize, filter: Filter) -> Result<RgbImage> {
    let aspect = f64::from(image.width()) / f64::from(image.height());
    match aspect >= 1.0 {
        true => resize(image, long, round((long as f64 / aspect) as usize), filter),
        false => resize(image, round((long as f64 * aspect) as usize), long, filter),
    }
}

impl Idefics {
    fn tokens(&self, step: &Step, tile: &RgbImage) -> Piece {
        let patches = in_squares([self.tower.native_patches(); 2], self.merged);
        let x = self.tower.forward(step, self.tower.embed(step, tile, &patches), None, self.tower.depth());
        let squares = reshape(step.tape, &self.norm.forward(step, &x), self.connector.inputs());
        self.connector.forward(step, &squares).into()
    }
}

impl Vision for Idefics {
    fn opening(&self, step: &Step, image: &RgbImage) -> Result<Vec<Piece>> {
        let Processor { ref size, do_image_splitting, resample } = self.processor;
        let side = self.tower.native_side();
        let long = usize::from(size.longest_edge.get());
        let mut image = fitted(image, long, |short| short.next_multiple_of(2).max(1), resample)?;
        if do_image_splitting {
            image = fitted(&image, long.next_multiple_of(side), |short| short.max(1).next_multiple_of(side), resample)?;
        }

        let mut pieces = Vec::new();
        let mut text = "<|im_start|>User:".to_owned();
        let tile = side as u32;
        if do_image_splitting && image.dimensions() != (tile, tile) {
            for row in 0..image.height() / tile {
                for column in 0..image.width() / tile {
                    text += &format!("{AROUND}<row_{}_col_{}>", row + 1, column + 1);
                    pieces.push(Piece::Text(std::mem::take(&mut text)));
                    let own = imageops::crop_imm(&image, column * tile, row * tile, tile, tile);
                    pieces.push(self.tokens(step, &own.to_image()));
                }
                text.push('\n');
            }
            text.push('\n');
        }
        pieces.push(Piece::Text(format!("{text}{AROUND}<global-img>")));
        pieces.push(self.tokens(step, &resize(&image, side, side, resample)?));
        pieces.push(Piece::Text(AROUND.to_owned()));
        Ok(pieces)
    }

    fn closing(&self) -> &'static str {
        "<end_of_utterance>\nAssistant:"
    }

    fn endings(&self) -> &'static [&'static str] {
        &["<end_of_utterance>"]
    }
}
