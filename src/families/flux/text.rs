//! Turns captions and prompts into CLIP's pooled row and T5's tokens. Either may train while the other is cached.

use std::rc::Rc;

use crate::components::{Component, Components};
use crate::error::Result;
use crate::families::t5_text::{self, weighted_ids};
use crate::families::text::{Prompt, TextEncoder, TextSource};
use crate::networks::clip::{Clip, Reading};
use crate::nn::Step;
use crate::ops::Var;
use crate::precision::Role;
use crate::weights::Weights;

pub const CLIP: Component = Component::CLIP_L;
pub const T5: Component = Component::T5;

pub struct Text {
    pub sources: Vec<Rc<TextSource>>,
    pub weights: Weights,
    pub clip_width: usize,
    pub t5_width: usize,
}

pub fn open(components: &Components, length: usize) -> Result<Text> {
    let mut clip = components.get(CLIP).clip(false)?;
    // Flux reads the pooled text before any projection.
    clip.weights.tensors.retain(|name, _| name.starts_with("text_encoder.text_model."));
    let (weights, _) = components.get(T5).t5()?;
    let text = Text {
        sources: Vec::new(),
        weights: weights.clone().joined([&clip.weights]),
        clip_width: clip.width()?,
        t5_width: weights.get("text_encoder_2.encoder.final_layer_norm.weight")?.count(),
    };
    let pooled = TextSource {
        components: vec![components.get(CLIP).clone()],
        settings: String::new(),
        truncates: Box::new(|_| false),
        vocabularies: vec![clip.vocabulary()?],
        load: Box::new(move |loader| Ok(Box::new(Pooled(Clip::new(loader, &clip)?)))),
        role: Role::Ordinary,
        is_layerwise: false,
    };
    let context = t5_text::source(components.get(T5), length, components.plan.masks_t5_padding)?;
    Ok(Text { sources: vec![Rc::new(pooled), Rc::new(context)], ..text })
}

struct Pooled(Clip);

impl TextEncoder for Pooled {
    fn encode<'m>(&'m self, step: &Step<'_, 'm>, text: &Prompt) -> Result<Vec<Var>> {
        let (words, _) = weighted_ids(text, |part| self.0.words(step.adapters, part))?;
        Ok(vec![self.0.pool(step, &self.0.encode(step, &[words], Reading { chunks: 1, skipped_layers: 1 }))])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Precision;
    use crate::device::DType;
    use crate::families::Checkpoint;
    use crate::families::new_tokens::tests::Case;
    use crate::families::parity::loader;
    use crate::ops::{Tape, join_columns, reshape, stack_rows};
    use crate::progress::Silent;
    use crate::testing::{assert_close, fixture_path, on_each_device, options};

    on_each_device! {
        fn new_tokens_match_in_outputs_and_gradients(device) {
            let plan = options("t5xxl_max_token_length = 24").model(fixture_path("flux/dev"), &mut Default::default());
            let checkpoint = Checkpoint::open(&plan, &Silent).unwrap();
            let loader = loader(&device, Precision::Fp32);
            let encoders = Vec::from_iter(checkpoint.family.text().iter().map(|source| (source.load)(&loader).unwrap()));
            let case = Case::new("flux", &checkpoint, &device);
            let tape = Tape::recording(usize::MAX);
            let read = |prompt: &String| {
                let step = Step::plain(&tape, &case.network.adapters);
                let [pooled, context] = [0, 1].map(|index| encoders[index].encode(&step, &Prompt::Caption(prompt.clone())).unwrap().remove(0));
                join_columns(&tape, &reshape(&tape, &context, context.value.rows() * context.value.columns()), &pooled)
            };
            let texts = stack_rows(&tape, case.prompts.iter().map(read).collect());
            let [expected, gradient] = ["texts", "to_texts"].map(|name| case.expected.get(name).unwrap().to_vec());
            assert_close("the texts", &texts.value.to_vec().unwrap(), &expected, 1e-4);
            let gradient = device.upload(&gradient, texts.value.columns(), DType::F32);
            tape.backward(texts, gradient);
            case.compare_gradients(1.0, [1e-4, 1e-4]);
        }
    }
}
