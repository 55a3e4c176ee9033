//! The samples that a run generates of itself. They take the way of `lorakiln sample`, with the model that is loaded.

use image::RgbImage;

use super::Trainer;
use crate::config::Plan;
use crate::error::{Problems, Result};
use crate::families::{Family, FamilySpec, Prompt};
use crate::nn::Loader;
use crate::progress::Progress;
use crate::sample::{self, Request};

/// A prompt without a seed gets the run's, plus its place in the list.
pub fn requests(plan: &Plan, spec: FamilySpec, problems: &mut Problems) -> Vec<Request> {
    let prompts = plan.watch.prompts.iter().zip(0..);
    let requests =
        prompts.map(|(prompt, place)| Request::of_line(prompt, plan.step.seed.wrapping_add(place), spec, problems));
    let at_each_strength =
        |own: Request| plan.watch.strengths.iter().map(move |&strength| Request { strength, ..own.clone() });
    requests.flat_map(at_each_strength).collect()
}

/// All that the text encoders read for `requests`.
pub fn texts(requests: &[Request]) -> impl Iterator<Item = Prompt> {
    requests.iter().flat_map(|request| {
        let both = [request.prompt.clone(), request.negative.clone().unwrap_or_default()];
        both.map(|text| Prompt::Sample(text).about(&request.references))
    })
}

/// The decoder is loaded only while it works.
pub fn generate(
    trainer: &Trainer,
    family: &dyn Family,
    loader: &Loader,
    request: &Request,
    progress: &dyn Progress,
) -> Result<RgbImage> {
    let request = &request.encoded(family, loader)?;
    let latents = sample::denoise(
        &*trainer.model,
        &trainer.sampled_adapters(request.strength),
        family.spec(),
        request,
        progress,
    )?;
    loader.device.release_unused()?;
    sample::to_rgb(&family.vae().decoder(loader)?.decode(&latents)?)
}
