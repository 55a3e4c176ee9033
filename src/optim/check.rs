//! Checks the update's kernels on a device against the same maths in plain Burn ops.

use crate::config::{OptimizerKind, OptimizerPlan};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::ops::SquareSum;
use crate::ops::check::{Check, Plain, draw, plain, plain_values, relative_error};
use crate::ops::kernels::{Combine, Kernel, MaxNorm};
use crate::precision::{Cohort, Parameters, Trainable};

const RATE: f64 = 0.01;

pub fn all(device: &Device) -> Result<Vec<Check>> {
    let check = |name, error, bound| Check::new(name, DType::F32, error, bound);
    Ok(vec![
        check("gradient norm", norm(device)?, 1e-5),
        check("AdamW", adamw(device, OptimizerKind::AdamW)?, 1e-4),
        check("AdamW8bit, against AdamW", adamw(device, OptimizerKind::AdamW8bit)?, 5e-2),
        check("weight norm limit", max_norm(device)?, 1e-5),
    ])
}

fn plan(kind: OptimizerKind) -> OptimizerPlan {
    OptimizerPlan { kind, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01, max_grad_norm: None }
}

/// The values after a step for each of `gradients`, which are given to the optimizer scaled by 8.
fn optimise(device: &Device, kind: OptimizerKind, start: &[f32], gradients: &[Vec<f32>]) -> Result<Vec<f32>> {
    let (count, start) = (start.len(), start.to_vec());
    let (parameters, _) =
        Parameters::place(device, vec![[Trainable::new(1, count, move |values| values.copy_from_slice(&start))]], true);
    let cohort = Cohort { rate: RATE, least_rank: 1, spans: vec![(0, 0..12), (0, 12..count)] };
    let (mut optimizer, chunk) = (super::new(&plan(kind), &parameters, vec![cohort]), &parameters.chunks()[0]);
    for (gradient, out) in gradients.iter().zip(chunk.gradients().into_iter().cycle()) {
        Combine { x: Some(&device.upload(gradient, count, DType::F32)), scale: 8.0, addend: None, out }.run();
        optimizer.step(&parameters, 1, 1.0 / 8.0);
    }
    chunk.values().to_vec()
}

/// The error of the way that the values travel.
fn adamw(device: &Device, kind: OptimizerKind) -> Result<f64> {
    let count = 1004;
    let start = draw(0, count, 0.1, DType::F32);
    let gradients: Vec<_> = (1..=10).map(|step| draw(step, count, 1e-3, DType::F32)).collect();
    let OptimizerPlan { betas: (beta1, beta2), epsilon, weight_decay, .. } = plan(kind);
    let mut values = plain(&start, count);
    let (mut mean, mut square) = (values.zeros_like(), values.zeros_like());
    for (step, gradient) in (1..).zip(&gradients) {
        mean = mean * beta1 + plain(gradient, count) * (1.0 - beta1);
        square = square * beta2 + plain(gradient, count).square() * (1.0 - beta2);
        let spread = (square.clone() / (1.0 - beta2.powi(step))).sqrt() + epsilon;
        values = values * (1.0 - RATE * weight_decay) - mean.clone() / spread * (RATE / (1.0 - beta1.powi(step)));
    }
    let travelled = |end: Plain| plain_values(end - plain(&start, count));
    Ok(relative_error(&travelled(plain(&optimise(device, kind, &start, &gradients)?, count)), &travelled(values)))
}

fn norm(device: &Device) -> Result<f64> {
    let values = draw(0, 140_004, 1.0, DType::F32);
    let [total] = SquareSum::totals([&[SquareSum::of(&device.upload(&values, 4, DType::F32), 0.5)]])?;
    Ok(relative_error(&[total as f32], &plain_values((plain(&values, 4) * 0.5).square().sum().unsqueeze())))
}

/// Two pairs, of which only the first is over the limit.
fn max_norm(device: &Device) -> Result<f64> {
    let (rank, inputs, outputs, scale, limit) = (5, 36, 20, 0.5, 2.0);
    let (mut values, mut table, mut expected) = (Vec::new(), Vec::new(), Vec::new());
    for deviation in [1.0, 0.1] {
        let [down, up] = [inputs, outputs].map(|width| draw(width, rank * width, deviation, DType::F32));
        let norm = plain_values(
            (plain(&up, outputs).transpose().matmul(plain(&down, inputs)) * scale).square().sum().sqrt().unsqueeze(),
        )[0];
        table.extend(
            [values.len() / 4, rank, inputs / 4, outputs / 4]
                .map(|field| field as f32)
                .into_iter()
                .chain([scale, 0.0, 0.0, 0.0]),
        );
        expected.extend(down.iter().chain(&up).map(|value| value * f32::min(limit / norm, 1.0).sqrt()));
        values.extend(down.into_iter().chain(up));
    }
    let values = device.upload(&values, values.len(), DType::F32);
    MaxNorm { values: &values, pairs: &device.upload(&table, 8, DType::F32), limit }.run();
    Ok(relative_error(&values.to_vec()?, &expected))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, fixture, on_each_device};

    on_each_device! {
        fn the_update_matches_plain_burn(device) {
            for check in all(&device).unwrap() {
                assert!(check.passed, "{} is off by {}", check.name, check.error);
            }
        }

        fn adamw_follows_pytorch(device) {
            let file = fixture("adamw.safetensors");
            let [start, gradients, end] = ["start", "grads", "end"].map(|name| file.get(name).unwrap().to_vec());
            let gradients: Vec<_> = gradients.chunks(start.len()).map(<[f32]>::to_vec).collect();
            assert_close("AdamW", &optimise(&device, OptimizerKind::AdamW, &start, &gradients).unwrap(), &end, 1e-6);
        }
    }
}
