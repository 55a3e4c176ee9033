//! The course of every family's transformer: embed each sample, run the blocks, and leave.
//!
//! The samples of a batch share each segment but no product, so their texts may differ in length.

use std::ops::Range;
use std::rc::Rc;

use super::blocks::{Sample, figures, modulated};
use super::patches::{self, Order};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::models::embedding::waves;
use crate::models::{Image, Size};
use crate::nn::{Builder, Linear, Rotary, Step};
use crate::ops::{Var, convert, pick_rows, split_rows, stack_rows};

/// The width in which a noise level or a guidance scale is told.
pub const WAVES: usize = 256;

/// One picture to denoise.
pub struct Input<'a> {
    pub noisy: &'a Image,
    /// The latents of the picture that is edited.
    pub reference: Option<&'a Image>,
    pub sigma: f32,
    pub guidance: f32,
    /// As `ReadText` gives it.
    pub text: &'a [Var],
}

impl Input<'_> {
    /// In the order of their tokens.
    pub fn pictures(&self) -> Vec<&Image> {
        [self.noisy].into_iter().chain(self.reference).collect()
    }
}

pub trait Transformer {
    /// For each input, a row of fp32 for each of its noisy latents.
    fn forward<'m>(&'m self, step: &Step<'_, 'm>, inputs: &[Input]) -> Vec<Var>;
}

/// What is a family's own. Its tokens are those of the text, under them the noisy picture's, and then any others.
pub trait Stages {
    /// What its blocks need to know of a sample, beside what all need.
    type Extra;

    fn embed(&self, step: &Step, input: &Input) -> (Var, Sample<Self::Extra>);
    fn blocks(&self) -> usize;
    /// It leaves as many tokens as it is given.
    fn block(&self, index: usize, step: &Step, x: &Var, sample: &Sample<Self::Extra>) -> Var;
    fn exit(&self) -> &Exit;
}

impl<S: Stages> Transformer for S {
    fn forward<'m>(&'m self, step: &Step<'_, 'm>, inputs: &[Input]) -> Vec<Var> {
        let embedded = inputs.iter().enumerate().map(|(index, input)| self.embed(&step.of_sample(index), input));
        let (tokens, samples): (Vec<_>, Vec<_>) = embedded.unzip();
        let lengths = Vec::from_iter(tokens.iter().map(|tokens| tokens.value.rows()));
        let (mut x, batch) = (stack_rows(step.tape, tokens), Rc::new((samples, lengths)));
        for blocks in segments(self.blocks()) {
            let batch = batch.clone();
            x = step.segment(move |step| {
                let work = |step: &Step, x: &Var, index: usize| {
                    blocks.clone().fold(x.clone(), |x, block| self.block(block, step, &x, &batch.0[index]))
                };
                stack_rows(step.tape, each_sample(step, &x, &batch.1, work))
            });
        }
        let leave = |step: &Step, x: &Var, index: usize| {
            self.exit().forward(step, x, &batch.0[index], inputs[index].noisy.size)
        };
        each_sample(step, &x, &batch.1, leave)
    }
}

/// The blocks of each segment. The backward pass reaches the first ones when it has freed the inputs of the later
/// ones, and so has room for two blocks at once. Keeping half as many inputs there costs no more work.
fn segments(blocks: usize) -> impl Iterator<Item = Range<usize>> {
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

/// Brings pictures and numbers to the device.
pub struct Entrance {
    pub picture: Linear,
    order: Order,
    pub device: Device,
    pub wide: DType,
}

impl Entrance {
    /// `builder` is at the layer that reads patches of latents with this many `channels`.
    pub fn new(builder: &Builder, channels: usize, order: Order) -> Result<Self> {
        Ok(Self {
            picture: Linear::new(&builder.delicate(), channels * patches::AREA, None)?,
            order,
            device: builder.device().clone(),
            wide: builder.wide_dtype(),
        })
    }

    pub fn width(&self) -> usize {
        self.picture.outputs()
    }

    /// For a noise level or a guidance scale.
    pub fn waves(&self, number: f32) -> Var {
        self.device.upload(&Vec::from_iter(waves(number * 1000.0, WAVES)), WAVES, self.wide).into()
    }

    pub fn tokens(&self, step: &Step, pictures: &[&Image]) -> Var {
        self.picture.forward(step, &patches::pack(pictures, self.order, &self.device, self.wide).into())
    }

    /// Every block reads `steering`.
    pub fn sample<E>(&self, step: &Step, text_tokens: usize, steering: Var, rotary: Rotary, extra: E) -> Sample<E> {
        Sample { text_tokens, steering: step.tape.share(steering), rotary, extra }
    }
}

/// The figures that the last modulation makes, in their order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Figures {
    ScaleAndShift,
    ShiftAndScale,
    Scale,
}

/// Turns the noisy picture's tokens into its prediction.
pub struct Exit {
    modulation: Linear,
    figures: Figures,
    out: Linear,
    order: Order,
    sign: f32,
}

impl Exit {
    /// `names` are those of the modulation, which reads a steering of `steering_width`, and of the last layer.
    pub fn new(
        builder: &Builder,
        names: [&str; 2],
        figures: Figures,
        steering_width: usize,
        entrance: &Entrance,
    ) -> Result<Self> {
        let (builder, width) = (builder.delicate(), entrance.width());
        let count = if figures == Figures::Scale { 1 } else { 2 };
        Ok(Self {
            modulation: Linear::new(&builder.at(names[0]), steering_width, count * width)?,
            figures,
            out: Linear::new(&builder.at(names[1]), width, entrance.picture.inputs())?,
            order: entrance.order,
            sign: 1.0,
        })
    }

    /// For a model that predicts `clean - noise`.
    pub fn negated(self) -> Self {
        Self { sign: -1.0, ..self }
    }

    fn forward<E>(&self, step: &Step, x: &Var, sample: &Sample<E>, size: Size) -> Var {
        let (scale, shift) = match self.figures {
            Figures::ScaleAndShift => {
                let [scale, shift] = figures(step, &self.modulation, &sample.steering);
                (scale, Some(shift))
            }
            Figures::ShiftAndScale => {
                let [shift, scale] = figures(step, &self.modulation, &sample.steering);
                (scale, Some(shift))
            }
            Figures::Scale => {
                let [scale] = figures(step, &self.modulation, &sample.steering);
                (scale, None)
            }
        };
        let noisy = sample.text_tokens..sample.text_tokens + size.shrunk(patches::SIDE).area();
        let normal = modulated(step, &pick_rows(step.tape, x, vec![noisy]), shift.as_ref(), &scale);
        let tokens = convert(step.tape, &self.out.forward(step, &normal), DType::F32);
        patches::unpack(step.tape, &tokens, self.order, size, self.sign)
    }
}
