//! Draws each example's sigma and weighs its loss, as kohya's and diffusers' scripts do.

use std::f64::consts::{FRAC_PI_2, PI};

use rand::Rng;
use rand_distr::StandardNormal;

use super::{FlowSchedule, shifted};
use crate::config::{FlowPlan, LossPlan, LossType, PredictionType, TimestepSampling, Weighting};
use crate::device::DType;
use crate::error::Result;
use crate::families::Example;
use crate::networks::Image;
use crate::networks::dit::patches;
use crate::ops::{Loss, Tape, Var, stack_rows};
use crate::random::Purpose;

const TIMESTEPS: f64 = 1000.0;
/// Keeps what is divided by sigma finite.
const LEAST_SIGMA: f64 = 1e-4;

pub struct Noised {
    pub sigma: f32,
    pub input: Image,
    target: Image,
}

/// `predict` gives a row for each latent of each noised example. See `FlowConventions` for `on_means`.
pub fn loss(
    tape: &Tape,
    batch: &[Example],
    plan: &LossPlan,
    on_means: bool,
    predict: impl FnOnce(&[Noised]) -> Result<Vec<Var>>,
) -> Result<Loss> {
    let noised: Vec<_> = batch.iter().map(|example| add_noise(example, plan, on_means)).collect();
    let prediction = stack_rows(tape, predict(&noised)?);
    let shapes =
        batch.iter().zip(&noised).flat_map(|(example, noised)| example.loss_shapes(loss_shape(noised.sigma, plan)));
    let shapes = shapes.collect();
    let targets: Vec<_> = noised.into_iter().map(|noised| noised.target).collect();
    let targets = Image::upload(&targets, prediction.value.device(), DType::F32).pixels.value;
    Ok(Loss { prediction, targets, shapes, smooth: plan.kind != LossType::L2 })
}

fn add_noise(example: &Example, plan: &LossPlan, on_means: bool) -> Noised {
    let Example { distribution, key, .. } = example;
    let clean = distribution.sampled((!on_means && example.control.is_none()).then_some(*key));
    let mut generator = key.generator(Purpose::Timestep);
    let tokens = clean.size.shrunk(patches::SIDE).area();
    let share = level(&plan.flow, tokens, generator.random(), generator.sample(StandardNormal));
    let sigma = (plan.timesteps.start as f64 + share * plan.timesteps.len() as f64) / TIMESTEPS;
    let sigma = sigma.max(LEAST_SIGMA) as f32;

    let mut generator = key.generator(Purpose::Perturbation);
    let perturbation = plan.perturbation.sample(&mut generator);
    let noises = key.normal(Purpose::Noise, clean.values.len()).into_iter().zip(generator.sample_iter(StandardNormal));
    let pairs = clean.values.iter().zip(noises).map(|(clean, (noise, stray)): (_, (f32, f32))| {
        let input = (1.0 - sigma) * clean + sigma * (noise + perturbation * stray);
        (input, target(plan.flow.prediction, sigma, input, noise - clean))
    });
    let (input, target) = pairs.unzip();
    Noised { sigma, input: Image { values: input, ..clean }, target: Image { values: target, ..clean } }
}

/// The sigma from 0 to 1, for a `uniform` and a `normal` draw.
pub(super) fn level(plan: &FlowPlan, tokens: usize, uniform: f64, normal: f64) -> f64 {
    let sigmoid = |x: f64| (1.0 + (-x).exp()).recip();
    let middling = sigmoid(plan.sigmoid_scale * normal);
    match plan.sampling {
        TimestepSampling::Uniform => uniform,
        TimestepSampling::Sigmoid => middling,
        TimestepSampling::Shift => shifted(middling, plan.shift),
        TimestepSampling::FluxShift => shifted(middling, FlowSchedule::BY_SIZE.shift(tokens as f64)),
        TimestepSampling::Sigma => {
            let place = match plan.weighting {
                Weighting::LogitNormal => sigmoid(plan.logit_mean + plan.logit_deviation * normal),
                Weighting::Mode => {
                    1.0 - uniform - plan.mode_scale * ((FRAC_PI_2 * uniform).cos().powi(2) - 1.0 + uniform)
                }
                _ => uniform,
            };
            shifted(1.0 - (place * TIMESTEPS).floor().clamp(0.0, TIMESTEPS - 1.0) / TIMESTEPS, plan.shift)
        }
    }
}

/// kohya changes the prediction before it meets `velocity`. Here the target changes instead.
pub(super) fn target(prediction: PredictionType, sigma: f32, input: f32, velocity: f32) -> f32 {
    match prediction {
        PredictionType::Raw => velocity,
        PredictionType::Additive => velocity - input,
        PredictionType::SigmaScaled => (input - velocity) / sigma,
    }
}

/// The weight of the loss at `sigma`, and its Huber delta, as `ops::Loss` takes them.
pub(super) fn loss_shape(sigma: f32, plan: &LossPlan) -> [f32; 2] {
    let [weight, huber_delta] = plan.shape(sigma, sigma / (1.0 - sigma));
    let weight = match plan.flow.weighting {
        Weighting::SigmaSqrt => weight / (sigma * sigma),
        Weighting::Cosmap => weight * 2.0 / (PI as f32 * (1.0 - 2.0 * sigma + 2.0 * sigma * sigma)),
        _ => weight,
    };
    match (plan.flow.prediction, plan.kind) {
        (PredictionType::SigmaScaled, LossType::L2) => [weight * sigma * sigma, huber_delta],
        (PredictionType::SigmaScaled, _) => [weight * sigma, huber_delta / sigma],
        _ => [weight, huber_delta],
    }
}
