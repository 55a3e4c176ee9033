//! The passes that a batch trains with. Most learn from the images' noise, and some from the base model's predictions.

use std::borrow::Cow;

use rand::seq::IndexedRandom;

use crate::config::{LossPlan, SliderPair, SliderPlan};
use crate::device::{DType, Tensor};
use crate::error::Result;
use crate::families::{Batch, Example, Model, Prompt};
use crate::nn::{Adapters, Step};
use crate::ops::{Loss, Tape, Var, add, cast};
use crate::random::Purpose;

pub struct Pass<'b> {
    pub batch: Cow<'b, Batch>,
    /// Unless they are the model's usual ones.
    pub targets: Option<Tensor>,
}

/// The model without the adapter that trains.
pub struct BaseModel<'a> {
    pub model: &'a dyn Model,
    pub adapters: &'a Adapters,
    pub loss: &'a LossPlan,
}

/// All that the text encoders read for a `slider`.
pub fn slider_texts(slider: Option<&SliderPlan>) -> impl Iterator<Item = Prompt> {
    let pairs = slider.into_iter().flat_map(|slider| &slider.pairs);
    pairs.flat_map(|pair| [&pair.target, &pair.positive, &pair.negative]).cloned().map(Prompt::Caption)
}

/// One of those whose target the image was generated from, or else any.
fn pair_for<'a>(example: &Example, slider: &'a SliderPlan) -> &'a SliderPair {
    let shows_target = |pair: &&SliderPair| slider.has_own_images && pair.target.trim() == example.caption;
    let mut pairs = Vec::from_iter(slider.pairs.iter().filter(shows_target));
    if pairs.is_empty() {
        pairs.extend(&slider.pairs);
    }
    pairs.choose(&mut example.key.generator(Purpose::SliderPair)).copied().unwrap_or(&slider.pairs[0])
}

impl BaseModel<'_> {
    pub fn passes<'b>(&self, batch: &'b Batch, slider: Option<&SliderPlan>) -> Result<Vec<Pass<'b>>> {
        match slider {
            Some(slider) => self.slider_passes(batch, slider),
            None => Ok(vec![Pass { batch: Cow::Borrowed(batch), targets: self.preserving_targets(batch)? }]),
        }
    }

    fn predict(&self, examples: &[Example]) -> Result<Loss> {
        self.model.loss(&Step::plain(&Tape::off(), self.adapters), examples, self.loss)
    }

    /// Concept sliders (Gandikota et al., arXiv 2311.12092). At a strength of 1 or -1, the adapter adds to the base
    /// model's prediction, or takes from it, the difference that the two prompts make. An example's key gives each
    /// of these the same noise.
    fn slider_passes(&self, batch: &Batch, slider: &SliderPlan) -> Result<Vec<Pass<'static>>> {
        let with = |prompt: fn(&SliderPair) -> &String| {
            let reworded = |own: &Example| Example { caption: prompt(pair_for(own, slider)).clone(), ..own.clone() };
            Vec::from_iter(batch.examples.iter().map(reworded))
        };
        let predict = |examples: &[Example]| -> Result<Var> {
            Ok(cast(&self.predict(examples)?.prediction.value, 1.0, DType::F32).into())
        };
        let examples = with(|pair| &pair.target);
        let neutral = predict(&examples)?;
        let positive = predict(&with(|pair| &pair.positive))?;
        let negative = predict(&with(|pair| &pair.negative))?;
        let difference = add(&Tape::off(), &positive, &negative, -1.0);
        let pass = |sign: f32| {
            let strength = sign * batch.strength.unwrap_or(1.0);
            Pass {
                batch: Cow::Owned(Batch {
                    examples: examples.clone(),
                    strength: Some(strength),
                    weight: batch.weight / 2.0,
                    ..batch.clone()
                }),
                targets: Some(add(&Tape::off(), &neutral, &difference, strength * slider.guidance).value),
            }
        };
        Ok(vec![pass(1.0), pass(-1.0)])
    }

    /// The targets of a batch in which some examples keep the base model's prediction, as kohya's
    /// `diff_output_preservation` has it.
    fn preserving_targets(&self, batch: &Batch) -> Result<Option<Tensor>> {
        if !batch.preserved.contains(&true) {
            return Ok(None);
        }
        let base = self.predict(&batch.examples)?;
        let mut targets = base.targets.to_vec()?;
        let predictions = base.prediction.value.to_vec()?;
        let length = targets.len() / batch.examples.len();
        let examples = targets.chunks_mut(length).zip(predictions.chunks(length)).zip(&batch.preserved);
        examples
            .filter(|(_, is_preserved)| **is_preserved)
            .for_each(|((target, prediction), _)| target.copy_from_slice(prediction));
        Ok(Some(base.targets.device().upload(&targets, base.targets.columns(), DType::F32)))
    }
}
