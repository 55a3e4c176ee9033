//! The layers of either half of the autoencoder.

use super::shortcut::Shortcut;
use crate::device::{DType, Device};
use crate::error::Result;
use crate::networks::Image;
use crate::networks::dit::patches::AREA;
use crate::networks::resnet::{Resnet, ResnetStyle};
use crate::nn::{Adapters, Builder, Conv, FeatureNorm, Linear, Resize, Step, Tiles};
use crate::ops::{Activation, Heads, Tape, attention};

enum Layer {
    Conv {
        norm: Option<FeatureNorm>,
        conv: Conv,
        resize: Resize,
    },
    Resnet(Box<Resnet>),
    Attention {
        norm: FeatureNorm,
        qkv: Box<Linear>,
        out: Linear,
    },
    /// Keeps its input for the next `Merge`.
    Fork,
    Merge(Box<Shortcut>),
}

pub struct Stack {
    layers: Vec<Layer>,
    /// The channels after the last layer so far.
    width: usize,
    style: ResnetStyle,
    tiles: usize,
    device: Device,
    dtype: DType,
}

impl Stack {
    pub fn new(builder: &Builder, groups: usize, width: usize) -> Self {
        let groups = Some(groups).filter(|&groups| groups > 0);
        let style = ResnetStyle { groups, epsilon: if groups.is_some() { 1e-6 } else { 1e-24 }, time_width: None };
        let device = builder.device().clone();
        Self { layers: Vec::new(), width, style, tiles: builder.tiles(), device, dtype: builder.dtype() }
    }

    pub fn conv(&mut self, builder: &Builder, outputs: Option<usize>, size: usize, resize: Resize) -> Result<()> {
        let conv = Conv::new(builder, self.width, outputs, size)?;
        self.width = conv.outputs();
        self.layers.push(Layer::Conv { norm: None, conv, resize });
        Ok(())
    }

    fn resnet(&mut self, builder: &Builder) -> Result<()> {
        let resnet = Resnet::new(builder, self.width, self.style)?;
        self.width = resnet.outputs();
        self.layers.push(Layer::Resnet(Box::new(resnet)));
        Ok(())
    }

    /// Each level but the last ends in its `resampler`.
    pub fn levels(&mut self, levels: &[Builder], resampler: &str, resize: Resize) -> Result<()> {
        for (index, level) in levels.iter().enumerate() {
            let resize = if index + 1 < levels.len() { resize } else { Resize::Keep };
            let inputs = self.width * if matches!(resize, Resize::Halve { .. }) { AREA } else { 1 };
            let mix = level.optional("shortcut").map(|at| Linear::new(&at, inputs, None)).transpose()?;
            self.layers.extend(mix.is_some().then_some(Layer::Fork));
            level.list("resnets").iter().try_for_each(|resnet| self.resnet(resnet))?;
            if index + 1 < levels.len() {
                self.conv(&level.at(resampler), None, 3, resize)?;
            }
            self.layers.extend(mix.map(|mix| Layer::Merge(Box::new(Shortcut { mix, resize }))));
        }
        Ok(())
    }

    pub fn middle(&mut self, builder: &Builder) -> Result<()> {
        self.resnet(&builder.at("resnets.0"))?;
        let attention = builder.at("attentions.0");
        let width = self.width;
        let ResnetStyle { groups, epsilon, .. } = self.style;
        self.layers.push(Layer::Attention {
            norm: FeatureNorm::new(&attention.at("group_norm"), width, groups, epsilon, Activation::Identity)?,
            qkv: Box::new(Linear::fused(&attention, &["to_q", "to_k", "to_v"], width, width)?),
            out: Linear::new(&attention.at("to_out.0"), width, width)?,
        });
        self.resnet(&builder.at("resnets.1"))
    }

    pub fn end(&mut self, builder: &Builder, outputs: usize) -> Result<()> {
        let norm = Some(self.style.norm(&builder.at("conv_norm_out"), self.width)?);
        let conv = Conv::new(&builder.at("conv_out"), self.width, outputs, 3)?;
        self.width = outputs;
        self.layers.push(Layer::Conv { norm, conv, resize: Resize::Keep });
        builder.check_all_used()
    }

    pub fn forward(&self, input: Image) -> Result<Image> {
        let adapters = Adapters::default();
        let tape = Tape::off();
        let step = &Step::plain(&tape, &adapters);
        let halvings =
            self.layers.iter().filter(|layer| matches!(layer, Layer::Conv { resize: Resize::Halve { .. }, .. }));
        let input = Tiles::split(&Image::upload(&[input], &self.device, self.dtype), self.tiles, 1 << halvings.count());
        let mut forked = Vec::new();
        let output = self.layers.iter().try_fold(input, |x, layer| match layer {
            Layer::Fork => {
                forked.push(x.clone());
                Ok(x)
            }
            Layer::Merge(shortcut) => {
                Ok(forked.drain(..).fold(x, |x, kept| x.plus(step, kept, |tile| shortcut.forward(step, tile))))
            }
            Layer::Conv { norm, conv, resize } => x.convolve(step, norm.as_ref(), conv, *resize, None),
            Layer::Resnet(resnet) => resnet.forward_in_tiles(step, x),
            Layer::Attention { norm, qkv, out } => {
                let x = x.join();
                let heads = Heads::new(1, 1, self.dtype);
                let attended = attention(step.tape, &qkv.forward(step, &norm.forward(step, &x).pixels), None, heads);
                Ok(Tiles::split(&x.with(out.forward_onto(step, &attended, &x.pixels)), self.tiles, 1))
            }
        });
        Image::download(&output?.join())
    }
}
