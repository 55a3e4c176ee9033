//! A weight that does not train.

use std::ops::Range;
use std::rc::Rc;

use super::Code;
use crate::config::Quantize;
use crate::device::{DType, Offloaded, Tensor};

/// How a model's frozen matrices are held.
#[derive(Clone, Copy)]
pub struct WeightPlacement {
    pub quantize: Quantize,
    /// How much of the model may stay on the device. The matrices that would pass it are offloaded.
    pub resident_bytes: u64,
}

impl WeightPlacement {
    pub const fn resident(quantize: Quantize) -> Self {
        Self { quantize, resident_bytes: u64::MAX }
    }
}

/// How a row's values are packed into 32-bit words. `levels` is a row of fp32 with a value for each code.
pub enum Format {
    /// As `Code::encode` writes them.
    Quantised {
        code: Code,
        levels: Tensor,
    },
    /// As a file holds them.
    Fp8 {
        levels: Tensor,
    },
    Bf16,
}

impl Format {
    pub fn bits(&self) -> usize {
        match self {
            Self::Quantised { code, .. } => code.bits(),
            Self::Fp8 { .. } => 8,
            Self::Bf16 => 16,
        }
    }

    pub fn levels(&self) -> Option<&Tensor> {
        match self {
            Self::Quantised { levels, .. } | Self::Fp8 { levels } => Some(levels),
            Self::Bf16 => None,
        }
    }

    /// If its rows have scales: the word at which they start, and the values that share each.
    pub fn scales(&self, columns: usize) -> Option<(usize, usize)> {
        match self {
            Self::Quantised { code, .. } => Some((code.code_words(columns), code.block())),
            Self::Fp8 { .. } | Self::Bf16 => None,
        }
    }

    pub fn row_words(&self, columns: usize) -> usize {
        match self {
            Self::Quantised { code, .. } => code.row_words(columns),
            Self::Fp8 { .. } | Self::Bf16 => columns * self.bits() / 32,
        }
    }
}

/// What turns a matrix as it is stored into the one that a product multiplies.
pub struct Coding {
    /// Without one, it is stored as plain values.
    pub format: Option<Format>,
    pub columns: usize,
    pub dtype: DType,
    /// What each value is multiplied by.
    pub factor: f32,
}

/// A weight on the device. Its true values are `scale` times what `coding` makes of `stored`.
pub struct Fetched {
    pub stored: Tensor,
    pub coding: Option<Rc<Coding>>,
    pub scale: f32,
}

#[derive(Clone)]
enum Home {
    Device(Tensor),
    Away(Offloaded),
}

/// A handle to a weight. Ops fetch it at each use, forward and backward, and have no way to
/// change its values or its dtype.
#[derive(Clone)]
pub struct Frozen {
    home: Home,
    rows: Range<usize>,
    coding: Option<Rc<Coding>>,
    scale: f32,
}

impl Frozen {
    pub fn new(tensor: Tensor) -> Self {
        Self { rows: 0..tensor.rows(), home: Home::Device(tensor), coding: None, scale: 1.0 }
    }

    pub fn offloaded(tensor: Offloaded) -> Self {
        Self { rows: 0..tensor.rows(), home: Home::Away(tensor), coding: None, scale: 1.0 }
    }

    /// The same, where its rows are codes.
    pub fn coded(self, coding: Option<Coding>) -> Self {
        Self { coding: coding.map(Rc::new), ..self }
    }

    /// The same, where its values have been divided by `scale`.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Part `index` of its rows, cut into `count` equal parts.
    pub fn part(&self, index: usize, count: usize) -> Self {
        let first = self.rows.start;
        let rows = self.rows.len() / count;
        Self { rows: first + index * rows..first + (index + 1) * rows, ..self.clone() }
    }

    /// On the device, as it is held.
    pub fn fetch(&self) -> Fetched {
        let whole = match &self.home {
            Home::Device(tensor) => tensor.clone(),
            Home::Away(tensor) => tensor.fetch(),
        };
        Fetched { stored: whole.slice_rows(self.rows.clone()), coding: self.coding.clone(), scale: self.scale }
    }
}
