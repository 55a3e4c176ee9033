//! The thin products of low-rank adapters, an adapter at a time.

use super::math::{map, zip_with};
use super::{CpuKernel, fill_spans};
use crate::device::Tensor;
use crate::ops::kernels::{Factor, FactorGradient, LowRankProducts, Matmul, Projection, Transposed};

impl CpuKernel for LowRankProducts<'_> {
    fn on_cpu(&self) {
        if let Some(projection) = &self.projection {
            project(projection);
        }
        self.gradients.into_iter().flatten().for_each(add_gradient);
    }
}

fn project(&Projection { x, factors, scale, mask, out }: &Projection) {
    for Factor { values, components, columns } in factors.each() {
        let own = x.values.slice_columns(columns);
        Matmul { scale, ..Matmul::new(&own, &values, Transposed::B, &out.slice_columns(components)) }.on_cpu();
    }
    if x.scales.is_some() || mask.is_some() {
        multiply(out, x.scales.as_ref(), mask, out);
    }
}

fn add_gradient(FactorGradient { hidden, x, factors }: &FactorGradient) {
    let scaled = if x.scales.is_some() { hidden.empty_like() } else { hidden.clone() };
    if hidden.device().meter().is_exhausted() {
        return;
    }
    if x.scales.is_some() {
        multiply(hidden, x.scales.as_ref(), None, &scaled);
    }
    for Factor { values, components, columns } in factors.each() {
        let own_hidden = scaled.slice_columns(components);
        let own = x.values.slice_columns(columns);
        Matmul { addend: Some(&values), ..Matmul::new(&own_hidden, &own, Transposed::A, &values) }.on_cpu();
    }
}

/// `out = hidden * row_scales * mask`.
fn multiply(hidden: &Tensor, row_scales: Option<&Tensor>, mask: Option<&Tensor>, out: &Tensor) {
    let hidden = hidden.host();
    let [row_scales, mask] = [row_scales, mask].map(|own| own.map(Tensor::host));
    fill_spans(out, hidden.columns, |row, _, values, _| {
        hidden.read(row, 0, values);
        let scale = row_scales.map_or(1.0, |scales| scales.row(row)[0]);
        map(values, |value| value * scale);
        if let Some(mask) = mask {
            zip_with(values, mask.row(row), |value, kept| value * kept);
        }
    });
}
