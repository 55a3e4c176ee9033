//! What differs from block to block: the learning rate, the rank and alpha.

use std::ops::RangeInclusive;

use super::MOST_RANK;
use crate::config::arguments::Arguments;
use crate::config::setting::{Kind, Setting, choices};
use crate::error::Problems;

choices!(Curve { Sine = "sine", Cosine = "cosine", Linear = "linear", ReverseLinear = "reverse_linear", Zeros = "zeros", });

/// A block of a denoiser, as kohya numbers them.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// In a U-Net, 0 on the way down, 1 in the middle and 2 on the way up. Flux has the other two.
    pub stage: usize,
    pub index: usize,
    /// The blocks in its stage.
    pub count: usize,
}

impl Block {
    pub const DOUBLE: usize = 3;
    pub const SINGLE: usize = 4;
    /// For each stage, the item of `network_args` that weighs or chooses its blocks.
    pub(super) const ARGUMENTS: [&str; 5] =
        ["down_lr_weight", "mid_lr_weight", "up_lr_weight", "train_double_block_indices", "train_single_block_indices"];

    /// In a list of all of a U-Net's blocks. SDXL's has its embeddings first and its last layer last.
    pub fn place(self) -> Option<usize> {
        let start = match (self.stage, self.count) {
            (0, 12) => 0,
            (0, _) => 1,
            (1, 1) => 12,
            (1, _) => 10,
            (2, _) => 13,
            _ => return None,
        };
        Some(start + self.index)
    }
}

/// Each list is empty, or has a number for each of a U-Net's blocks.
#[derive(Clone, Default)]
pub(super) struct BlockRanks {
    names: [&'static str; 2],
    pub ranks: Vec<u64>,
    pub alphas: Vec<f64>,
}

impl BlockRanks {
    pub const ARGUMENTS: [[&str; 2]; 2] = [["block_dims", "block_alphas"], ["conv_block_dims", "conv_block_alphas"]];

    pub fn take(names: [&'static str; 2], arguments: &mut Arguments) -> Self {
        let ranks: Vec<u64> = arguments.take(names[0]).unwrap_or_default();
        if ranks.iter().any(|&rank| rank > MOST_RANK as u64) {
            arguments.refuse(&format!("each of {} must be at most {MOST_RANK}.", names[0]));
        }
        Self { names, ranks, alphas: arguments.take(names[1]).unwrap_or_default() }
    }

    pub fn check(&self, blocks: &[Block], problems: &mut Problems) {
        let wanted = blocks.iter().find(|block| block.stage == 0).map(|block| if block.count == 12 { 25 } else { 23 });
        for (name, given) in self.names.into_iter().zip([self.ranks.len(), self.alphas.len()]) {
            let fault = match wanted {
                _ if given == 0 || Some(given) == wanted => continue,
                Some(wanted) => format!("has {given} numbers, and this model needs {wanted}. Give one for each block"),
                None => "is for a U-Net, which this model does not have. Remove it".to_owned(),
            };
            problems.refuse("network_args", format!("In network_args, {name} {fault}."));
        }
    }
}

/// The numbers of some blocks, or all of them.
pub(super) struct Chosen(pub Option<Vec<RangeInclusive<usize>>>);

impl Setting for Chosen {
    const KIND: Kind = Kind::Other("all, none, or numbers of blocks such as 0,4-7");

    fn read(value: &toml::Value) -> Option<Self> {
        let run = |text: &String| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|run: &RangeInclusive<usize>| !run.is_empty())
        };
        match value.as_str() {
            Some("all") => Some(Self(None)),
            Some("none") => Some(Self(Some(Vec::new()))),
            _ => Some(Self(Some(Vec::<String>::read(value)?.iter().map(run).collect::<Option<_>>()?))),
        }
    }

    fn write(&self) -> Option<toml::Value> {
        None
    }
}

#[derive(Clone)]
pub(super) enum BlockWeights {
    Chosen(Vec<RangeInclusive<usize>>),
    Each(Vec<f64>),
    Curve(Curve, f64),
}

impl Setting for BlockWeights {
    const KIND: Kind = Kind::Other(
        "numbers with commas between them, or one of sine, cosine, linear, reverse_linear and zeros, as in sine+0.25",
    );

    fn read(value: &toml::Value) -> Option<Self> {
        let curve = value.as_str().and_then(|text| {
            let (name, base) = text.split_once('+').unwrap_or((text, "0"));
            Some(Self::Curve(Curve::read(&name.into())?, f64::read(&base.into())?))
        });
        curve.or_else(|| Vec::read(value).map(Self::Each))
    }

    fn write(&self) -> Option<toml::Value> {
        None
    }
}

impl BlockWeights {
    pub(super) fn of(&self, Block { index, count, .. }: Block) -> f64 {
        let along = index as f64 / (count - 1).max(1) as f64;
        match *self {
            Self::Chosen(ref runs) => f64::from(runs.iter().any(|run| run.contains(&index))),
            Self::Each(ref weights) => weights.get(index).copied().unwrap_or(1.0),
            Self::Curve(Curve::Sine, base) => base + (along * std::f64::consts::FRAC_PI_2).sin(),
            Self::Curve(Curve::Cosine, base) => base + ((1.0 - along) * std::f64::consts::FRAC_PI_2).sin(),
            Self::Curve(Curve::Linear, base) => base + along,
            Self::Curve(Curve::ReverseLinear, base) => base + 1.0 - along,
            Self::Curve(Curve::Zeros, base) => base,
        }
    }
}
