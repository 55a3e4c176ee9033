//! A vision transformer (Dosovitskiy et al., arXiv 2010.11929), as timm's `VisionTransformer` and `Eva`, and the
//! towers of transformers' SigLIP, Qwen2.5-VL and Qwen3-VL. Its tensors tell which parts it has. It never trains.

mod block;
mod classifier;
mod inner_norm;
mod names;
mod norm;
mod patches;
mod projector;
mod qwen;

pub use classifier::Classifier;
pub use names::{ours, with_paired_heads};
pub use norm::Norm;
pub use patches::{Normalisation, Patch, in_squares};
pub use projector::Projector;
pub use qwen::{QwenConfig, QwenTower};

use image::RgbImage;

use crate::device::{DType, Device};
use crate::error::Result;
use crate::nn::{Builder, Linear, Rotary, RotaryAxes, Step};
use crate::ops::{Activation, Var, add, stack_rows};
use crate::weights::Stored;
use block::Block;

const ROTARY_BASE: f64 = 10_000.0;

/// What its tensors do not tell.
#[derive(Clone, Copy)]
pub struct Config {
    pub heads: usize,
    pub patch_side: usize,
    pub epsilon: f32,
    pub activation: Activation,
    pub normalisation: Normalisation,
}

pub struct Vit {
    config: Config,
    patch_embedding: Linear,
    class_token: Option<Vec<f32>>,
    /// A row for any class token, and then for each patch of a square.
    positions: Option<Stored>,
    blocks: Vec<Block>,
    device: Device,
    dtype: DType,
}

impl Vit {
    /// The `builder`'s weights are as `ours` gives them.
    pub fn new(builder: &Builder, config: Config) -> Result<Self> {
        let embedder = builder.at("patch_embed.proj").delicate();
        let shape = &embedder.tensor("weight", &[None, None])?.shape;
        let width = shape[0];
        if !shape[1].is_multiple_of(3 * config.patch_side.pow(2)) {
            return Err(embedder.problem(&format!("does not take patches of {} pixels", config.patch_side)));
        }
        builder.heads(width, width / config.heads.max(1))?;
        let table = |name| builder.has_tensor(name).then(|| builder.tensor(name, &[None, Some(width)])).transpose();
        let blocks = builder.list("blocks").into_iter().map(|block| Block::new(&block, width, config));
        let vit = Self {
            config,
            patch_embedding: Linear::new(&embedder, shape[1], width)?,
            class_token: table("cls_token")?.map(Stored::to_vec),
            positions: table("pos_embed")?.cloned(),
            blocks: blocks.collect::<Result<_>>()?,
            device: builder.device().clone(),
            dtype: builder.wide_dtype(),
        };
        let side = vit.native_patches();
        match &vit.positions {
            Some(table) if side == 0 || table.shape[0] != vit.class_tokens() + side * side => {
                Err(builder.at("pos_embed").problem("has no row for each patch of a square"))
            }
            _ => Ok(vit),
        }
    }

    pub fn width(&self) -> usize {
        self.patch_embedding.outputs()
    }

    pub fn depth(&self) -> usize {
        self.blocks.len()
    }

    /// The tokens before the patches.
    pub fn class_tokens(&self) -> usize {
        self.class_token.iter().len()
    }

    /// The patches along a side of the square that it learnt its positions on.
    pub fn native_patches(&self) -> usize {
        self.positions.as_ref().map_or(0, |table| (table.shape[0] - self.class_tokens()).isqrt())
    }

    pub fn native_side(&self) -> usize {
        self.native_patches() * self.config.patch_side
    }

    /// Any class token, and then a token for each of `patches`, in their order.
    pub fn embed(&self, step: &Step, image: &RgbImage, patches: &[Patch]) -> Var {
        let Config { patch_side, normalisation, .. } = self.config;
        let inputs = self.patch_embedding.inputs();
        let values = patches::values(image, patches, patch_side, inputs, normalisation);
        let embedded = self.patch_embedding.forward(step, &self.device.upload(&values, inputs, self.dtype).into());
        let class_token = self.class_token.iter().map(|token| self.device.upload(token, self.width(), self.dtype));
        let tokens = stack_rows(step.tape, class_token.map(Var::from).chain([embedded]).collect());
        let Some(table) = self.positions.as_ref().map(Stored::to_vec) else { return tokens };

        let (of_class, of_square) = table.split_at(self.class_tokens() * self.width());
        let grid = [image.height(), image.width()].map(|side| side as usize / patch_side);
        let of_patches = patches::positions(of_square, self.native_patches(), self.width(), grid, patches);
        let positions = self.device.upload(&[of_class, &of_patches].concat(), self.width(), self.dtype);
        add(step.tape, &tokens, &positions.into(), 1.0)
    }

    /// Half of a head is rotated by a patch's row, and half by its column, each times `scale`.
    pub fn rotary(&self, patches: &[Patch], scale: f64) -> Rotary {
        let head_width = self.width() / self.config.heads;
        let axes = RotaryAxes::new(&[head_width / 2; 2], ROTARY_BASE).with_speeds(|_, speed| speed * scale);
        let places = std::iter::repeat_n(&[0, 0], self.class_tokens()).chain(patches);
        axes.at(&self.device, &Vec::from_iter(places.map(|patch| patch.map(usize::cast_signed))), head_width)
    }

    /// One block. `windows` are the lengths of the runs of tokens that see one another.
    pub fn block(&self, step: &Step, index: usize, x: &Var, rotary: Option<&Rotary>, windows: &[usize]) -> Var {
        self.blocks[index].forward(step, x, rotary, windows)
    }

    /// The first `depth` blocks, in which every token sees every other.
    pub fn forward(&self, step: &Step, x: Var, rotary: Option<&Rotary>, depth: usize) -> Var {
        let whole = [x.value.rows()];
        (0..depth).fold(x, |x, index| self.block(step, index, &x, rotary, &whole))
    }
}

/// What a tower gives a language model of one image.
pub struct ImageTokens {
    pub embeddings: Var,
    /// DeepStack's: each is added after one of the first layers.
    pub additions: Vec<Var>,
    /// The tokens in a row, for a model whose RoPE tells rows from columns.
    pub columns: Option<usize>,
}
