//! The text encoders and the transformer: the loss, and the slope that samplers follow.

use super::Flux;
use super::text::Reader;
use super::transformer::{Input, Transformer};
use crate::config::{LossPlan, Sampler, Schedule};
use crate::error::Result;
use crate::models::flow::{self, FlowSchedule, patches};
use crate::models::{Conditions, Descent, Example, Model, Size, Slope, Wording};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::{Loss, Tape};
use crate::precision::Role;

pub struct Denoiser {
    pub(super) reader: Reader,
    pub(super) transformer: Transformer,
    schedule: FlowSchedule,
}

impl Denoiser {
    /// Given `only_texts`, it encodes them and drops T5 before the transformer is loaded.
    pub fn new(family: &Flux, loader: &Loader, only_texts: Option<&[Wording]>) -> Result<Self> {
        let (parts, reader) = (&family.parts, Reader::new(family, loader, only_texts)?);
        let builder = loader.builder(&parts.weights, "transformer", Role::Ordinary);
        let transformer = Transformer::new(&builder, reader.widths, parts.rotary_widths)?;
        Ok(Self { reader, transformer, schedule: parts.schedule })
    }
}

impl Model for Denoiser {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss> {
        flow::loss::loss(step.tape, batch, plan, |noised| {
            let conditions = batch.iter().enumerate().map(|(index, example)| {
                let text = self.reader.read(&step.of_sample(index), &Wording::Caption(example.caption.clone()))?;
                Ok((text, example.control.as_ref().map(|control| control.drawn(None))))
            });
            let conditions = conditions.collect::<Result<Vec<_>>>()?;
            let inputs = noised.iter().zip(&conditions).map(|(noised, (text, reference))| Input {
                noisy: &noised.input,
                reference: reference.as_ref(),
                sigma: noised.sigma,
                guidance: plan.flow.guidance,
                text,
            });
            Ok(self.transformer.forward(step, &inputs.collect::<Vec<_>>()))
        })
    }

    fn descent(&self, latents: Size, steps: usize, _: Sampler, schedule: Option<Schedule>) -> Descent {
        self.schedule.descent(latents.shrunk(patches::SIDE).area(), steps, schedule)
    }

    fn slope<'m>(&'m self, adapters: &'m Adapters, conditions: Conditions) -> Result<Slope<'m>> {
        let Conditions { prompt, control, guidance, .. } = conditions;
        let prompt = Wording::Prompt(prompt.unwrap_or_default().into());
        let text = self.reader.read(&Step::plain(&Tape::off(), adapters), &prompt)?;
        let reference = control.map(|control| control.drawn(None));
        Ok(Box::new(move |noisy, level| {
            let input = Input { noisy, reference: reference.as_ref(), sigma: level.sigma, guidance, text: &text };
            self.transformer.forward(&Step::plain(&Tape::off(), adapters), &[input])[0].value.to_vec()
        }))
    }
}
