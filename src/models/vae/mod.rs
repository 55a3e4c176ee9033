//! The autoencoder of every family, under diffusers' names. It never trains.

pub mod names;

use sha2::{Digest, Sha256};

use super::resnet::{Resnet, ResnetStyle};
use super::{Image, ImageDecoder, ImageEncoder};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::nn::{Adapters, Bands, Builder, Conv, Linear, PictureNorm, Resize, Step};
use crate::ops::{Activation, Heads, Tape, attention};
use crate::weights::Weights;

const COLOURS: usize = 3;

#[derive(Clone, Copy)]
pub struct VaeConfig {
    /// Zero if each pixel is normalised alone.
    pub groups: usize,
    pub latent_channels: usize,
    /// What brings latents to unit variance.
    pub latent_scale: f32,
    /// What is taken from them before that.
    pub latent_shift: f32,
    /// A 1x1 convolution on each side of the latents.
    pub has_quant_convs: bool,
}

/// Pixels along the side of one latent, for the VAE under `vae.` in `weights`.
pub fn latent_side(weights: &Weights) -> Result<usize> {
    let levels = weights.count("vae.encoder.down_blocks");
    if !(1..=8).contains(&levels) || levels != weights.count("vae.decoder.up_blocks") {
        return Err(weights.problem("has no whole VAE"));
    }
    Ok(1 << (levels - 1))
}

/// A hash of all that decides what the encoder computes.
pub fn encoder_hash(weights: &Weights, config: VaeConfig) -> String {
    let mut hash = Sha256::new_with_prefix(format!("{} {}", config.groups, config.latent_scale));
    if config.latent_shift != 0.0 {
        hash.update(config.latent_shift.to_le_bytes());
    }
    for (_, stored) in weights.under("vae.encoder.").chain(weights.under("vae.quant_conv.")) {
        hash.update(stored.bytes());
        stored.release();
    }
    format!("{:x}", hash.finalize())
}

enum Layer {
    Conv { norm: Option<PictureNorm>, conv: Conv, resize: Resize },
    Resnet(Box<Resnet>),
    Attention { norm: PictureNorm, qkv: Box<Linear>, out: Linear },
}

/// Either half of the autoencoder: layers, one after the other.
struct Stack {
    layers: Vec<Layer>,
    /// The channels after the last layer so far.
    width: usize,
    style: ResnetStyle,
    config: VaeConfig,
    bands: usize,
    device: Device,
    dtype: DType,
}

impl Stack {
    fn new(builder: &Builder, config: VaeConfig, width: usize) -> Self {
        let groups = Some(config.groups).filter(|&groups| groups > 0);
        let style = ResnetStyle { groups, epsilon: if groups.is_some() { 1e-6 } else { 1e-24 }, time_width: None };
        Self {
            layers: Vec::new(),
            width,
            style,
            config,
            bands: builder.bands(),
            device: builder.device().clone(),
            dtype: builder.dtype(),
        }
    }

