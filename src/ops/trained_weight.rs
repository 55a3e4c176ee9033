//! A weight whose own values train. They are fp32, on the device or in the host's memory.

use std::cell::RefCell;
use std::rc::Rc;

use rayon::prelude::*;

use super::kernels::Combine;
use super::{Kernel, copy};
use crate::device::{DType, Device, Tensor};
use crate::precision::Parameter;

/// Gradients wait on the device until they are this large together, so that small ones share a wait.
const MOST_WAITING_BYTES: usize = 64 << 20;

/// Writes a gradient from its terms, plus any addend, to the last tensor.
pub(super) type AddGradient<'a> = &'a dyn Fn(&Tensor, Option<&Tensor>, &Tensor);

/// Carries gradients from a device to values in its host's memory, during the backward pass.
pub struct GradientOffload {
    device: Device,
    /// Each term, and the sum on the host that it belongs to.
    waiting: RefCell<Vec<(Tensor, Tensor)>>,
}

impl GradientOffload {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), waiting: RefCell::default() }
    }

    fn send(&self, term: Tensor, sum: &Tensor) {
        self.waiting.borrow_mut().push((term, sum.clone()));
        if self.waiting.borrow().iter().map(|(term, _)| term.bytes()).sum::<usize>() > MOST_WAITING_BYTES {
            self.finish();
        }
    }

    /// The device's next read reports any failure.
    pub fn finish(&self) {
        for (term, sum) in self.waiting.take() {
            let term = term.peek();
            // Only a read from a GPU can fail, and the sum is on the host.
            let _ = sum.edit(|sums| {
                sums.par_iter_mut().zip(&term).with_min_len(1 << 16).for_each(|(sum, term)| *sum += term);
                Ok(())
            });
        }
    }
}

/// Kernels read a copy of its parts in `dtype`. Gradients go to the parts.
#[derive(Clone)]
pub struct TrainedWeight {
    parts: Vec<Parameter>,
    dtype: DType,
    /// If the parts are on the host.
    offload: Option<Rc<GradientOffload>>,
    /// Without one that stays on the device, a copy is made for each use.
    resident: Option<Tensor>,
    /// It is added to the parts, for gains that are counted from zero.
    ones: Option<Tensor>,
}

impl TrainedWeight {
    pub fn new(parts: Vec<Parameter>, dtype: DType, offload: Option<Rc<GradientOffload>>) -> Self {
        Self { parts, dtype, offload, resident: None, ones: None }
    }

    /// With a copy that stays on the device, and that must be refreshed whenever the parts change.
    pub fn resident(self) -> Self {
        Self { resident: Some(self.stacked()), ..self }
    }

    pub fn plus_one(self) -> Self {
        let (rows, columns) = self.shape();
        Self { ones: Some(self.device().upload(&vec![1.0; rows * columns], columns, DType::F32)), ..self }
    }

    /// Of a copy.
    pub fn bytes(&self) -> usize {
        let (rows, columns) = self.shape();
        rows * columns * self.dtype.size()
    }

    pub fn refresh(&self) {
        if let Some(resident) = &self.resident {
            self.fill(resident);
        }
    }

    fn device(&self) -> &Device {
        self.offload.as_ref().map_or(self.parts[0].values().device(), |offload| &offload.device)
    }

    /// Vectors of several lengths make one row.
    fn shape(&self) -> (usize, usize) {
        let all = || self.parts.iter().map(Parameter::values);
        let columns = self.parts[0].values().columns();
        match all().all(|part| part.columns() == columns) {
            true => (all().map(Tensor::rows).sum(), columns),
            false => (1, all().map(Tensor::columns).sum()),
        }
    }

    fn fill(&self, out: &Tensor) {
        let parts = Vec::from_iter(self.parts.iter().map(Parameter::values));
        if self.offload.is_some() {
            return out.write_from_host(&parts);
        }
        let mut end = 0;
        for part in parts {
            let count = part.rows() * part.columns();
            copy(part, &out.flattened().slice_columns(end..end + count).reshape(part.columns()));
            end += count;
        }
    }

    fn stacked(&self) -> Tensor {
        if let ([only], DType::F32, None) = (&self.parts[..], self.dtype, &self.offload) {
            return only.values().clone();
        }
        let (rows, columns) = self.shape();
        let out = self.device().empty(rows, columns, self.dtype);
        self.fill(&out);
        out
    }

    pub(super) fn fetch(&self) -> Tensor {
        let values = self.resident.clone().unwrap_or_else(|| self.stacked());
        let Some(ones) = &self.ones else { return values };
        let out = values.empty_like();
        Combine { x: Some(&values), scale: 1.0, addend: Some(ones), out: &out }.run();
        out
    }

    pub(super) fn part(&self, index: usize) -> Self {
        Self::new(vec![self.parts[index].clone()], self.dtype, self.offload.clone())
    }

    pub(super) fn add_gradients(&self, terms: &Tensor, add: AddGradient) {
        let mut end = 0;
        for (index, part) in self.parts.iter().map(Parameter::values).enumerate() {
            // A matrix has a row for each output, and a vector a column.
            let outputs = if part.rows() == 1 { part.columns() } else { part.rows() };
            let own = terms.slice_columns(end..end + outputs);
            self.add_to_part(index, |addend, out| add(&own, addend, out));
            end += outputs;
        }
    }

    /// `write(addend, out)` makes a term of the gradient of part `index`.
    pub(super) fn add_to_part(&self, index: usize, write: impl FnOnce(Option<&Tensor>, &Tensor)) {
        let Some(sum) = self.parts[index].gradients() else { return };
        let Some(offload) = &self.offload else { return write(Some(sum), sum) };
        let term = offload.device.empty(sum.rows(), sum.columns(), DType::F32);
        write(None, &term);
        offload.send(term, sum);
    }
}
