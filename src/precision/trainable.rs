//! Values that train: fp32 by type, and stored in a few flat chunks.

use std::ops::Range;

use crate::device::{DType, Device, Tensor};

/// The values in a chunk of 64 MiB. A single module that is larger gets a chunk of its own.
const CHUNK_VALUES: usize = 16 << 20;

/// A matrix that will be trained. Its values are fp32 on every backend and under every
/// `mixed_precision`: there is no way to make one of another type, or to cast one.
///
/// ```
/// lorakiln::Trainable::new(4, 8, |values: &mut [f32]| values.fill(1.0));
/// ```
///
/// The same with fp16 values does not compile:
///
/// ```compile_fail,E0631
/// lorakiln::Trainable::new(4, 8, |values: &mut [half::f16]| values.fill(half::f16::ONE));
/// ```
pub struct Trainable {
    rows: usize,
    columns: usize,
    initialise: Initialise,
}

type Initialise = Box<dyn FnOnce(&mut [f32])>;

impl Trainable {
    /// `initialise` is given the values when they are placed on a device: all zero, and in rows
    /// that are padded to a multiple of four.
    pub fn new(rows: usize, columns: usize, initialise: impl FnOnce(&mut [f32]) + 'static) -> Self {
        Self { rows, columns, initialise: Box::new(initialise) }
    }

    fn count(&self) -> usize {
        self.rows * self.columns.next_multiple_of(4)
    }
}

/// A placed `Trainable`: views of its values and its gradients, inside their chunk.
#[derive(Clone)]
pub struct Parameter {
    values: Tensor,
    gradients: Option<Tensor>,
    pub chunk: usize,
    /// Where it starts in its chunk.
    pub start: usize,
    /// Without the padding.
    columns: usize,
}

impl Parameter {
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// `None` for an adapter that is loaded only to sample with.
    pub fn gradients(&self) -> Option<&Tensor> {
        self.gradients.as_ref()
    }

    pub fn first_rows(&self, rows: usize) -> Self {
        let gradients = self.gradients.as_ref().map(|gradients| gradients.slice_rows(0..rows));
        Self { values: self.values.slice_rows(0..rows), gradients, ..*self }
    }

    /// Where `rows` lie in the chunk.
    pub fn span(&self, rows: Range<usize>) -> Span {
        Span {
            chunk: self.chunk,
            start: self.start + rows.start * self.values.columns(),
            rows: rows.len(),
            is_transposed: false,
            columns: self.columns,
        }
    }
}

/// Rows of a matrix, inside a chunk.
#[derive(Clone, Debug)]
pub struct Span {
    pub chunk: usize,
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
    /// Its rows are a layer's inputs, and not its outputs.
    pub is_transposed: bool,
}

impl Span {
    pub fn pitch(&self) -> usize {
        self.columns.next_multiple_of(4)
    }

    pub fn values(&self) -> Range<usize> {
        self.start..self.start + self.rows * self.pitch()
    }
}

/// Values that always move together, at one learning rate. Each parameter group counts its own steps.
#[derive(Clone, Debug)]
pub struct ParamGroup {
    pub lr: f64,
    /// It moves only in steps that use at least this rank.
    pub least_rank: usize,
    /// It is finished once this share of the run is done.
    pub share: f64,
    /// Or after this step.
    pub last_step: Option<usize>,
    pub spans: Vec<Span>,
}

impl ParamGroup {
    pub fn is_finished(&self, steps_done: usize, share_done: f64) -> bool {
        share_done >= self.share || self.last_step.is_some_and(|last| steps_done >= last)
    }
}

/// One row of values, and one of their gradients. A value that gets no gradient has a zero there.
pub struct Chunk {
    values: Tensor,
    gradients: Option<Tensor>,
}

impl Chunk {
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    pub fn gradients(&self) -> Option<&Tensor> {
        self.gradients.as_ref()
    }
}

pub struct Parameters {
    device: Device,
    chunks: Vec<Chunk>,
}

impl Parameters {
    /// Places the matrices of each module one after the other, in one chunk.
    pub fn place(device: &Device, modules: Vec<Vec<Trainable>>, with_gradients: bool) -> (Self, Vec<Vec<Parameter>>) {
        let mut groups: Vec<(usize, Vec<Vec<Trainable>>)> = Vec::new();
        for module in modules {
            let count = module.iter().map(Trainable::count).sum::<usize>();
            match groups.last_mut().filter(|(used, _)| used + count <= CHUNK_VALUES) {
                Some((used, group)) => {
                    *used += count;
                    group.push(module);
                }
                None => groups.push((count, vec![module])),
            }
        }

        let mut chunks = Vec::new();
        let mut placed = Vec::new();
        for (index, (count, group)) in groups.into_iter().enumerate() {
            let shapes: Vec<Vec<_>> = group
                .iter()
                .map(|module| module.iter().map(|matrix| (matrix.count(), matrix.columns)).collect())
                .collect();
            let values = device.filled(1, count, DType::F32, |bytes| {
                let mut rest: &mut [f32] = bytemuck::cast_slice_mut(bytes);
                for matrix in group.into_iter().flatten() {
                    let (own, after) = rest.split_at_mut(matrix.count());
                    (matrix.initialise)(own);
                    rest = after;
                }
            });
            let gradients = with_gradients.then(|| device.zeros(1, count, DType::F32));
            let mut end = 0;
            placed.extend(shapes.into_iter().map(|shapes| {
                let placed = shapes.into_iter().map(|(count, columns)| {
                    let start = end;
                    end += count;
                    let view = |chunk: &Tensor| chunk.slice_columns(start..end).reshape(columns.next_multiple_of(4));
                    Parameter {
                        values: view(&values),
                        gradients: gradients.as_ref().map(view),
                        chunk: index,
                        start,
                        columns,
                    }
                });
                placed.collect()
            }));
            chunks.push(Chunk { values, gradients });
        }
        (Self { device: device.clone(), chunks }, placed)
    }

    /// Places `matrices` in one more chunk, with gradients.
    pub fn add_chunk(&mut self, device: &Device, matrices: Vec<Trainable>) -> Vec<Parameter> {
        let chunk = self.chunks.len();
        let (more, placed) = Self::place(device, vec![matrices], true);
        self.chunks.extend(more.chunks);
        placed.into_iter().flatten().map(|own| Parameter { chunk, ..own }).collect()
    }

    /// The one that computes with them, or its host.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }
}
