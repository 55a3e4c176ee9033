//! A family's text encoders and its transformer: the loss, and the slope that samplers follow.

use super::transformer::{Input, Transformer};
use super::{FlowSchedule, loss, patches};
use crate::config::{LossPlan, Sampler, Schedule};
use crate::error::Result;
use crate::models::{Conditions, Descent, Example, Model, Size, Slope, Wording};
use crate::nn::{Adapters, Step};
use crate::ops::{Loss, Tape, Var};

pub trait ReadText {
    /// What the encoders make of `text`, in the order that the family's transformer expects.
    fn read<'m>(&'m self, step: &Step<'_, 'm>, text: &Wording) -> Result<Vec<Var>>;
}

/// Where the scripts and the pipelines of two families differ.
#[derive(Clone, Copy)]
pub struct Habits {
    pub schedule: FlowSchedule,
    /// It trains on the mean of a picture's latents, and not on a draw from them. So does every pair of pictures.
    pub trains_on_means: bool,
    /// A picture's first noise is drawn as a plane for each value of a token, and not for each channel.
    pub draws_tokens: bool,
}

pub struct Denoiser {
    pub reader: Box<dyn ReadText>,
    pub transformer: Box<dyn Transformer>,
    pub habits: Habits,
}

impl Model for Denoiser {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss> {
        loss::loss(step.tape, batch, plan, self.habits.trains_on_means, |noised| {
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
        let descent = self.habits.schedule.descent(latents.shrunk(patches::SIDE).area(), steps, schedule);
        if self.habits.draws_tokens { Descent { arrange_noise: patches::from_planes, ..descent } } else { descent }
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
