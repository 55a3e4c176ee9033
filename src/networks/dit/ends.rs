//! A transformer's embedders, and its final layer.

use super::blocks::{Sample, chunks, modulated};
use super::patches::{self, Order};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::networks::embedding::{Perceptron, timestep_embedding};
use crate::networks::{Image, Size};
use crate::nn::{Builder, Linear, RotaryAxes, Step};
use crate::ops::{Var, convert, pick_rows, split_columns};

/// Of the sinusoidal embedding of a sigma or a guidance scale.
pub const TIMESTEP_WIDTH: usize = 256;

/// Brings latents, numbers and positions to the device.
pub struct Embedders {
    image: Linear,
    order: Order,
    /// The order and the channels of the prediction.
    leaving: (Order, usize),
    axes: RotaryAxes,
    /// That of the norms of queries and keys.
    pub norm_width: usize,
    pub device: Device,
    pub wide: DType,
}

impl Embedders {
    /// `builder` is at the layer that reads patches of latents with this many `channels`.
    pub fn new(builder: &Builder, channels: usize, order: Order, axes: &RotaryAxes) -> Result<Self> {
        Ok(Self {
            image: Linear::new(&builder.delicate(), channels * order.side().pow(2), None)?,
            order,
            leaving: (order, channels),
            axes: axes.clone(),
            norm_width: axes.head_width(),
            device: builder.device().clone(),
            wide: builder.wide_dtype(),
        })
    }

    /// For a model whose prediction has another order, or fewer channels.
    pub fn leaving(self, order: Order, channels: usize) -> Self {
        Self { leaving: (order, channels), ..self }
    }

    pub fn width(&self) -> usize {
        self.image.outputs()
    }

    /// For a sigma or a guidance scale.
    pub fn timestep(&self, number: f32) -> Var {
        self.row(timestep_embedding(number * 1000.0, TIMESTEP_WIDTH).collect())
    }

    pub fn row(&self, values: Vec<f32>) -> Var {
        self.device.upload(&values, values.len(), self.wide).into()
    }

    pub fn tokens(&self, step: &Step, images: &[&Image]) -> Var {
        self.image.forward(step, &patches::pack(images, self.order, &self.device, self.wide).into())
    }

    /// Every block reads `temb`. There is a position for each token.
    pub fn sample<const N: usize>(&self, step: &Step, text_tokens: usize, temb: Var, at: &[[isize; N]]) -> Sample {
        Sample { text_tokens, temb: step.tape.share(temb), rotary: self.axes.at(&self.device, at, self.norm_width) }
    }
}

/// The timestep's embedding, plus the guidance scale's if the model is told one.
pub struct TimeGuidance {
    time: Perceptron,
    guidance: Option<Perceptron>,
}

impl TimeGuidance {
    pub fn new(builder: &Builder, width: usize) -> Result<Self> {
        let embedder = |at: Builder| Perceptron::new(&at, TIMESTEP_WIDTH, Some(width));
        let time = embedder(builder.at("timestep_embedder"))?;
        Ok(Self { time, guidance: builder.optional("guidance_embedder").map(embedder).transpose()? })
    }

    pub fn forward(&self, step: &Step, embedders: &Embedders, sigma: f32, guidance: f32) -> Var {
        let time = self.time.forward(step, &embedders.timestep(sigma), None);
        let Some(embedder) = &self.guidance else { return time };
        embedder.forward(step, &embedders.timestep(guidance), Some(&time))
    }
}

/// What the last modulation makes, in its order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Makes {
    ScaleAndShift,
    ShiftAndScale,
    Scale,
}

/// Normalises and modulates tokens, given `Sample::temb`.
type LastNorm = Box<dyn Fn(&Step, &Var, &Var) -> Var>;

/// Turns the noisy image's tokens into its prediction.
pub struct FinalLayer {
    norm: LastNorm,
    out: Linear,
    order: Order,
    sign: f32,
}

impl FinalLayer {
    /// `names` are those of the modulation, which reads `inputs` values, and of the last layer.
    pub fn new(builder: &Builder, names: [&str; 2], makes: Makes, inputs: usize, first: &Embedders) -> Result<Self> {
        let count = if makes == Makes::Scale { 1 } else { 2 };
        let modulation = Linear::new(&builder.delicate().at(names[0]), inputs, count * first.width())?;
        let norm = move |step: &Step, x: &Var, temb: &Var| {
            if makes == Makes::Scale {
                let [scale] = chunks(step, &modulation, temb);
                return modulated(step, x, None, &scale);
            }
            let [first, second] = chunks(step, &modulation, temb);
            let [scale, shift] = if makes == Makes::ScaleAndShift { [first, second] } else { [second, first] };
            modulated(step, x, Some(&shift), &scale)
        };
        Self::after(norm, &builder.at(names[1]), first)
    }

    /// With a `norm` of the family's own. `builder` is at the last layer.
    pub fn after(
        norm: impl Fn(&Step, &Var, &Var) -> Var + 'static,
        builder: &Builder,
        first: &Embedders,
    ) -> Result<Self> {
        let (order, channels) = first.leaving;
        let out = Linear::new(&builder.delicate(), first.width(), channels * order.side().pow(2))?;
        Ok(Self { norm: Box::new(norm), out, order, sign: 1.0 })
    }

    /// For a family whose `Sample::temb` is the last shift and scale themselves, in fp32.
    pub fn told_shift_and_scale(builder: &Builder, first: &Embedders) -> Result<Self> {
        let norm = |step: &Step, x: &Var, both: &Var| {
            let [shift, scale] = split_columns(step.tape, both, [x.value.columns(); 2]);
            modulated(step, x, Some(&shift), &scale)
        };
        Self::after(norm, builder, first)
    }

    /// diffusers' `AdaLayerNormContinuous`, and the layer after it.
    pub fn usual(builder: &Builder, first: &Embedders) -> Result<Self> {
        Self::new(builder, ["norm_out.linear", "proj_out"], Makes::ScaleAndShift, first.width(), first)
    }

    /// For a model that predicts `clean - noise`.
    pub fn negated(self) -> Self {
        Self { sign: -1.0, ..self }
    }

    pub(super) fn forward(&self, step: &Step, x: &Var, sample: &Sample, size: Size) -> Var {
        let noisy = sample.text_tokens..sample.text_tokens + size.shrunk(self.order.side()).area();
        let normal = (self.norm)(step, &pick_rows(step.tape, x, vec![noisy]), &sample.temb);
        let tokens = convert(step.tape, &self.out.forward(step, &normal), DType::F32);
        patches::unpack(step.tape, &tokens, self.order, size, self.sign)
    }
}
