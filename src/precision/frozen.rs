//! A weight that does not train.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use crate::config::Quantize;
use crate::device::{DType, Device, Offloaded, Tensor};
use crate::weights::Packing;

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

/// Neighbouring rows of a matrix that are packed alike.
#[derive(Clone)]
pub struct PackedRun {
    pub packing: Arc<Packing>,
    pub rows: usize,
    /// In the matrix as it is stored.
    pub first_byte: usize,
    /// A row of fp32: the levels, any scales of the columns, and any of the rows.
    pub table: Tensor,
    /// Where the table has the first row's scale.
    pub first_scale: Option<usize>,
}

impl PackedRun {
    pub fn new(device: &Device, packing: Arc<Packing>, rows: usize, row_scales: Vec<f32>) -> Self {
        let shared = packing.levels.len() + packing.column_scales.len();
        let first_scale = (!row_scales.is_empty()).then_some(shared);
        let mut table = [&packing.levels[..], &packing.column_scales, &row_scales].concat();
        table.resize(table.len().max(1).next_multiple_of(4), 0.0);
        Self { table: device.upload(&table, table.len(), DType::F32), packing, rows, first_byte: 0, first_scale }
    }
}

/// What turns a matrix as it is stored into the one that a product multiplies.
pub struct Coding {
    /// Without any, it is stored as plain values. With them, as bytes, which travel as one row of fp32.
    pub runs: Vec<PackedRun>,
    pub rows: usize,
    pub columns: usize,
    pub dtype: DType,
    /// What each value is multiplied by.
    pub factor: f32,
}

impl Coding {
    /// The same for only some of the rows.
    fn of_rows(&self, rows: Range<usize>) -> Self {
        let mut first = 0;
        let mut runs = Vec::new();
        for run in &self.runs {
            let skipped = rows.start.saturating_sub(first);
            let kept = rows.end.saturating_sub(first).min(run.rows).saturating_sub(skipped);
            let first_byte = run.first_byte + skipped * run.packing.scheme.row_bytes(self.columns);
            let first_scale = run.first_scale.map(|place| place + skipped);
            runs.extend((kept > 0).then(|| PackedRun { rows: kept, first_byte, first_scale, ..run.clone() }));
            first += run.rows;
        }
        Self { runs, rows: rows.len(), ..*self }
    }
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

    /// Its rows are cut into `count` equal parts, and it keeps those of `parts`.
    pub fn part(&self, parts: Range<usize>, count: usize) -> Self {
        let share = |rows: usize| parts.start * rows / count..parts.end * rows / count;
        let coding = self.coding.as_ref().map(|coding| Rc::new(coding.of_rows(share(coding.rows))));
        let own = share(self.rows.len());
        let is_packed = coding.as_ref().is_some_and(|coding| !coding.runs.is_empty());
        let rows = if is_packed { self.rows.clone() } else { self.rows.start + own.start..self.rows.start + own.end };
        Self { rows, coding, ..self.clone() }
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
