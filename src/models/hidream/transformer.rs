//! HiDream's transformer. Beside the text that goes through all blocks, each block sees a layer of Llama, and then drops it.

use super::Config;
use super::experts::Experts;
use super::text::{Text, TextSizes};
use crate::error::Result;
use crate::models::embedding::Perceptron;
use crate::models::flow::blocks::{Attention, AttentionNames, Sample, Stream, Widths, figures, joint};
use crate::models::flow::feed::{Feed, Mlp};
use crate::models::flow::patches::{self, Order};
use crate::models::flow::transformer::{Entrance, Exit, Figures, Input, Stages, WAVES};
use crate::nn::{Builder, Linear, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, join_columns, split_rows, stack_rows};

const PICTURE: AttentionNames =
    AttentionNames { qkv: ["to_q", "to_k", "to_v"], norms: ["q_rms_norm", "k_rms_norm"], out: "to_out" };
const TEXT: AttentionNames =
    AttentionNames { qkv: ["to_q_t", "to_k_t", "to_v_t"], norms: ["q_rms_norm_t", "k_rms_norm_t"], out: "to_out_t" };

struct Block {
    /// The layer of Llama that it sees, and what brings that to the model's width.
    llama_layer: usize,
    llama_in: Linear,
    modulation: Linear,
    /// The text's and the picture's, or one for both.
    streams: Vec<Stream>,
}

pub struct Transformer {
    entrance: Entrance,
    time: Perceptron,
    pooled: Perceptron,
    t5_in: Linear,
    blocks: Vec<Block>,
    exit: Exit,
    axes: RotaryAxes,
}

impl Transformer {
    pub(super) fn new(
        builder: &Builder,
        channels: usize,
        text: TextSizes,
        axes: &RotaryAxes,
        config: &Config,
    ) -> Result<Self> {
        let (entrance, outer) =
            (Entrance::new(&builder.at("x_embedder.proj"), channels, Order::ByLatent)?, builder.delicate());
        let width = entrance.width();
        builder.heads(width, axes.head_width())?;
        let widths = Widths { model: width, norm: width, norm_epsilon: 1e-5 };
        let projection =
            |index: usize, inputs| Linear::new(&outer.at(format!("caption_projection.{index}.linear")), inputs, width);
        let stream = |at: &Builder, names, feed: &str| -> Result<_> {
            let feed: Box<dyn Feed> = match at.at(feed) {
                at if at.optional("experts").is_some() => {
                    Box::new(Experts::new(&at, width, config.num_activated_experts.get())?)
                }
                at => Box::new(Mlp::gated(&at, width)?),
            };
            Ok(Stream { attention: Attention::new(&at.at("attn1"), names, widths)?, feed })
        };
        let block = |(index, at): (usize, &Builder)| {
            let llama_layer = config.llama_layers.get(index).copied().filter(|&layer| layer < text.llama_layers);
            let at = at.at("block");
            let streams = at
                .optional("ff_t")
                .map(|_| stream(&at, &TEXT, "ff_t"))
                .into_iter()
                .chain([stream(&at, &PICTURE, "ff_i")]);
            let streams = streams.collect::<Result<Vec<_>>>()?;
            Ok(Block {
                llama_layer: llama_layer.ok_or_else(|| at.problem("reads a layer that its Llama does not have"))?,
                llama_in: projection(index, text.llama)?,
                modulation: Linear::new(&at.at("adaLN_modulation.1"), width, 6 * streams.len() * width)?,
                streams,
            })
        };
        let listed = [builder.list("double_stream_blocks"), builder.list("single_stream_blocks")].concat();
        if listed.is_empty() {
            return Err(builder.problem("has no blocks"));
        }
        let (last, names) = (builder.at("final_layer"), ["adaLN_modulation.1", "linear"]);
        Ok(Self {
            time: Perceptron::new(&outer.at("t_embedder.timestep_embedder"), WAVES, Some(width))?,
            pooled: Perceptron::new(&outer.at("p_embedder.pooled_embedder"), text.pooled, Some(width))?,
            t5_in: projection(listed.len(), text.t5)?,
            blocks: listed.iter().enumerate().map(block).collect::<Result<_>>()?,
            exit: Exit::new(&last, names, Figures::ShiftAndScale, width, &entrance)?.negated(),
            entrance,
            axes: axes.clone(),
        })
    }
}

impl Stages for Transformer {
    /// Llama's layers.
    type Extra = Vec<Var>;

    /// The text that stays is T5's, and what the last block sees of Llama.
    fn embed(&self, step: &Step, input: &Input) -> (Var, Sample<Vec<Var>>) {
        let (Text { pooled, t5, llama }, last) = (Text::of(input.text), &self.blocks[self.blocks.len() - 1]);
        let time = self.time.forward(step, &self.entrance.waves(input.sigma), None);
        let sum = self.pooled.forward(step, &join_columns(step.tape, pooled[0], pooled[1]), Some(&time));
        let text = [self.t5_in.forward(step, t5), last.llama_in.forward(step, &llama[last.llama_layer])];
        let (text_tokens, passing) = (t5.value.rows() + llama[0].value.rows(), llama[0].value.rows());

        let places = patches::places(input.noisy.size).map(|[row, column]| [0, row, column]);
        let positions = Vec::from_iter(std::iter::repeat_n([0; 3], passing + text_tokens).chain(places));
        let rotary = self.axes.at(&self.entrance.device, &positions, self.entrance.width());
        let tokens =
            stack_rows(step.tape, text.into_iter().chain([self.entrance.tokens(step, &[input.noisy])]).collect());
        (
            tokens,
            self.entrance.sample(
                step,
                text_tokens,
                activate(step.tape, &sum, Activation::Silu),
                rotary,
                llama.to_vec(),
            ),
        )
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, sample: &Sample<Vec<Var>>) -> Var {
        let Block { llama_layer, llama_in, modulation, streams } = &self.blocks[index];
        let passing = llama_in.forward(step, &sample.extra[*llama_layer]);
        let [seen, kept] = [&passing, x].map(|tokens| tokens.value.rows());
        let all = stack_rows(step.tape, vec![passing, x.clone()]);
        let (lengths, figures) = if streams.len() == 1 {
            (vec![seen + kept], vec![figures(step, modulation, &sample.steering)])
        } else {
            // The picture's come first.
            let both: [Var; 12] = figures(step, modulation, &sample.steering);
            (
                vec![seen + sample.text_tokens, kept - sample.text_tokens],
                both.as_chunks().0.iter().rev().cloned().collect(),
            )
        };
        let left =
            stack_rows(step.tape, joint(step, streams, &split_rows(step.tape, &all, &lengths), &figures, sample));
        split_rows(step.tape, &left, &[seen, kept]).remove(1)
    }

    fn exit(&self) -> &Exit {
        &self.exit
    }
}
