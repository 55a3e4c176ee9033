//! Flux's transformer, under diffusers' names.
//!
//! The samples of a batch share each segment but no product, so their texts may differ in length.

use std::rc::Rc;

use super::LATENT_CHANNELS;
use super::blocks::{Block, EPSILON, Sample};
use super::text::Text;
use crate::device::{DType, Device};
use crate::error::Result;
use crate::models::Image;
use crate::models::embedding::{Perceptron, waves};
use crate::models::flow::patches;
use crate::nn::{Builder, Linear, Rotary, Step};
use crate::ops::{Activation, Var, activate, convert, modulate, pick_rows, split_rows, stack_rows};

pub const TOKEN_WIDTH: usize = LATENT_CHANNELS * patches::SIDE * patches::SIDE;
pub const WAVES: usize = 256;
const ROTARY_BASE: f64 = 10_000.0;

/// One picture to denoise.
pub struct Input<'a> {
    pub noisy: &'a Image,
    /// The latents of Kontext's reference picture.
    pub reference: Option<&'a Image>,
    pub sigma: f32,
    pub guidance: f32,
    pub text: &'a Text,
}

pub struct Transformer {
    time: Perceptron,
    /// schnell has none.
    guidance: Option<Perceptron>,
    pooled: Perceptron,
    text_in: Linear,
    picture_in: Linear,
    blocks: Vec<Block>,
    last_modulation: Linear,
    picture_out: Linear,
    /// The shares of a head that are turned by a token's picture, row and column.
    rotary_widths: [usize; 3],
    device: Device,
    narrow: DType,
    wide: DType,
}

impl Transformer {
    /// `text_widths` are those of T5 and of CLIP.
    pub fn new(builder: &Builder, text_widths: [usize; 2], rotary_widths: [usize; 3]) -> Result<Self> {
        let outer = builder.delicate();
        let picture_in = Linear::new(&outer.at("x_embedder"), TOKEN_WIDTH, None)?;
        let (width, head_width) = (picture_in.outputs(), rotary_widths.iter().sum());
        builder.heads(width, head_width)?;
        let embedder = |name: &str, inputs| Perceptron::new(&outer.at("time_text_embed").at(name), inputs, Some(width));
        let double = builder.list("transformer_blocks").into_iter().map(|at| Block::double(&at, width, head_width));
        let single =
            builder.list("single_transformer_blocks").into_iter().map(|at| Block::single(&at, width, head_width));
        let guidance = builder.optional("time_text_embed.guidance_embedder");
        let transformer = Self {
            time: embedder("timestep_embedder", WAVES)?,
            guidance: guidance.map(|_| embedder("guidance_embedder", WAVES)).transpose()?,
            pooled: embedder("text_embedder", text_widths[1])?,
            text_in: Linear::new(&outer.at("context_embedder"), text_widths[0], width)?,
            picture_in,
            blocks: double.chain(single).collect::<Result<_>>()?,
            last_modulation: Linear::new(&outer.at("norm_out.linear"), width, 2 * width)?,
            picture_out: Linear::new(&outer.at("proj_out"), width, TOKEN_WIDTH)?,
            rotary_widths,
            device: builder.device().clone(),
            narrow: builder.dtype(),
            wide: builder.wide_dtype(),
        };
        builder.check_all_used().map(|()| transformer)
    }

    /// For each input, a row of fp32 for each of its noisy latents.
    pub fn forward<'m>(&'m self, step: &Step<'_, 'm>, inputs: &[Input]) -> Vec<Var> {
        let embedded = inputs.iter().enumerate().map(|(index, input)| self.embed(&step.of_sample(index), input));
        let (tokens, samples): (Vec<_>, Vec<_>) = embedded.unzip();
        let (mut x, samples) = (stack_rows(step.tape, tokens), Rc::<[Sample]>::from(samples));
        for block in &self.blocks {
            let samples = samples.clone();
            x = step.segment(move |step| {
                stack_rows(
                    step.tape,
                    each_sample(step, &x, &samples, |step, x, index| block.forward(step, x, &samples[index])),
                )
            });
        }
        each_sample(step, &x, &samples, |step, x, index| {
            let (sample, size) = (&samples[index], inputs[index].noisy.size);
            let noisy = sample.text_tokens..sample.text_tokens + size.shrunk(patches::SIDE).area();
            let [scale, shift] = sample.figures(step, &self.last_modulation);
            let normal = modulate(step.tape, &pick_rows(step.tape, x, vec![noisy]), &shift, &scale, EPSILON);
            patches::unpack(step.tape, &convert(step.tape, &self.picture_out.forward(step, &normal), DType::F32), size)
        })
    }

    fn embed(&self, step: &Step, &Input { noisy, reference, sigma, guidance, text }: &Input) -> (Var, Sample) {
        let wave = |number: f32| {
            Var::from(self.device.upload(&waves(number * 1000.0, WAVES).collect::<Vec<_>>(), WAVES, self.wide))
        };
        let mut sum = self.time.forward(step, &wave(sigma), None);
        if let Some(embedder) = &self.guidance {
            sum = embedder.forward(step, &wave(guidance), Some(&sum));
        }
        sum = self.pooled.forward(step, &convert(step.tape, &text.pooled, self.wide), Some(&sum));

        let (pictures, text_tokens) = (Vec::from_iter([noisy].into_iter().chain(reference)), text.context.value.rows());
        let places = pictures.iter().enumerate().flat_map(|(number, picture)| {
            patches::places(picture.size).map(move |[row, column]| [number, row, column])
        });
        let positions: Vec<_> = std::iter::repeat_n([0; 3], text_tokens).chain(places).collect();
        let sample = Sample {
            text_tokens,
            tokens: positions.len(),
            steering: step.tape.share(activate(step.tape, &sum, Activation::Silu)),
            rotary: Rotary::new(&self.device, &positions, self.rotary_widths, ROTARY_BASE),
            narrow: self.narrow,
        };
        let pictures = self.picture_in.forward(step, &patches::pack(&pictures, &self.device, self.wide).into());
        (stack_rows(step.tape, vec![self.text_in.forward(step, &text.context), pictures]), sample)
    }
}

fn each_sample(step: &Step, x: &Var, samples: &[Sample], work: impl Fn(&Step, &Var, usize) -> Var) -> Vec<Var> {
    let parts = split_rows(step.tape, x, &samples.iter().map(|sample| sample.tokens).collect::<Vec<_>>());
    parts.iter().enumerate().map(|(index, x)| work(&step.of_sample(index), x, index)).collect()
}
