//! Guidance moves away from a second transformer, which reads no text and takes no adapter.

use std::rc::Rc;

use super::{UNCONDITIONAL, names};
use crate::adapters::Target;
use crate::components::Components;
use crate::config::{LossPlan, Quantize, Sampler, Schedule, StepPlan};
use crate::error::{Problems, Result};
use crate::families::flow::{Denoiser, Pipeline, predictor};
use crate::families::*;
use crate::networks::Size;
use crate::networks::vae::Autoencoder;
use crate::nn::{Adapters, Loader, Site, Step};
use crate::ops::Loss;
use crate::precision::WeightPlacement;
use crate::weights::Weights;

#[derive(Clone)]
pub struct Guided {
    pipeline: Rc<Pipeline>,
    /// The unconditional transformer's.
    weights: Option<Weights>,
    warnings: Vec<String>,
}

struct Transformers {
    family: Guided,
    conditional: Denoiser,
    loader: Loader,
}

impl Guided {
    pub fn new(pipeline: Pipeline, components: &Components) -> Self {
        let weights = components.optional(UNCONDITIONAL).map(|found| found.placed(names::ours(found.weights.clone())));
        let lacking = "This Ideogram 4 has no unconditional transformer, so it guides its own samples, and they differ from ComfyUI's. Training is the same. For ComfyUI's, set unconditional_dit to ideogram4_unconditional_fp8_scaled.safetensors.";
        let warnings = Vec::from_iter(weights.is_none().then(|| lacking.to_owned()));
        Self { pipeline: pipeline.into(), weights, warnings }
    }
}

impl Family for Guided {
    fn spec(&self) -> FamilySpec {
        self.pipeline.spec
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn review(&self, plan: &StepPlan, problems: &mut Problems) {
        self.pipeline.review(plan, problems);
    }

    fn identifying_weights(&self) -> Weights {
        self.pipeline.identifying_weights()
    }

    fn sampling_weights(&self) -> Option<&Weights> {
        self.weights.as_ref()
    }

    fn vae(&self) -> &Autoencoder {
        &self.pipeline.vae
    }

    fn text(&self) -> &[Rc<TextSource>] {
        &self.pipeline.text
    }

    fn model(&self, loader: &Loader, encoders: Vec<Box<dyn TextEncoder>>) -> Result<Box<dyn Model>> {
        let conditional = self.pipeline.denoiser(loader, encoders)?;
        Ok(Box::new(Transformers { family: self.clone(), conditional, loader: loader.afresh() }))
    }

    fn target(&self, site: Site) -> Option<Target> {
        self.pipeline.target(site)
    }
}

impl Model for Transformers {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss> {
        self.conditional.loss(step, batch, plan)
    }

    fn sigmas(&self, latents: Size, steps: usize, sampler: Sampler, schedule: Option<Schedule>) -> SigmaSchedule {
        self.conditional.sigmas(latents, steps, sampler, schedule)
    }

    fn predictor<'m>(&'m self, adapters: &'m Adapters, conditions: Conditions) -> Result<Predictor<'m>> {
        if conditions.prompt.is_some() {
            return self.conditional.predictor(adapters, conditions);
        }
        let transformer = match &self.family.weights {
            // It stays in its file, and only for this image, so training has no less VRAM.
            Some(weights) => {
                let offloaded = WeightPlacement { quantize: Quantize::None, resident_bytes: 0 };
                let loader = Loader::placement(&self.loader.device, self.loader.policy, offloaded);
                self.family.pipeline.load(&loader, weights, UNCONDITIONAL.folder)?
            }
            None => self.conditional.transformer.clone(),
        };
        Ok(predictor(transformer, adapters, Vec::new(), conditions))
    }
}
