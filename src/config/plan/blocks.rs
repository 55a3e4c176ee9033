//! What each U-Net block's rate is multiplied by.

use crate::config::setting::{Setting, choices};

choices!(Curve { Sine = "sine", Cosine = "cosine", Linear = "linear", ReverseLinear = "reverse_linear", Zeros = "zeros", });

/// A U-Net block, as kohya numbers them for block weights.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// 0 on the way down, 1 in the middle, 2 on the way up.
    pub stage: usize,
    pub index: usize,
    /// The blocks in its stage.
    pub count: usize,
}

#[derive(Clone)]
pub(super) enum BlockWeights {
    Each(Vec<f64>),
    Curve(Curve, f64),
}

impl Setting for BlockWeights {
    fn expected() -> String {
        "numbers with commas between them, or one of sine, cosine, linear, reverse_linear and zeros, as in sine+0.25"
            .into()
    }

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
            Self::Each(ref weights) => weights.get(index).copied().unwrap_or(1.0),
            Self::Curve(Curve::Sine, base) => base + (along * std::f64::consts::FRAC_PI_2).sin(),
            Self::Curve(Curve::Cosine, base) => base + ((1.0 - along) * std::f64::consts::FRAC_PI_2).sin(),
            Self::Curve(Curve::Linear, base) => base + along,
            Self::Curve(Curve::ReverseLinear, base) => base + 1.0 - along,
            Self::Curve(Curve::Zeros, base) => base,
        }
    }
}
