//! Checks each op on a device, forward and backward, against the same maths in plain Burn ops.

mod calibrate;
mod candidates;
mod cases;
#[cfg(test)]
mod quantised;

use burn::tensor::{DType as BurnDType, Device as BurnDevice, TensorData};
use serde::Serialize;

pub use calibrate::calibrate;
#[cfg(test)]
pub use calibrate::offered;
use cases::{Case, Input, Role};

use super::{Tape, Var};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::precision::{Parameter, Parameters, Trainable};
use crate::random::{Key, Purpose};

/// An fp32 matrix on Burn's CPU backend, which shares no code with our kernels.
pub type Plain = burn::Tensor<2>;

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub dtype: DType,
    /// The largest relative L2 error of an output or a gradient.
    pub error: f64,
    pub bound: f64,
    pub passed: bool,
}

impl Check {
    pub fn new(name: &str, dtype: DType, error: f64, bound: f64) -> Self {
        Self { name: name.to_owned(), dtype, error, bound, passed: error <= bound }
    }
}

/// Infinite if the lengths differ or a value is not finite.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let miss: f64 = actual.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let size: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    match miss {
        _ if actual.len() != expected.len() || !miss.is_finite() => f64::INFINITY,
        0.0 => 0.0,
        _ => (miss / size).sqrt(),
    }
}

pub fn plain(values: &[f32], columns: usize) -> Plain {
    Plain::from_data(
        TensorData::new(values.to_vec(), [values.len() / columns, columns]),
        (&BurnDevice::flex(), BurnDType::F32),
    )
}

pub fn plain_values(tensor: Plain) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}

/// Normal values that `dtype` holds exactly.
pub fn draw(number: usize, count: usize, deviation: f32, dtype: DType) -> Vec<f32> {
    let mut values: Vec<f32> =
        Key::new(0, number, count).normal(Purpose::StandIn, count).iter().map(|value| value * deviation).collect();
    dtype.round(&mut values);
    values
}

/// The same where the deviation may lie outside the range of `dtype`: they then have its precision.
fn sample_exactly(number: usize, count: usize, deviation: f32, dtype: DType) -> Vec<f32> {
    if deviation == 0.0 || (1e-4..1e4).contains(&deviation) {
        return draw(number, count, deviation, dtype);
    }
    draw(number, count, 1.0, dtype).into_iter().map(|value| value * deviation).collect()
}

/// Checks every differentiable op in `dtype`.
pub fn all(device: &Device, dtype: DType) -> impl Iterator<Item = Result<Check>> {
    cases::all().into_iter().map(move |case| run(&case, device, dtype))
}

fn run(case: &Case, device: &Device, dtype: DType) -> Result<Check> {
    let bound = match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 1e-2,
    };
    let values: Vec<_> = case
        .inputs
        .iter()
        .enumerate()
        .map(|(i, input)| sample_exactly(i, input.rows * input.columns, input.deviation, dtype))
        .collect();

    let leaves: Vec<_> = case
        .inputs
        .iter()
        .zip(&values)
        .map(|(input, values)| plain(values, input.columns).autodiff().require_grad())
        .collect();
    let expected = (case.plain)(&leaves);
    let [rows, columns] = expected.dims();
    let incoming = sample_exactly(values.len(), rows * columns, case.incoming, dtype);
    let gradients = (expected.clone() * plain(&incoming, columns).autodiff()).sum().backward();

    let operands = Operand::all(&case.inputs, &values, device, dtype);
    let tape = Tape::recording(0);
    let result = (case.own)(&tape, &operands);
    let mut error = relative_error(&result.value.to_vec()?, &plain_values(expected));
    let result_dtype = result.value.dtype();
    tape.backward(result, device.upload(&incoming, columns, result_dtype));
    for ((operand, leaf), input) in operands.iter().zip(&leaves).zip(&case.inputs) {
        if input.has_gradient() {
            let expected = leaf.grad(&gradients).map(plain_values).unwrap_or_default();
            error = error.max(relative_error(&operand.gradient()?, &expected));
        }
    }
    Ok(Check::new(&case.name, dtype, error, bound))
}

/// One input of a case, on the device.
struct Operand {
    var: Var,
    parameter: Option<Parameter>,
    /// That of the case's products.
    dtype: DType,
}

impl Operand {
    /// Those that train lie in one chunk.
    fn all(inputs: &[Input], values: &[Vec<f32>], device: &Device, dtype: DType) -> Vec<Self> {
        let each = || inputs.iter().zip(values);
        let trainables = each().filter(|(input, _)| input.role == Role::Trainable).map(|(input, values)| {
            let values = values.clone();
            vec![Trainable::new(input.rows, input.columns, move |own| own.copy_from_slice(&values))]
        });
        let mut parameters = Parameters::place(device, trainables.collect(), true).1.into_iter().flatten();
        let operand = |(input, values): (&Input, &Vec<f32>)| {
            let held = match input.role {
                Role::Fp32 => DType::F32,
                Role::Wide if dtype == DType::F16 => DType::F32,
                _ => dtype,
            };
            let parameter = (input.role == Role::Trainable).then(|| parameters.next()).flatten();
            Self { var: Var::leaf(device.upload(values, input.columns, held)), parameter, dtype }
        };
        each().map(operand).collect()
    }

    fn gradient(&self) -> Result<Vec<f32>> {
        let of_parameter = self.parameter.as_ref().and_then(|parameter| parameter.gradients().cloned());
        let gradient = of_parameter.or_else(|| self.var.take_gradient());
        gradient.map_or(Ok(Vec::new()), |gradient| gradient.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_each_device;

    on_each_device! {
        fn each_op_matches_plain_burn(device) {
            for &dtype in &device.description().dtypes {
                let checks = all(&device, dtype).map(Result::unwrap);
                let failed: Vec<_> = checks.filter(|check| !check.passed).map(|check| (check.name, check.error)).collect();
                assert!(failed.is_empty(), "in {dtype}: {failed:?}");
            }
        }
    }

    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn long_launches_are_split() {
        let device = crate::testing::gpu();
        let crate::device::Engine::Gpu(gpu) = device.engine() else { unreachable!() };
        for case in
            cases::all().iter().filter(|case| ["linear, 269x332x268", "attention"].contains(&case.name.as_str()))
        {
            let [whole, sliced] = [u64::MAX / 2, 2_000_000].map(|limit| {
                gpu.submission_flops.set(limit);
                gpu.largest_submission_flops.set(0);
                device.finish().unwrap();
                assert!(run(case, &device, DType::F32).unwrap().passed, "{}", case.name);
                gpu.largest_submission_flops.get()
            });
            assert!(sliced * 3 <= whole, "{}: {sliced} of {whole}", case.name);
        }
    }

    #[test]
    fn an_op_that_is_a_little_wrong_fails() {
        let right = cases::all().remove(0);
        let plain = right.plain;
        let case = Case { plain: Box::new(move |inputs| plain(inputs) * 1.0001), ..right };
        assert!(!run(&case, &Device::cpu(), DType::F32).unwrap().passed);
    }
}
