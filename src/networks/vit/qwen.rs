//! The towers of Qwen2.5-VL (Bai et al., arXiv 2502.13923) and Qwen3-VL (arXiv 2511.21631): an image of any size as
//! tokens for their language models.

use std::collections::BTreeMap;
use std::num::NonZeroU8;

use image::RgbImage;
use serde::Deserialize;

use super::ImageTokens;
use super::{Config, Norm, Patch, Projector, Vit, in_squares, ours, with_paired_heads};
use crate::error::Result;
use crate::networks::resize::{Filter, resize};
use crate::nn::{Builder, Loader, Step};
use crate::ops::{Var, reshape, scatter_rows};
use crate::precision::Role;
use crate::weights::Weights;

/// An image whose sides differ by more is squashed to this, since transformers refuses it.
const MOST_ASPECT: f64 = 200.0;

#[derive(Clone, Deserialize)]
pub struct QwenConfig {
    spatial_merge_size: NonZeroU8,
    /// In pixels. Only Qwen2.5-VL has windows.
    window_size: Option<usize>,
    #[serde(default)]
    fullatt_block_indexes: Vec<usize>,
    #[serde(default)]
    deepstack_visual_indexes: Vec<usize>,
}

/// Makes one token of each square of patches.
struct Merger {
    norm: Norm,
    /// Of a patch, or of a whole square.
    norm_width: usize,
    projector: Projector,
}

impl Merger {
    fn new(builder: &Builder, norm_width: usize, inputs: usize, outputs: usize) -> Result<Self> {
        let (norm, layers) = match builder.optional("ln_q") {
            Some(norm) => (norm, ["mlp.0", "mlp.2"]),
            None => (builder.at("norm"), ["linear_fc1", "linear_fc2"]),
        };
        let projector = Projector::new(builder, layers, inputs, outputs)?;
        Ok(Self { norm: Norm::new(&norm, norm_width, 1e-6)?, norm_width, projector })
    }

    fn forward(&self, step: &Step, x: &Var) -> Var {
        let normal = self.norm.forward(step, &reshape(step.tape, x, self.norm_width));
        self.projector.forward(step, &reshape(step.tape, &normal, self.projector.inputs()))
    }
}

pub struct QwenTower {
    tower: Vit,
    config: QwenConfig,
    patch_side: usize,
    merger: Merger,
    /// For each of `deepstack_visual_indexes`.
    inner_mergers: Vec<Merger>,
}

impl QwenTower {
    /// The names in `file` have no prefix. `width` is the language model's.
    pub fn new(file: Weights, loader: &Loader, of_blocks: Config, config: QwenConfig, width: usize) -> Result<Self> {
        let weights = with_paired_heads(ours(file), of_blocks.heads);
        let builder = loader.builder(&weights, "", Role::Ordinary);
        let tower = Vit::new(&builder, of_blocks)?;
        let square = tower.width() * usize::from(config.spatial_merge_size.get()).pow(2);
        let inner_merger = |index| Merger::new(&builder.at("deepstack_merger_list").at(index), square, square, width);
        let own = Self {
            merger: Merger::new(&builder.at("merger"), tower.width(), square, width)?,
            inner_mergers: (0..config.deepstack_visual_indexes.len()).map(inner_merger).collect::<Result<_>>()?,
            patch_side: of_blocks.patch_side,
            tower,
            config,
        };
        builder.check_all_used().map(|()| own)
    }

    fn merged(&self) -> usize {
        self.config.spatial_merge_size.get().into()
    }

    /// The height and the width in tokens, with the image's shape and an area within the range.
    fn grid(&self, image: &RgbImage, [least, most]: [f64; 2]) -> [usize; 2] {
        let token_side = (self.patch_side * self.merged()) as f64;
        let longest = MOST_ASPECT * f64::from(image.height().min(image.width()));
        let sides = [image.height(), image.width()].map(|side| f64::from(side).min(longest));
        let scaled_to = |area: f64| sides.map(|side| side / (sides[0] * sides[1] / area).sqrt() / token_side);
        let nearest = sides.map(|side| (side / token_side).round_ties_even());
        let tokens = match nearest[0] * nearest[1] * token_side * token_side {
            area if area > most => scaled_to(most).map(f64::floor),
            area if area < least => scaled_to(least).map(f64::ceil),
            _ => nearest,
        };
        tokens.map(|side| (side as usize).max(1))
    }

    /// The patches of each window, with windows of one size together.
    fn windows(&self, grid: [usize; 2]) -> Vec<Vec<Patch>> {
        let merged = self.merged();
        let side = self.config.window_size.map_or(usize::MAX, |pixels| (pixels / merged / self.patch_side).max(1));
        let mut windows = BTreeMap::<_, Vec<_>>::new();
        for patch in in_squares(grid.map(|side| side * merged), merged) {
            windows.entry(patch.map(|place| place / merged / side)).or_default().push(patch);
        }
        let mut windows = Vec::from_iter(windows.into_values());
        windows.sort_by_key(Vec::len);
        windows
    }

    /// `areas` are the least and the most pixels that it sees.
    pub fn tokens(&self, step: &Step, image: &RgbImage, areas: [f64; 2]) -> Result<ImageTokens> {
        let merged = self.merged();
        let grid @ [rows, columns] = self.grid(image, areas);
        let image =
            resize(image, columns * merged * self.patch_side, rows * merged * self.patch_side, Filter::BICUBIC)?;
        let windows = self.windows(grid);
        let lengths = Vec::from_iter(windows.iter().map(Vec::len));
        let patches = windows.concat();
        let corners = patches.iter().step_by(merged * merged);
        let places = Vec::from_iter(corners.map(|[row, column]| row / merged * columns + column / merged));
        let merge = |merger: &Merger, x: &Var| scatter_rows(step.tape, &merger.forward(step, x), &places, places.len());

        let rotary = self.tower.rotary(&patches, 1.0);
        let whole = [patches.len()];
        let mut x = self.tower.embed(step, &image, &patches);
        let mut additions = Vec::new();
        for block in 0..self.tower.depth() {
            let seen = if self.config.fullatt_block_indexes.contains(&block) { &whole[..] } else { &lengths };
            x = self.tower.block(step, block, &x, Some(&rotary), seen);
            if let Some(index) = self.config.deepstack_visual_indexes.iter().position(|&own| own == block) {
                additions.push(merge(&self.inner_mergers[index], &x));
            }
        }
        Ok(ImageTokens { embeddings: merge(&self.merger, &x), additions, columns: Some(columns) })
    }
}
