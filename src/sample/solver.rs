//! The samplers: the ways from noise to clean latents.

use super::noise::TorchNoise;
use super::request::Request;
use crate::config::Sampler;
use crate::error::Result;
use crate::families::{Conditions, FamilySpec, Model, SigmaStep};
use crate::networks::Image;
use crate::nn::Adapters;
use crate::progress::Progress;

pub fn denoise(
    model: &dyn Model,
    adapters: &Adapters,
    spec: FamilySpec,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Image> {
    let size = request.size.shrunk(spec.latent_side);
    let mut noise = TorchNoise::new(request.seed);
    let sigmas = model.sigmas(size, request.steps, request.sampler, request.schedule);
    let mut sample_noise = || (sigmas.arrange_noise)(size, &noise.normal(size.area() * spec.latent_channels));
    let conditions = Conditions {
        prompt: None,
        size: request.size,
        controls: &request.controls,
        references: &request.references,
        guidance: request.guidance,
    };
    let predictor = |prompt| model.predictor(adapters, Conditions { prompt, ..conditions });
    let towards = predictor(Some(&request.prompt))?;
    let away = request.is_guided(spec).then(|| predictor(request.negative.as_deref())).transpose()?;

    let steps = &sigmas.steps[sigmas.steps.len().saturating_sub(request.steps_taken(spec))..];
    let mut latents = match request.start.as_ref().zip(steps.first()) {
        // diffusers draws the VAE's noise first.
        Some((start, first)) => {
            let sigma = first.from.sigma;
            let clean = start.image.sampled_with(sample_noise().values);
            let mut latents = sample_noise().scaled(sigma);
            add(&mut latents.values, (sigmas.signal)(sigma), &clean.values);
            latents
        }
        None => sample_noise().scaled(sigmas.start),
    };
    let mut multistep = Multistep::default();
    for (&SigmaStep { from, to, carry }, after) in steps.iter().zip((0..steps.len()).rev()) {
        let mut prediction = towards(&latents, from, to)?;
        if let Some(away) = &away {
            let scale = spec.guidance.scale_at(request.guidance, after, request.steps);
            prediction = spec.guidance.apply(scale, &prediction, &away(&latents, from, to)?, &latents);
        }
        let values = &mut latents.values;
        let from = from.sigma;
        match request.sampler {
            // DDIM differs from Euler only in its strides.
            Sampler::Euler | Sampler::Ddim => add(values, to - from, &prediction),
            Sampler::EulerAncestral => {
                let below = to * to / from;
                add(values, below - from, &prediction);
                let fade = (sigmas.signal)(to) / (sigmas.signal)(below);
                values.iter_mut().for_each(|value| *value *= fade);
                add(values, (to * to - (below * fade).powi(2)).max(0.0).sqrt(), &sample_noise().values);
            }
            Sampler::DpmPlusPlus2M => multistep.step(values, &prediction, from, to),
        }
        latents = latents.scaled(carry);
        progress.advance("");
    }
    Ok(latents)
}

fn add(values: &mut [f32], scale: f32, added: &[f32]) {
    values.iter_mut().zip(added).for_each(|(value, added)| *value += added * scale);
}

/// DPM-Solver++ 2M (Lu et al., arXiv 2211.01095): Euler's step, corrected by how the clean estimate last moved.
#[derive(Default)]
struct Multistep {
    /// The last estimate, and the sigma at which it was made.
    earlier: Option<(Vec<f32>, f32)>,
}

impl Multistep {
    fn step(&mut self, values: &mut [f32], prediction: &[f32], from: f32, to: f32) {
        let mut clean = values.to_vec();
        add(&mut clean, -from, prediction);
        add(values, to - from, prediction);
        if let Some((earlier, before)) = self.earlier.take().filter(|&(_, before)| to > 0.0 && before > from) {
            let moved: Vec<_> = clean.iter().zip(earlier).map(|(clean, earlier)| clean - earlier).collect();
            add(values, (1.0 - to / from) * (from / to).ln() / (2.0 * (before / from).ln()), &moved);
        }
        self.earlier = Some((clean, from));
    }
}
