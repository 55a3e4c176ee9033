//! What each block's learning rate is multiplied by.

use std::ops::RangeInclusive;

use crate::config::setting::{Kind, Setting, choices};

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
