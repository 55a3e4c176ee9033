//! Kernels that compute each value of their output from a few values of their inputs.

use lorakiln_shaders::loss::loss_and_gradient;

use super::math::{map, with_activation, zip_with};
use super::{CpuKernel, TASK_VALUES, fill_spans};
use crate::device::Tensor;
use crate::ops::kernels::{Activate, Combine, Gate, GatherRows, PointLoss, ScaleColumns, SumWindows};

impl CpuKernel for Combine<'_> {
    fn on_cpu(&self) {
        let x = self.x.map(Tensor::host);
        let addend = self.addend.map(Tensor::host);
        let scale = self.scale;
        fill_spans(
            self.out,
            TASK_VALUES / 4,
            #[inline(always)]
            |row, column, values, [spare, _]| {
                match x {
                    Some(x) => x.read(row, column, values),
                    None => values.fill(0.0),
                }
                map(values, |value| value * scale);
                if let Some(addend) = addend {
                    addend.read(row, column, spare);
                    zip_with(values, spare, |value, added| value + added);
                }
            },
        );
    }
}

impl CpuKernel for ScaleColumns<'_> {
    fn on_cpu(&self) {
        let x = self.x.host();
        let factors = self.factors.host();
        let addend = self.addend.map(Tensor::host);
        fill_spans(
            self.out,
            x.columns,
            #[inline(always)]
            |row, _, values, [spare, _]| {
                x.read(row, 0, values);
                zip_with(values, factors.row(0), |value, factor| value * factor);
                if let Some(addend) = addend {
                    addend.read(row, 0, spare);
                    zip_with(values, spare, |value, added| value + added);
                }
            },
        );
    }
}

impl CpuKernel for GatherRows<'_> {
    fn on_cpu(&self) {
        let x = self.x.host();
        let picks = self.picks.host();
        fill_spans(self.out, x.columns, |row, _, values, _| match picks.row::<f32>(row)[0] as usize {
            source if source < x.rows => x.read(source, 0, values),
            _ => values.fill(0.0),
        });
    }
}

impl CpuKernel for SumWindows<'_> {
    fn on_cpu(&self) {
        let x = self.x.host();
        let window = self.window;
        fill_spans(
            self.out,
            x.columns,
            #[inline(always)]
            |row, _, sums, [spare, _]| {
                sums.fill(0.0);
                for source in (0..window.size * window.size).filter_map(|tap| window.source_row(row, tap)) {
                    x.read(source, 0, spare);
                    zip_with(sums, spare, |sum, value| sum + value);
                }
            },
        );
    }
}

impl CpuKernel for Activate<'_> {
    fn on_cpu(&self) {
        let x = self.x.host();
        let gradient = self.gradient.map(Tensor::host);
        let kind = self.kind;
        let gated = self.gated;
        let width = x.columns >> usize::from(gated != Gate::None);
        let [of_argument, of_factor] = [Gate::Second, Gate::First].map(|later| if gated == later { width } else { 0 });
        fill_spans(
            self.out,
            width,
            #[inline(always)]
            |row, column, out, [argument, spare]| {
                x.read(row, of_argument, argument);
                // `out` first gathers the factors that multiply the activation, or its derivative.
                match gradient {
                    Some(gradient) => gradient.read(row, 0, out),
                    None => out.fill(1.0),
                }
                if gated != Gate::None && (gradient.is_none() || column == of_argument) {
                    x.read(row, of_factor, spare);
                    zip_with(out, spare, |factor, first| factor * first);
                }
                if gradient.is_some() && column == of_argument {
                    with_activation(kind, argument, out, |factor, _, derivative| factor * derivative);
                } else {
                    with_activation(kind, argument, out, |factor, value, _| factor * value);
                }
            },
        );
    }
}

impl CpuKernel for PointLoss<'_> {
    fn on_cpu(&self) {
        let [prediction, shapes, targets] = [self.prediction, self.shapes, self.targets].map(Tensor::host);
        let smooth = self.smooth;
        let scale = self.gradient_scale;
        fill_spans(self.gradient, prediction.columns, |row, _, derivatives, [roots, _]| {
            let [weight, huber_delta] = [0, 1].map(|field| shapes.row::<f32>(row)[field]);
            prediction.read(row, 0, derivatives);
            targets.read(row, 0, roots);
            for (predicted, target) in derivatives.iter_mut().zip(&mut *roots) {
                let (loss, derivative) = loss_and_gradient(*predicted - *target, huber_delta, smooth);
                *target = (loss * weight).sqrt();
                *predicted = derivative * weight * scale;
            }
            // SAFETY: each row belongs to one task.
            unsafe { targets.write(row, 0, roots) };
        });
    }
}
