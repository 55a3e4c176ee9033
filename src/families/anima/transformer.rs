//! diffusers' `CosmosTransformer3DModel`, for one frame: only the image has tokens, and they attend to the text.

use crate::device::DType;
use crate::error::Result;
use crate::networks::Image;
use crate::networks::dit::*;
use crate::networks::embedding::{Perceptron, timestep_embedding};
use crate::nn::{Builder, Linear, RmsNorm, Rotary, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, add, convert, split_columns};

const HEAD_EPSILON: f32 = 1e-5;

/// Two layers of low rank, whose output is added to a modulation that all share.
struct OwnModulation([Linear; 2]);

impl OwnModulation {
    fn new(builder: &Builder, width: usize, parts: usize) -> Result<Self> {
        let first = Linear::new(&builder.at("linear_1"), width, None)?;
        let second = Linear::new(&builder.at("linear_2"), first.outputs(), parts * width)?;
        Ok(Self([first, second]))
    }

    fn forward(&self, step: &Step, time: &Var, shared: &Var) -> Var {
        let own = self.0[1].forward(step, &self.0[0].forward(step, time));
        add(step.tape, &convert(step.tape, &own, DType::F32), shared, 1.0)
    }
}

struct Block {
    modulations: [OwnModulation; 3],
    attention: Attention,
    to_text: CrossAttention,
    feed: Mlp,
}

pub struct Transformer {
    embedders: Embedders,
    shared_modulation: Perceptron,
    time_norm: RmsNorm,
    blocks: Vec<Block>,
    last_modulation: OwnModulation,
    final_layer: FinalLayer,
}

pub struct Conditioning {
    text: Var,
    time: Var,
    /// In fp32.
    shared_modulation: Var,
    /// Attention to the text has no positions.
    unrotated: Rotary,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("patch_embed.proj"), channels + 1, Order::ByChannel, axes)?;
        let embedders = embedders.leaving(Order::ByLatent, channels);
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: HEAD_EPSILON };
        let block = |at: &Builder| {
            let modulation = |name| OwnModulation::new(&at.at(name).delicate(), width, 3);
            Ok(Block {
                modulations: [modulation("norm1")?, modulation("norm2")?, modulation("norm3")?],
                attention: Attention::new(&at.at("attn1"), &IMAGE, widths)?,
                to_text: CrossAttention::new(&at.at("attn2"), &IMAGE, widths, text_width)?,
                feed: Mlp::new(&at.at("ff"), &["net.0.proj"], Hidden::ExactGelu, "net.2", width)?,
            })
        };
        Ok(Self {
            shared_modulation: Perceptron::new(&outer.at("time_embed.t_embedder"), width, Some(3 * width))?,
            time_norm: RmsNorm::new(&outer.at("time_embed.norm"), width)?,
            blocks: builder.list("transformer_blocks").iter().map(block).collect::<Result<_>>()?,
            last_modulation: OwnModulation::new(&outer.at("norm_out"), width, 2)?,
            final_layer: FinalLayer::told_shift_and_scale(&builder.at("proj_out"), &embedders)?,
            embedders,
        })
    }
}

/// The model has a last channel for a mask of padding, and an image has none.
fn with_empty_mask(latents: &Image) -> Image {
    let values = latents.values.chunks(latents.channels).flat_map(|latent| latent.iter().copied().chain([0.0]));
    Image { size: latents.size, channels: latents.channels + 1, values: values.collect() }
}

impl Stages for Transformer {
    type Extra = Conditioning;

    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Conditioning)) {
        let width = self.embedders.width();
        let sigma = self.embedders.row(timestep_embedding(input.sigma, width).collect());
        let time = activate(step.tape, &self.time_norm.forward(step, &sigma), Activation::Silu);
        let shared_modulation = convert(step.tape, &self.shared_modulation.forward(step, &sigma, None), DType::F32);
        let [shift_and_scale, _] = split_columns(step.tape, &shared_modulation, [2 * width, width]);
        let last = self.last_modulation.forward(step, &time, &shift_and_scale);

        let positions = Vec::from_iter(patches::places(input.noisy.size).map(|[row, column]| [0, row, column]));
        let text = input.text[0].clone();
        let longest = positions.len().max(text.value.rows());
        let unrotated = Rotary::none(&self.embedders.device, longest, self.embedders.norm_width);
        let tokens = self.embedders.tokens(step, &[&with_empty_mask(input.noisy)]);
        let sample = self.embedders.sample(step, 0, last, &positions);
        (tokens, (sample, Conditioning { text, time, shared_modulation, unrotated }))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, conditioning): &(Sample, Conditioning)) -> Var {
        let Conditioning { text, time, shared_modulation, unrotated } = conditioning;
        let block = &self.blocks[index];
        let [of_attention, of_text, of_feed] = block.modulations.each_ref().map(|own| {
            Modulation::new(split_columns(
                step.tape,
                &own.forward(step, time, shared_modulation),
                [x.value.columns(); 3],
            ))
        });
        let [own, text_rotary] = [x, text].map(|tokens| unrotated.of(0..tokens.value.rows()));
        let x = of_attention.around(step, x, |x| block.attention.alone(step, x, &sample.rotary));
        let x = of_text.around(step, &x, |x| block.to_text.forward(step, (x, &own), (text, &text_rotary)));
        of_feed.around(step, &x, |x| block.feed.forward(step, x))
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
