//! What one image is generated from.

use std::rc::Rc;

use crate::adapters::TokenNames;
use crate::config::{Need, SamplePrompt, Sampler, Schedule};
use crate::data::ControlImage;
use crate::error::{Error, Problems, Result};
use crate::families::{Family, FamilySpec};
use crate::networks::{Image, Reference, Size};
use crate::nn::Loader;

use super::noise;
use super::png::to_rgb;

const LONGEST_PROMPT: usize = 10_000;

#[derive(Clone)]
pub struct Request {
    pub prompt: String,
    pub negative: Option<String>,
    pub steps: usize,
    /// diffusers' `guidance_scale`.
    pub guidance: f32,
    pub seed: u64,
    pub size: Size,
    pub sampler: Sampler,
    pub schedule: Option<Schedule>,
    /// At `size`. For a family that reads references, each has its own shape.
    pub controls: Vec<Rc<Image>>,
    /// The same, for a family that sees them.
    pub references: Vec<Reference>,
    pub start: Option<Start>,
    /// That of the adapter which trains, in a run's own samples.
    pub strength: f32,
}

/// The image that img2img starts from.
#[derive(Clone)]
pub struct Start {
    /// At the request's size, and once that is `encoded` as the VAE gives it.
    pub image: Rc<Image>,
    /// The share of the steps that are taken.
    pub strength: f64,
}

impl Request {
    /// `seed` counts if the prompt has none.
    pub fn new(prompt: &SamplePrompt, seed: u64, spec: FamilySpec) -> Self {
        let SamplePrompt { steps, guidance, distilled_guidance, sampler, schedule, size: (width, height), .. } =
            *prompt;
        let negative = prompt.negative.clone();
        let seed = prompt.seed.unwrap_or(seed);
        Self {
            prompt: prompt.text.clone(),
            negative,
            steps: steps.unwrap_or(spec.usual_steps),
            guidance: distilled_guidance
                .filter(|_| spec.guidance.is_told())
                .or(guidance)
                .unwrap_or(spec.usual_guidance),
            seed,
            size: Size { width, height },
            sampler,
            schedule,
            controls: Vec::new(),
            references: Vec::new(),
            start: None,
            strength: 1.0,
        }
    }

    /// For a line of a file of prompts. Its size is rounded, as kohya rounds it.
    pub fn of_line(prompt: &SamplePrompt, seed: u64, spec: FamilySpec, problems: &mut Problems) -> Self {
        let mut request = Self::new(prompt, seed, spec);
        if prompt.distilled_guidance.is_some() && !spec.guidance.is_told() {
            problems.warn(format!("In {}, --g does nothing for this model. The guidance scale is --l.", prompt.place));
        }
        if prompt.negative.as_ref().is_some_and(|text| !text.is_empty()) && !request.is_guided(spec) {
            problems.warn(format!("In {}, --n does nothing {}.", prompt.place, spec.why_unguided("--l")));
        }
        let Size { width, height } = request.size;
        let [width, height] = [width, height].map(|side| (side / spec.patch_side).max(1) * spec.patch_side);
        if request.size != (Size { width, height }) {
            problems.note(format!("In {}, {} is rounded to {width}x{height}.", prompt.place, request.size));
            request.size = Size { width, height };
        }
        problems.keep(request.check(spec, &format!("The width or height of {}", prompt.place)));
        let controls =
            Vec::from_iter(prompt.controls.iter().filter_map(|path| problems.keep(ControlImage::open(path))));
        problems.keep(request.add_controls(&controls, spec));
        request
    }

    pub fn add_controls(&mut self, images: &[ControlImage], spec: FamilySpec) -> Result<()> {
        if images.len() > 1 && !spec.reads_references {
            return Err(Error::input(format!(
                "{} takes no more than one control image for a prompt. Give one.",
                spec.name
            )));
        }
        for image in images {
            let size =
                if spec.reads_references { image.size().at_area_of(self.size, spec.patch_side) } else { self.size };
            let control = image.at(size)?;
            if spec.sees_references {
                self.references.push(to_rgb(&control)?.into());
            }
            self.controls.push(control.into());
        }
        Ok(())
    }

    /// What tells it from a run's other samples.
    pub fn label(&self) -> String {
        if self.strength == 1.0 { self.prompt.clone() } else { format!("{} (strength {})", self.prompt, self.strength) }
    }

    /// Grows with the memory that it takes.
    pub fn cost(&self) -> (usize, usize) {
        (self.size.area() * (1 + self.controls.len()), self.prompt.len())
    }

    /// As diffusers' pipelines count them: those of flow models round up, and the others down.
    pub fn steps_taken(&self, spec: FamilySpec) -> usize {
        let exact = self.steps as f64 * self.start.as_ref().map_or(1.0, |start| start.strength);
        if spec.meets.contains(&Need::FlowMatching) {
            self.steps - (self.steps as f64 - exact) as usize
        } else {
            exact as usize
        }
    }

    /// Puts new tokens in place of the words that stand for them.
    pub fn spell_out(&mut self, names: &TokenNames) {
        [&mut self.prompt].into_iter().chain(&mut self.negative).for_each(|text| *text = names.spell_out(text));
    }

    /// Whether each step also runs without the prompt, to move away from that.
    pub fn is_guided(&self, spec: FamilySpec) -> bool {
        spec.guidance.neutral_scale().is_some_and(|neutral| self.guidance > neutral)
    }

    /// The same, with its images as the model reads them.
    pub fn encoded(&self, family: &dyn Family, loader: &Loader) -> Result<Self> {
        let mut own = self.clone();
        let controls = own.controls.iter_mut().filter(|_| family.spec().reads_references);
        for image in controls.chain(own.start.as_mut().map(|start| &mut start.image)) {
            *image = family.vae().encoder(loader)?.encode(image)?.into();
            loader.device.release_unused()?;
        }
        Ok(own)
    }

    /// Refuses what the model cannot generate. `sides` names the options that set the size.
    pub fn check(&self, spec: FamilySpec, sides: &str) -> Result<()> {
        spec.check_sides(sides, &[self.size.width, self.size.height])?;
        if self.size.shrunk(spec.latent_side).area() * spec.latent_channels < noise::FEWEST {
            return Err(Error::input(format!("{sides} is too small to generate: {}. Raise it.", self.size)));
        }
        match [&self.prompt].into_iter().chain(&self.negative).find(|text| text.len() > LONGEST_PROMPT) {
            Some(text) => Err(Error::input(format!(
                "The prompt that starts {:?} is over {LONGEST_PROMPT} letters long. Shorten it.",
                text.chars().take(40).collect::<String>()
            ))),
            None => Ok(()),
        }
    }
}
