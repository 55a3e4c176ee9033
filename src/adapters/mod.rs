//! Adapters: what trains, and its files. They know layers only by path, name and size.

mod bake;
mod blocks;
mod change;
mod contents;
mod control;
mod convert;
mod dense;
mod design;
mod difference;
mod dora;
mod factor;
pub mod formula;
mod glora;
pub mod header;
mod ia3;
mod joined;
mod layout;
mod lllite;
mod loha;
mod lokr;
mod lora;
mod low_rank;
mod measure;
mod merge;
mod module;
mod names;
mod network;
mod norm;
mod oft;
mod own;
mod resize;
mod stand_in;
mod sum;
mod summary;
mod svd;
#[cfg(test)]
mod tests;
mod tokens;

pub use bake::bake;
pub use blocks::BlockWeights;
pub use control::{Control, ControlKind, Fresh};
pub use convert::{convert, exact_dtype, unchanged};
pub use design::{AdapterFile, adapted_paths};
pub use difference::{Side, difference};
use factor::Factor;
pub use layout::{check_layout, unmapped_in_diffusers_layout};
pub use lllite::{Lllite, LlliteSite};
pub use measure::{Size, Sizes, measure};
pub use merge::{LoraWriter, Written, merge};
pub use network::{Network, TensorRates};
pub use resize::{Resized, is_plain, resize};
pub use stand_in::{Fitted, fit_targets, targets_by_name};
pub use summary::Summary;
pub use svd::{Keep, Kept};
pub use tokens::{Encoder, TokenNames, TokenRows, Tokens, Vocabulary};

use crate::config::{Block, Layer, Part};
use crate::nn::Site;
use crate::ops::{Tape, Var};

/// A layer as its family presents it to adapters.
#[derive(Clone)]
pub struct Target {
    pub site: Site,
    /// Its name in an adapter's file.
    pub name: String,
    pub part: Part,
    /// `None` for a layer that only an adapter from elsewhere changes.
    pub layer: Option<Layer>,
    pub block: Option<Block>,
    pub naming: Naming,
    /// Its path in a single file, where that is another.
    pub original: Option<String>,
}

/// What a module must be called in a file for ComfyUI to map it.
#[derive(Clone, PartialEq, Eq)]
pub enum Naming {
    /// The target's name, or in diffusers' layout its path.
    Usual,
    /// In diffusers' layout, the names from before PEFT, which diffusers still reads.
    BeforePeft,
    /// In diffusers' layout, its `original` path, which diffusers translates. A joined layer stays one.
    Original,
    /// This name in kohya's layout, and none in diffusers'.
    OnlyKohyas(String),
    /// A joined layer that other trainers adapt. What is made here goes under the names of its parts.
    OnlyOthers,
    /// As usual. Under its `original` path, the halves of its outputs have changed places.
    SwappedInOriginal,
}

/// One way to build a change to a weight from a few small matrices.
trait Kind {
    fn factors(&self) -> Vec<Factor>;
    /// The change before its scale, as `[outputs, taps * inputs]`.
    fn change(&self, tape: &Tape, factors: &[Var]) -> Var;
    /// What alpha is divided by, or `None` if the change is not scaled.
    fn rank(&self) -> Option<usize>;

    /// Whether its factors are just `down` and `up`, which can be applied without building the change.
    fn is_pair(&self) -> bool {
        false
    }

    /// Whether `change` takes the layer's weight, after the factors. If not, it is linear in each of them.
    fn reads_weight(&self) -> bool {
        false
    }

    /// What a file holds beside its factors, by their endings.
    fn numbers(&self, alpha: f32) -> Vec<(&'static str, f32)> {
        vec![(names::ALPHA, alpha)]
    }

    /// For a kind whose `alpha` in a file is no scale: puts what it means into the `factors` of that file.
    fn apply_alpha(&self, _factors: &mut [Factor], _alpha: f32) {}
}

/// The shape of a module's tensor in a file, by the ending of its name.
type Shapes<'a> = &'a dyn Fn(&str) -> Option<Vec<usize>>;
