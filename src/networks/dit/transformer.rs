//! The course of every family's transformer: embed each sample, run the blocks, and leave.
//!
//! The samples of a batch share each checkpointed block but no product, so their texts may differ in length.

use std::ops::Range;
use std::rc::Rc;

use super::blocks::Sample;
use super::ends::FinalLayer;
use crate::networks::Image;
use crate::nn::Step;
use crate::ops::{Var, join_columns, split_rows, stack_rows};

/// One image to denoise.
pub struct Input<'a> {
    pub noisy: &'a Image,
    /// The latents of the images that are edited, each at its own size.
    pub references: &'a [Image],
    pub sigma: f32,
    /// Where the sampler's step ends. In training it is `sigma`.
    pub next_sigma: f32,
    pub guidance: f32,
    /// As the family's text encoders give it.
    pub text: &'a [Var],
}

impl Input<'_> {
    /// In the order of their tokens.
    pub fn images(&self) -> Vec<&Image> {
        [self.noisy].into_iter().chain(self.references).collect()
    }

    /// The outputs of the text encoder, side by side.
    pub fn joined_text(&self, step: &Step) -> Var {
        self.text[1..].iter().fold(self.text[0].clone(), |text, next| join_columns(step.tape, &text, next))
    }
}

pub trait Transformer {
    /// For each input, a row of fp32 for each of its noisy latents.
    fn forward<'m>(&'m self, step: &Step<'_, 'm>, inputs: &[Input]) -> Vec<Var>;
}

/// What is a family's own. Its tokens are those of the text, under them the noisy image's, and then any others.
pub trait Stages {
    /// What its blocks need to know of a sample, beside what all need.
    type Extra;

    fn embed<'m>(&'m self, step: &Step<'_, 'm>, input: &Input) -> (Var, (Sample, Self::Extra));
    fn blocks(&self) -> usize;
    /// It leaves as many tokens as it is given.
    fn block(&self, index: usize, step: &Step, x: &Var, sample: &(Sample, Self::Extra)) -> Var;
    fn final_layer(&self) -> &FinalLayer;
}

impl<S: Stages> Transformer for S {
    fn forward<'m>(&'m self, step: &Step<'_, 'm>, inputs: &[Input]) -> Vec<Var> {
        let embedded = inputs.iter().enumerate().map(|(index, input)| self.embed(&step.of_sample(index), input));
        let (tokens, samples): (Vec<_>, Vec<_>) = embedded.unzip();
        let lengths = Rc::<[usize]>::from_iter(tokens.iter().map(|tokens| tokens.value.rows()));
        let samples = Rc::new(samples);
        let mut x = stack_rows(step.tape, tokens);
        for blocks in checkpointed_ranges(self.blocks()) {
            let samples = samples.clone();
            let lengths = lengths.clone();
            x = step.checkpointed(move |step| {
                let work = |step: &Step, x: &Var, index: usize| {
                    blocks.clone().fold(x.clone(), |x, block| self.block(block, step, &x, &samples[index]))
                };
                stack_rows(step.tape, each_sample(step, &x, &lengths, work))
            });
        }
        each_sample(step, &x, &lengths, |step, x, index| {
            self.final_layer().forward(step, x, &samples[index].0, inputs[index].noisy.size)
        })
    }
}

/// The blocks of each checkpointed block. The backward pass reaches the first ones when it has freed the inputs of the later
/// ones, and so has room for two blocks at once. Keeping half as many inputs there costs no more work.
fn checkpointed_ranges(blocks: usize) -> impl Iterator<Item = Range<usize>> {
    // About what a block's activations are to its input.
    const ACTIVATIONS: usize = 16;
    let paired = blocks.saturating_sub(ACTIVATIONS) / 2 * 2;
    let pairs = (0..paired).step_by(2).map(|first| first..first + 2);
    pairs.chain((paired..blocks).map(|block| block..block + 1))
}

fn each_sample(step: &Step, x: &Var, lengths: &[usize], work: impl Fn(&Step, &Var, usize) -> Var) -> Vec<Var> {
    let parts = split_rows(step.tape, x, lengths);
    parts.iter().enumerate().map(|(index, x)| work(&step.of_sample(index), x, index)).collect()
}
