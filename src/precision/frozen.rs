//! A weight that does not train.

use std::ops::Range;
use std::rc::Rc;

use super::Code;
use crate::config::Quantize;
use crate::device::{DType, Offloaded, Tensor};

/// How a model's frozen matrices are held.
#[derive(Clone, Copy)]
pub struct Holding {
    pub quantize: Quantize,
    /// How much of the model may stay on the device. The matrices that would pass it are offloaded.
    pub resident_bytes: u64,
}

impl Holding {
    pub const fn resident(quantize: Quantize) -> Self {
        Self { quantize, resident_bytes: u64::MAX }
    }
}

/// What turns rows of codes into a matrix.
pub struct Coding {
    pub code: Code,
    /// `Code::levels`, as a row of fp32.
    pub levels: Tensor,
    pub columns: usize,
    pub dtype: DType,
}

#[derive(Clone)]
enum Home {
    Device(Tensor),
    Away(Rc<Offloaded>),
}

/// A handle to a weight. Ops fetch it at each use, forward and backward, and have no way to
/// change its values or its dtype.
#[derive(Clone)]
pub struct Frozen {
    home: Home,
    rows: Range<usize>,
    coding: Option<Rc<Coding>>,
}

impl Frozen {
    pub fn new(tensor: Tensor) -> Self {
        Self { rows: 0..tensor.rows(), home: Home::Device(tensor), coding: None }
    }

    pub fn offloaded(tensor: Offloaded) -> Self {
        Self { rows: 0..tensor.rows(), home: Home::Away(Rc::new(tensor)), coding: None }
    }

    /// The same, where its rows are codes.
    pub fn coded(self, coding: Option<Coding>) -> Self {
        Self { coding: coding.map(Rc::new), ..self }
    }

    /// Part `index` of its rows, cut into `count` equal parts.
    pub fn part(&self, index: usize, count: usize) -> Self {
        let (first, rows) = (self.rows.start, self.rows.len() / count);
        Self { rows: first + index * rows..first + (index + 1) * rows, ..self.clone() }
    }

    /// On the device, as it is held.
    pub fn fetch(&self) -> (Tensor, Option<&Coding>) {
        let whole = match &self.home {
            Home::Device(tensor) => tensor.clone(),
            Home::Away(tensor) => tensor.fetch(),
        };
        (whole.slice_rows(self.rows.clone()), self.coding.as_deref())
    }
}
