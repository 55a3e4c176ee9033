//! The samplers: the ways from noise to clean latents.

use super::Request;
use super::noise::TorchNoise;
use crate::config::Sampler;
use crate::error::Result;
use crate::models::{Conditions, Facts, Image, Model, Stride};
use crate::nn::Adapters;
use crate::progress::Progress;

pub fn denoise(
    model: &dyn Model,
    adapters: &Adapters,
    facts: Facts,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Image> {
    let (size, mut noise) = (request.size.shrunk(facts.latent_side), TorchNoise::new(request.seed));
    let descent = model.descent(size, request.steps, request.sampler, request.schedule);
    let mut draw_noise = || (descent.arrange_noise)(size, &noise.normal(size.area() * facts.latent_channels));
    let conditions =
        Conditions { prompt: None, size: request.size, control: request.control.as_ref(), guidance: request.guidance };
    let slope = |prompt| model.slope(adapters, Conditions { prompt, ..conditions });
    let towards = slope(Some(&request.prompt))?;
    let away = request.is_guided(facts).then(|| slope(request.negative.as_deref())).transpose()?;

    let (mut latents, mut multistep) = (draw_noise().scaled(descent.start), Multistep::default());
    for Stride { from, to, carry } in descent.strides {
        let mut slope = towards(&latents, from)?;
        if let Some(away) = &away {
            slope = facts.guidance.steer(request.guidance, &slope, &away(&latents, from)?, &latents);
        }
        let (values, from) = (&mut latents.values, from.sigma);
        match request.sampler {
            // DDIM differs from Euler only in its strides.
            Sampler::Euler | Sampler::Ddim => add(values, to - from, &slope),
            Sampler::EulerAncestral => {
                let below = to * to / from;
                add(values, below - from, &slope);
                let fade = (descent.signal)(to) / (descent.signal)(below);
                values.iter_mut().for_each(|value| *value *= fade);
                add(values, (to * to - (below * fade).powi(2)).max(0.0).sqrt(), &draw_noise().values);
            }
            Sampler::DpmPlusPlus2M => multistep.step(values, &slope, from, to),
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
    fn step(&mut self, values: &mut [f32], slope: &[f32], from: f32, to: f32) {
        let mut clean = values.to_vec();
        add(&mut clean, -from, slope);
        add(values, to - from, slope);
        if let Some((earlier, before)) = self.earlier.take().filter(|&(_, before)| to > 0.0 && before > from) {
            let moved: Vec<_> = clean.iter().zip(earlier).map(|(clean, earlier)| clean - earlier).collect();
            add(values, (1.0 - to / from) * (from / to).ln() / (2.0 * (before / from).ln()), &moved);
        }
        self.earlier = Some((clean, from));
    }
}
