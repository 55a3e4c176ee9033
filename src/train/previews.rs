//! The samples that a run draws of itself. They take the way of `lorakiln sample`, with the model that is loaded.

use image::RgbImage;

use super::Trainer;
use crate::config::Plan;
use crate::data::ControlPicture;
use crate::error::{Problems, Result};
use crate::models::{Facts, Family, Wording};
use crate::nn::Loader;
use crate::progress::Progress;
use crate::sample::{self, Request};

/// A prompt without a seed gets the run's, plus its place in the list.
pub fn requests(plan: &Plan, facts: Facts, problems: &mut Problems) -> Vec<Request> {
    let checked = plan.watch.prompts.iter().zip(0..).map(|(prompt, place)| {
        let mut request = Request::new(prompt, plan.step.seed.wrapping_add(place), facts);
        if prompt.distilled_guidance.is_some() && !facts.guidance.is_told() {
            problems.warn(format!("In {}, --g does nothing for this model. The guidance scale is --l.", prompt.place));
        }
        if prompt.negative.as_ref().is_some_and(|text| !text.is_empty()) && !request.is_guided(facts) {
            problems.warn(format!("In {}, --n does nothing {}.", prompt.place, facts.why_unguided("--l")));
        }
        problems.keep(request.check(facts, &format!("The width or height of {}", prompt.place)));
        let control = prompt.control.as_deref().map(|path| ControlPicture::open(path)?.at(request.size));
        request.control = control.and_then(|control| problems.keep(control));
        request
    });
    checked.collect()
}

/// All that the text encoders read for `requests`.
pub fn texts(requests: &[Request]) -> impl Iterator<Item = Wording> {
    let both = |request: &Request| [request.prompt.clone(), request.negative.clone().unwrap_or_default()];
    requests.iter().flat_map(both).map(Wording::Prompt)
}

/// The decoder is loaded only while it works.
pub fn draw(
    trainer: &Trainer,
    family: &dyn Family,
    loader: &Loader,
    request: &Request,
    progress: &dyn Progress,
) -> Result<RgbImage> {
    let request = &request.encoded(family, loader)?;
    let latents = sample::denoise(&*trainer.model, &trainer.network.adapters, family.facts(), request, progress)?;
    loader.device.release_unused()?;
    sample::to_rgb(&family.image_decoder(loader)?.decode(&latents)?)
}
