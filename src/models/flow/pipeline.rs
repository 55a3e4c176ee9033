//! A family that comes as a diffusers folder, and whose text encoders never train.

use std::rc::Rc;

use super::frozen_text::FrozenText;
use super::transformer::Transformer;
use super::{Autoencoder, Denoiser, Habits, TextEncoders};
use crate::adapters::{Control, Target};
use crate::config::{Block, ControlPlan, Layer, ModelPlan, Part, StepPlan};
use crate::error::{Error, Problems, Result};
use crate::models::{Facts, Family, ImageDecoder, ImageEncoder, KnownTexts, Model, Wording, unread};
use crate::nn::{Builder, Loader, Site};
use crate::precision::Role;
use crate::weights::Weights;

type Build = Box<dyn Fn(&Builder) -> Result<Box<dyn Transformer>>>;

pub struct Pipeline {
    pub facts: Facts,
    pub habits: Habits,
    pub vae: Autoencoder,
    pub encoders: Rc<dyn TextEncoders>,
    /// Under `transformer.`.
    pub weights: Weights,
    pub transformer: Build,
    /// Each list of blocks, with the stage that `network_args` chooses it by, if any.
    pub lists: &'static [(&'static str, Option<usize>)],
    pub warnings: Vec<String>,
}

/// The block of `list` that the layer at `path` is in, as one of `stage`.
pub fn block_of(weights: &Weights, path: &str, list: &str, stage: usize) -> Option<Block> {
    let index = path.strip_prefix(list)?.strip_prefix('.')?.split('.').next()?.parse().ok()?;
    Some(Block { stage, index, count: weights.count(&format!("transformer.{list}")) })
}

pub fn no_control(family: &str) -> Error {
    Error::input(format!(
        "Control networks are for SDXL and SD 1.5, and this model is {family}. For the pairs of pictures \
         of Kontext and Flux.2, set network_module = \"networks.lora\"."
    ))
}

/// The options of `plan` that no flow-matching model reads, each with whether it is set.
pub fn unread_options(plan: &ModelPlan) -> [(&'static str, bool); 4] {
    [
        ("v_parameterization", plan.predicts_velocity),
        ("zero_terminal_snr", plan.zero_terminal_snr),
        ("max_token_length", plan.more_chunks > 0),
        ("clip_skip", plan.skipped_layers > 0),
    ]
}

impl Pipeline {
    /// It encodes the `known` texts before the transformer is loaded.
    pub fn denoiser(&self, loader: &Loader, known: KnownTexts) -> Result<Denoiser> {
        let reader = Box::new(FrozenText::new(self.encoders.clone(), loader, known)?);
        let builder = loader.builder(&self.weights, "transformer", Role::Ordinary);
        let transformer = (self.transformer)(&builder)?;
        builder.check_all_used().map(|()| Denoiser { reader, transformer, habits: self.habits })
    }
}

impl Family for Pipeline {
    fn facts(&self) -> Facts {
        self.facts
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn review(&self, plan: &StepPlan, problems: &mut Problems) {
        let Facts { name, reads_references, guidance, .. } = self.facts;
        if plan.network.rate(Part::Denoiser) == 0.0 {
            problems.add(format!("Only the transformer of {name} can train. Remove network_train_text_encoder_only."));
        } else if plan.network.trains_text() {
            problems.warn(format!("The text encoders of {name} never train. Set network_train_unet_only to say so."));
        }
        if plan.is_paired && !reads_references && plan.network.control.is_none() {
            problems.add(format!("{name} reads no second picture. Remove the conditioning pictures from the dataset."));
        }
        let scale = plan.loss.flow.options().into_iter().filter(|&(option, _)| option == "guidance_scale");
        let options = plan.loss.diffusion_options().into_iter().chain(scale.filter(|_| !guidance.is_told()));
        unread(name, options).for_each(|warning| problems.warn(warning));
    }

    fn fingerprint(&self) -> String {
        self.weights.fingerprint()
    }

    fn truncates(&self, caption: &str) -> bool {
        self.encoders.truncates(caption)
    }

    fn image_encoder_hash(&self) -> String {
        self.vae.encoder_hash()
    }

    fn image_encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>> {
        self.vae.encoder(loader)
    }

    fn image_decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>> {
        self.vae.decoder(loader)
    }

    fn model(&self, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Box<dyn Model>> {
        // A rehearsal checks the text encoders' tensors by encoding something.
        let anything = loader.device.is_rehearsal().then(|| Wording::Caption(String::new()));
        Ok(Box::new(self.denoiser(loader, only_texts.unwrap_or(KnownTexts::silent(anything.as_slice())))?))
    }

    /// Outside diffusers' layout a module has the name that LyCORIS gives it, which ComfyUI reads.
    fn target(&self, site: Site) -> Option<Target> {
        // A router's weight is no layer to diffusers, which could not load an adapter for it.
        let path = site.path.strip_prefix("transformer.").filter(|path| !path.ends_with(".gate"))?;
        let list = self.lists.iter().find(|(list, _)| path.starts_with(list));
        let layer = match list {
            Some(_) if path.contains(".attn") || path.contains(".attention.") => Layer::Attention,
            Some(_) => Layer::Transformer,
            None => Layer::Ends,
        };
        let block = list.and_then(|&(list, stage)| block_of(&self.weights, path, list, stage?));
        let name = format!("lycoris_{}", path.replace('.', "_"));
        Some(Target { name, part: Part::Denoiser, layer: Some(layer), block, site })
    }

    fn new_control(&self, _: ControlPlan, _: u64) -> Result<Control> {
        Err(no_control(self.facts.name))
    }

    fn open_control(&self, _: Weights, _: Option<&serde_json::Value>) -> Result<Control> {
        Err(no_control(self.facts.name))
    }
}
