//! A family's text encoders and its transformer: the loss, and the prediction that samplers follow.

use std::rc::Rc;

use super::{FlowConventions, loss};
use crate::config::{LossPlan, Sampler, Schedule};
use crate::error::Result;
use crate::families::{Conditions, Example, Model, Predictor, Prompt, SigmaSchedule, TextEncoder};
use crate::networks::Size;
use crate::networks::dit::{Input, Transformer};
use crate::nn::{Adapters, Step};
use crate::ops::{Loss, Tape, Var};

pub struct Denoiser {
    pub encoders: Vec<Box<dyn TextEncoder>>,
    pub transformer: Rc<dyn Transformer>,
    pub conventions: FlowConventions,
}

impl Denoiser {
    /// The outputs of each encoder in turn.
    pub fn encode_text<'m>(&'m self, step: &Step<'_, 'm>, text: &Prompt) -> Result<Vec<Var>> {
        Ok(self.encoders.iter().map(|encoder| encoder.encode(step, text)).collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Model for Denoiser {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss> {
        loss::loss(step.tape, batch, plan, self.conventions, |noised| {
            let conditions = batch.iter().enumerate().map(|(index, example)| {
                let text = self.encode_text(&step.of_sample(index), &example.prompt())?;
                Ok((text, Vec::from_iter(example.controls.iter().map(|control| control.sampled(None)))))
            });
            let conditions = conditions.collect::<Result<Vec<_>>>()?;
            let inputs = noised.iter().zip(&conditions).map(|(noised, (text, references))| Input {
                noisy: &noised.input,
                references,
                sigma: noised.sigma,
                next_sigma: noised.sigma,
                guidance: plan.flow.guidance,
                text,
            });
            Ok(self.transformer.forward(step, &inputs.collect::<Vec<_>>()))
        })
    }

    fn sigmas(&self, latents: Size, steps: usize, _: Sampler, schedule: Option<Schedule>) -> SigmaSchedule {
        let FlowConventions { schedule: own, arrange_noise, token_side, .. } = self.conventions;
        SigmaSchedule { arrange_noise, ..own.sigmas(latents.shrunk(token_side).area(), steps, schedule) }
    }

    fn predictor<'m>(&'m self, adapters: &'m Adapters, conditions: Conditions) -> Result<Predictor<'m>> {
        let prompt = Prompt::Sample(conditions.prompt.unwrap_or_default().into()).about(conditions.references);
        let text = self.encode_text(&Step::plain(&Tape::off(), adapters), &prompt)?;
        Ok(predictor(self.transformer.clone(), adapters, text, conditions))
    }
}

/// `text` stands for the prompt of the conditions.
pub fn predictor<'m>(
    transformer: Rc<dyn Transformer>,
    adapters: &'m Adapters,
    text: Vec<Var>,
    conditions: Conditions,
) -> Predictor<'m> {
    let Conditions { controls, guidance, .. } = conditions;
    let references = Vec::from_iter(controls.iter().map(|control| control.sampled(None)));
    Box::new(move |noisy, at, next_sigma| {
        let input = Input { noisy, references: &references, sigma: at.sigma, next_sigma, guidance, text: &text };
        transformer.forward(&Step::plain(&Tape::off(), adapters), &[input])[0].value.to_vec()
    })
}
