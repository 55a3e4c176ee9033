//! Layer and group normalisation. Their statistics are fp32.

use lorakiln_shaders::affine_gradients::RUN;

use super::kernels::{self, Activation, AffineGradients, Combine, LayerNorm, NormPass};
use super::weight::add_rows;
use super::{Kernel, Tape, Var, Weight};
use crate::device::{DType, Tensor};
use crate::error::Result;

/// `affine` holds the gain, and under it the bias.
pub fn layer_norm(tape: &Tape, x: &Var, affine: &Weight, epsilon: f32) -> Var {
    let Var { value: x, gradient: to_x } = x.clone();
    let affine = affine.clone();
    let out = x.empty_like();
    let run = move |affine: &Tensor, gradient: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor| {
        let [gain, bias] = [0, 1].map(|row| affine.slice_rows(row..row + 1));
        LayerNorm { gain: Some(&gain), shift: Some(&bias), gradient, addend, ..LayerNorm::of(&x, epsilon, out) }.run();
    };
    run(&affine.fetch(), None, None, &out);
    tape.record(out, to_x.is_some() || affine.trains(), move |gradient| {
        train_affine(&affine, Activation::Identity, &gradient, |plain, out| run(plain, None, None, out));
        let Some(to_x) = to_x else { return };
        to_x.add_with(&gradient, |addend, out| {
            if out.dtype() == gradient.dtype() {
                return run(&affine.fetch(), Some(&gradient), addend, out);
            }
            let term = gradient.empty_like();
            run(&affine.fetch(), Some(&gradient), None, &term);
            Combine { x: Some(&term), scale: 1.0, addend, out }.run();
        });
    })
}

/// Adds to the gradients of a gain and a bias, if they train. `normalise(affine, out)` runs the norm
/// again, without its activation.
fn train_affine(affine: &Weight, activation: Activation, gradient: &Tensor, normalise: impl Fn(&Tensor, &Tensor)) {
    if !affine.trains() {
        return;
    }
    let device = gradient.device();
    let width = gradient.columns();
    let normal = gradient.empty_like();
    normalise(&device.upload(&[vec![1.0; width], vec![0.0; width]].concat(), width, DType::F32), &normal);
    let sums = device.empty(gradient.rows().div_ceil(RUN), 2 * width, DType::F32);
    AffineGradients { normal: &normal, affine: &affine.fetch(), activation, gradient, sums: &sums }.run();
    affine.add_gradients(&sums, &add_rows);
}

/// A group norm and the activation after it.
#[derive(Clone)]
pub struct GroupNorm {
    /// The gain, and under it the bias.
    pub affine: Weight,
    pub groups: usize,
    pub epsilon: f32,
    pub activation: Activation,
}

impl GroupNorm {
    fn run(&self, x: &Tensor, moments: &Tensor, pass: NormPass) {
        let Self { groups, epsilon, activation, .. } = *self;
        kernels::GroupNorm { x, affine: &self.affine.fetch(), groups, epsilon, activation, moments, pass }.run();
    }

    fn measure(&self, x: &Tensor, samples: usize) -> Tensor {
        let moments = x.device().empty(samples * 2, x.columns(), DType::F32);
        self.run(x, &moments, NormPass::Measure);
        moments
    }

    /// Normalises each of `samples` images.
    pub fn forward(&self, tape: &Tape, x: &Var, samples: usize) -> Var {
        let Var { value: x, gradient: to_x } = x.clone();
        let norm = self.clone();
        let moments = self.measure(&x, samples);
        let out = x.empty_like();
        self.apply(&x, &moments, &out);
        tape.record(out, to_x.is_some() || self.affine.trains(), move |gradient| {
            train_affine(&norm.affine, norm.activation, &gradient, |affine, out| {
                let groups = norm.groups;
                let epsilon = norm.epsilon;
                let activation = Activation::Identity;
                let pass = NormPass::Apply(out);
                kernels::GroupNorm { x: &x, affine, groups, epsilon, activation, moments: &moments, pass }.run();
            });
            let Some(to_x) = to_x else { return };
            let out = x.empty_like();
            norm.run(&x, &moments, NormPass::Backward { gradient: &gradient, out: &out });
            to_x.add(out);
        })
    }

    /// The moments of one image that is held in `parts`, for `apply`.
    pub fn moments_of_parts(&self, parts: &[&Tensor]) -> Result<Tensor> {
        let mut each: Vec<_> = parts.iter().map(|part| self.measure(part, 1)).collect();
        if each.len() == 1 {
            return Ok(each.remove(0));
        }
        let device = parts[0].device();
        let channels = parts[0].columns();
        let rows = parts.iter().map(|part| part.rows()).sum::<usize>();
        let each = device.read(&each.iter().collect::<Vec<_>>())?;
        Ok(device.filled(2, channels, DType::F32, |bytes| {
            let (means, inverses) = bytemuck::cast_slice_mut::<_, f32>(bytes).split_at_mut(channels);
            for channel in 0..channels {
                let statistics = parts.iter().zip(&each).map(|(part, moments)| {
                    (
                        part.rows() as f64 / rows as f64,
                        f64::from(moments[channel]),
                        f64::from(moments[channels + channel]),
                    )
                });
                let mean: f64 = statistics.clone().map(|(share, mean, _)| share * mean).sum();
                // Each part's variance has epsilon in it already.
                let variance: f64 =
                    statistics.map(|(share, own, inverse)| share * (inverse.powi(-2) + (own - mean).powi(2))).sum();
                means[channel] = mean as f32;
                inverses[channel] = variance.sqrt().recip() as f32;
            }
        }))
    }

    pub fn apply(&self, x: &Tensor, moments: &Tensor, out: &Tensor) {
        self.run(x, moments, NormPass::Apply(out));
    }
}
