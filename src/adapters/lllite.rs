//! kohya's ControlNet-LLLite: small networks that add to the inputs of a denoiser's attention.

use super::module::sample_kept;
use super::{Control, ControlKind, Fresh};
use crate::config::LlliteSizes;
use crate::error::{Error, Result};
use crate::nn::{Adapter, Adapters, Builder, Changes, Conv, Linear, Step};
use crate::ops::{self, Activation, Var};
use crate::random::Purpose;
use crate::weights::Weights;

/// A Linear that reads a row for each patch of the image.
#[derive(Clone)]
pub struct LlliteSite {
    pub path: String,
    /// Its module's name in a file.
    pub name: String,
    pub inputs: usize,
    /// Pixels along the side of a patch.
    pub patch_side: usize,
    /// Whether a new network has a module here.
    pub is_usual: bool,
}

impl LlliteSite {
    /// The size and stride of each convolution, down to one patch.
    fn kernels(&self) -> Option<&'static [usize]> {
        [&[4, 2][..], &[4, 4], &[4, 4, 2]].into_iter().find(|sides| sides.iter().product::<usize>() == self.patch_side)
    }
}

pub struct Lllite(pub Vec<LlliteSite>);

impl Lllite {
    pub const PREFIX: &str = "lllite_";

    /// The `embedding` and the `rank` of the network in `file`.
    pub fn sizes(file: &Weights) -> Option<[usize; 2]> {
        let (_, mid) = file.under(Self::PREFIX).find(|(name, _)| name.ends_with(".mid.0.weight"))?;
        let &[rank, joined] = &mid.shape[..] else { return None };
        Some([joined.checked_sub(rank)?, rank])
    }

    /// A network that changes nothing yet. Sizes that are not given are those of kohya's published ones.
    pub fn fresh(self, sizes: LlliteSizes, seed: u64) -> Result<Control> {
        let embedding = sizes.embedding.unwrap_or(32);
        let rank = sizes.rank.unwrap_or(64);
        let mut fresh = Fresh { weights: Weights { origin: "The new LLLite".into(), ..Weights::default() }, seed };
        for site in self.0.iter().filter(|site| site.is_usual) {
            let Some(kernels) = site.kernels() else { continue };
            let mut layer = |name: &str, shape: &[usize], weight: f32| {
                fresh.layer(&format!("{}.{name}", site.name), shape, [weight, 1.0]);
            };
            for (index, &side) in kernels.iter().enumerate() {
                let inputs = if index == 0 { 3 } else { embedding / 2 };
                let outputs = if index + 1 == kernels.len() { embedding } else { embedding / 2 };
                layer(&format!("conditioning1.{}", 2 * index), &[outputs, inputs, side, side], 1.0);
            }
            layer("down.0", &[rank, site.inputs], 1.0);
            layer("mid.0", &[rank, rank + embedding], 1.0);
            layer("up.0", &[site.inputs, rank], 0.0);
        }
        if fresh.weights.tensors.is_empty() {
            return Err(Error::input("This model has no layer that LLLite can change. Use a full ControlNet."));
        }
        Control::new(self, fresh.weights)
    }
}

impl ControlKind for Lllite {
    fn attach(&self, builder: &Builder, adapters: &mut Adapters, strength: f32, dropout: f64) -> Result<()> {
        for (number, site) in self.0.iter().enumerate() {
            let Some((builder, kernels)) = builder.optional(&site.name).zip(site.kernels()) else { continue };
            let mut embed = Vec::new();
            let mut width = 3;
            for (index, &side) in kernels.iter().enumerate() {
                embed.push(Conv::new(&builder.at("conditioning1").at(2 * index), width, None, side)?);
                width = embed[index].outputs();
            }
            let down = Linear::new(&builder.at("down.0"), site.inputs, None)?;
            let mid = Linear::new(&builder.at("mid.0"), width + down.outputs(), None)?;
            let up = Linear::new(&builder.at("up.0"), mid.outputs(), site.inputs)?;
            adapters.attach(&site.path, Module { kernels, embed, down, mid, up, strength, dropout, number });
        }
        Ok(())
    }

    fn modules(&self, weights: &Weights) -> usize {
        weights.tensors.keys().filter(|name| name.ends_with(".up.0.weight")).count()
    }
}

struct Module {
    kernels: &'static [usize],
    embed: Vec<Conv>,
    down: Linear,
    mid: Linear,
    up: Linear,
    strength: f32,
    dropout: f64,
    number: usize,
}

impl Adapter for Module {
    fn changes(&self) -> Changes {
        Changes::Input
    }

    fn change_input(&self, step: &Step, x: Var) -> Var {
        let Some(controls) = step.controls else { return x };
        let tape = step.tape;
        let relu = |x: Var| ops::activate(step.tape, &x, Activation::Relu);
        let first = self.embed[0].over_patches(step, &controls.in_patches(self.kernels).into());
        let embedded = self.embed[1..].iter().fold(first, |hidden, conv| conv.over_patches(step, &relu(hidden)));
        let mut hidden = ops::join_columns(tape, &embedded, &relu(self.down.forward(step, &x)));
        hidden = relu(self.mid.forward(step, &hidden));

        let rows = hidden.value.rows();
        let columns = hidden.value.columns();
        if let Some(kept) = sample_kept(self.number, step.choices, Purpose::NeuronDropout, self.dropout, rows * columns)
        {
            let kept = x.value.device().upload(&kept, columns, x.value.dtype()).into();
            hidden = ops::gate(tape, &ops::join_columns(tape, &hidden, &kept), Activation::Identity);
        }
        ops::add(tape, &x, &self.up.forward(step, &hidden), self.strength)
    }
}
