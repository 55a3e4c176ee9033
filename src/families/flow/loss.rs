//! Draws each example's sigma and weighs its loss, as kohya's and diffusers' scripts do.

use std::f64::consts::{FRAC_PI_2, PI};

use rand::Rng;
use rand_distr::StandardNormal;

use super::{FlowConventions, FlowSchedule, shifted};
use crate::config::{FlowPlan, LossPlan, LossType, PredictionType, TimestepSampling, Weighting};
use crate::device::DType;
use crate::error::Result;
use crate::families::{Example, timesteps};
use crate::networks::Image;
use crate::ops::{Loss, Tape, Var, stack_rows};
use crate::random::{Key, Purpose};

const TIMESTEPS: f64 = 1000.0;
/// Keeps what is divided by sigma finite.
const LEAST_SIGMA: f64 = 1e-4;

pub struct Noised {
    pub sigma: f32,
    pub input: Image,
    target: Image,
}

/// `predict` gives a row for each latent of each noised example.
pub fn loss(
    tape: &Tape,
    batch: &[Example],
    plan: &LossPlan,
    conventions: FlowConventions,
    predict: impl FnOnce(&[Noised]) -> Result<Vec<Var>>,
) -> Result<Loss> {
    let noised: Vec<_> = batch.iter().map(|example| add_noise(example, plan, conventions)).collect();
    let prediction = stack_rows(tape, predict(&noised)?);
    let shapes =
        batch.iter().zip(&noised).flat_map(|(example, noised)| example.loss_shapes(loss_shape(noised.sigma, plan)));
    let shapes = shapes.collect();
    let targets: Vec<_> = noised.into_iter().map(|noised| noised.target).collect();
    let targets = Image::upload(&targets, prediction.value.device(), DType::F32).pixels.value;
    Ok(Loss { prediction, targets, shapes, smooth: plan.kind != LossType::L2 })
}

fn add_noise(example: &Example, plan: &LossPlan, conventions: FlowConventions) -> Noised {
    let Example { distribution, key, .. } = example;
    let clean = distribution.sampled((!conventions.trains_on_means && example.controls.is_empty()).then_some(*key));
    let sigma = draw_sigma(plan, clean.size.shrunk(conventions.token_side).area(), *key).max(LEAST_SIGMA) as f32;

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

/// For an image of this many `tokens`.
pub(super) fn draw_sigma(plan: &LossPlan, tokens: usize, key: Key) -> f64 {
    const MOST_DRAWS: usize = 1000;
    let mut generator = key.generator(Purpose::Timestep);
    let mut draw = || {
        timesteps::share(plan, &mut generator, |own| {
            level(&plan.flow, tokens, own.random(), own.sample(StandardNormal))
        })
    };
    let range = plan.timesteps.start as f64 / TIMESTEPS..=plan.timesteps.end as f64 / TIMESTEPS;
    let draws = if plan.keeps_shape { MOST_DRAWS } else { 0 };
    let inside = (0..draws).map(|_| draw()).find(|sigma| range.contains(sigma));
    inside.unwrap_or_else(|| (plan.timesteps.start as f64 + draw() * plan.timesteps.len() as f64) / TIMESTEPS)
}

/// The sigma from 0 to 1, for a `uniform` and a `normal` draw.
pub(super) fn level(plan: &FlowPlan, tokens: usize, uniform: f64, normal: f64) -> f64 {
    let sigmoid = |x: f64| (1.0 + (-x).exp()).recip();
    let middling = sigmoid(plan.sigmoid_scale * normal);
    let [of_flux, of_qwen, of_krea] =
        [FlowSchedule::BY_SIZE, FlowSchedule::QWEN_IMAGES, FlowSchedule::KREAS].map(|own| own.shift(tokens as f64));
    let of_log_snr = |mean: f64, deviation: f64| sigmoid(-(mean + deviation * normal) / 2.0);
    match plan.sampling {
        TimestepSampling::Uniform => uniform,
        TimestepSampling::Sigmoid => middling,
        TimestepSampling::Shift => shifted(middling, plan.shift),
        TimestepSampling::FluxShift => shifted(middling, of_flux),
        TimestepSampling::QwenShift => shifted(middling, of_qwen),
        TimestepSampling::Krea2Shift => shifted(middling, of_krea),
        TimestepSampling::UniformKrea2Shift => shifted(uniform, of_krea),
        TimestepSampling::UniformFluxShift => shifted(uniform, of_flux),
        TimestepSampling::UniformQwenShift => shifted(uniform, of_qwen),
        TimestepSampling::LogSnr => of_log_snr(plan.logit_mean, plan.logit_deviation),
        TimestepSampling::QinglongFlux if uniform < 0.79 => shifted(middling, of_flux),
        TimestepSampling::QinglongFlux if uniform < 0.9 => of_log_snr(plan.logit_mean, plan.logit_deviation),
        TimestepSampling::QinglongQwen if uniform < 0.95 => shifted(middling, of_qwen),
        TimestepSampling::QinglongFlux | TimestepSampling::QinglongQwen => of_log_snr(5.36, 1.0),
        TimestepSampling::LognormBlend if uniform < 0.25 => 4.0 * uniform,
        // ai-toolkit divides by the largest of 750 draws, which is about 3.16 deviations.
        TimestepSampling::LognormBlend => (1.0 - (0.333 * (normal - 3.16)).exp()).max(0.0),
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
        Weighting::Bell => weight * bell(sigma),
        Weighting::HalfBell => weight * bell(sigma.max(0.5)),
        Weighting::Weighted => weight * measured(sigma),
        _ => weight,
    };
    match (plan.flow.prediction, plan.kind) {
        (PredictionType::SigmaScaled, LossType::L2) => [weight * sigma * sigma, huber_delta],
        (PredictionType::SigmaScaled, _) => [weight * sigma, huber_delta / sigma],
        _ => [weight, huber_delta],
    }
}

/// The place of `sigma` among ai-toolkit's thousand timesteps, from noise.
fn place_of(sigma: f32) -> f32 {
    ((1.0 - sigma) * TIMESTEPS as f32).min(999.0)
}

/// It is 0 at both ends, and 1 on average.
fn bell(sigma: f32) -> f32 {
    const MEAN_HEIGHT: f32 = 0.249_093_6;
    ((-2.0 * (place_of(sigma) / TIMESTEPS as f32 - 0.5).powi(2)).exp() - (-0.5_f32).exp()) / MEAN_HEIGHT
}

/// Straight lines fitted to the weights that ai-toolkit measured on Flex.1, and within 3% of each.
fn measured(sigma: f32) -> f32 {
    const PLACES: [u16; 17] = [0, 20, 40, 70, 100, 150, 200, 300, 400, 500, 600, 700, 800, 900, 950, 980, 999];
    const WEIGHTS: [f32; 17] = [
        0.901, 1.185, 1.331, 1.461, 1.512, 1.515, 1.444, 1.264, 1.081, 0.922, 0.801, 0.725, 0.715, 0.732, 0.588, 0.471,
        0.441,
    ];
    let places = PLACES.map(f32::from);
    let place = place_of(sigma);
    let end = places.partition_point(|&known| known < place).max(1);
    let along = (place - places[end - 1]) / (places[end] - places[end - 1]);
    WEIGHTS[end - 1] + along * (WEIGHTS[end] - WEIGHTS[end - 1])
}