    fn conv(&mut self, builder: &Builder, outputs: Option<usize>, size: usize, resize: Resize) -> Result<()> {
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
    fn levels(&mut self, levels: &[Builder], resampler: &str, resize: Resize) -> Result<()> {
        for (index, level) in levels.iter().enumerate() {
            level.list("resnets").iter().try_for_each(|resnet| self.resnet(resnet))?;
            if index + 1 < levels.len() {
                self.conv(&level.at(resampler), None, 3, resize)?;
            }
        }
        Ok(())
    }

    fn middle(&mut self, builder: &Builder) -> Result<()> {
        self.resnet(&builder.at("resnets.0"))?;
        let (attention, width) = (builder.at("attentions.0"), self.width);
        self.layers.push(Layer::Attention {
            norm: PictureNorm::new(
                &attention.at("group_norm"),
                width,
                self.style.groups,
                self.style.epsilon,
                Activation::Identity,
            )?,
            qkv: Box::new(Linear::fused(&attention, &["to_q", "to_k", "to_v"], width, width)?),
            out: Linear::new(&attention.at("to_out.0"), width, width)?,
        });
        self.resnet(&builder.at("resnets.1"))
    }

    fn end(&mut self, builder: &Builder, outputs: usize) -> Result<()> {
        let norm = Some(self.style.norm(&builder.at("conv_norm_out"), self.width)?);
        let conv = Conv::new(&builder.at("conv_out"), self.width, outputs, 3)?;
        self.width = outputs;
        self.layers.push(Layer::Conv { norm, conv, resize: Resize::Keep });
        builder.check_all_used()
    }

    fn forward(&self, input: Image) -> Result<Image> {
        let adapters = Adapters::default();
        let tape = Tape::off();
        let step = &Step::plain(&tape, &adapters);
        let halvings =
            self.layers.iter().filter(|layer| matches!(layer, Layer::Conv { resize: Resize::Halve { .. }, .. }));
        let input = Bands::split(&Image::upload(&[input], &self.device, self.dtype), self.bands, 1 << halvings.count());
        let output = self.layers.iter().try_fold(input, |x, layer| match layer {
            Layer::Conv { norm, conv, resize } => x.convolve(step, norm.as_ref(), conv, *resize, None),
            Layer::Resnet(resnet) => resnet.forward_in_bands(step, x),
            Layer::Attention { norm, qkv, out } => {
                let (x, heads) = (x.join(), Heads::new(1, 1, self.dtype));
                let attended = attention(step.tape, &qkv.forward(step, &norm.forward(step, &x).pixels), None, heads);
                Ok(Bands::split(&x.with(out.forward_onto(step, &attended, &x.pixels)), self.bands, 1))
            }
        });
        Image::download(&output?.join())
    }
}

pub struct Encoder(Stack);

impl Encoder {
    pub fn new(builder: &Builder, config: VaeConfig) -> Result<Self> {
        let (half, moments) = (builder.at("encoder"), 2 * config.latent_channels);
        let mut stack = Stack::new(builder, config, COLOURS);
        stack.conv(&half.at("conv_in"), None, 3, Resize::Keep)?;
        stack.levels(&half.list("down_blocks"), "downsamplers.0.conv", Resize::Halve { pad: 0 })?;
        stack.middle(&half.at("mid_block"))?;
        stack.end(&half, moments)?;
        if config.has_quant_convs {
            stack.conv(&builder.at("quant_conv"), Some(moments), 1, Resize::Keep)?;
        }
        Ok(Self(stack))
    }
}

impl ImageEncoder for Encoder {
    fn encode(&self, picture: &Image) -> Result<Image> {
        let mut moments = self.0.forward(picture.clone())?;
        for latent in moments.values.chunks_mut(moments.channels) {
            let (means, log_variances) = latent.split_at_mut(moments.channels / 2);
            means.iter_mut().for_each(|mean| *mean -= self.0.config.latent_shift);
            log_variances.iter_mut().for_each(|value| *value = (0.5 * value.clamp(-30.0, 20.0)).exp());
        }
        Ok(moments.scaled(self.0.config.latent_scale))
    }
}

pub struct Decoder(Stack);

impl Decoder {
    pub fn new(builder: &Builder, config: VaeConfig) -> Result<Self> {
        let half = builder.at("decoder");
        let mut stack = Stack::new(builder, config, config.latent_channels);
        if config.has_quant_convs {
            stack.conv(&builder.at("post_quant_conv"), Some(config.latent_channels), 1, Resize::Keep)?;
        }
        stack.conv(&half.at("conv_in"), None, 3, Resize::Keep)?;
        stack.middle(&half.at("mid_block"))?;
        stack.levels(&half.list("up_blocks"), "upsamplers.0.conv", Resize::Double { exactly: None })?;
        stack.end(&half, COLOURS)?;
        Ok(Self(stack))
    }
}

impl ImageDecoder for Decoder {
    fn decode(&self, latents: &Image) -> Result<Image> {
        let mut latents = latents.scaled(self.0.config.latent_scale.recip());
        latents.values.iter_mut().for_each(|value| *value += self.0.config.latent_shift);
        self.0.forward(latents)
    }
}
