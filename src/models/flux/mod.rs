//! Flux.1 dev, schnell and Kontext. Kontext has dev's layers, so any of them reads a reference picture if it is given one.

mod names;
#[cfg(test)]
pub mod parity;
mod source;
mod targets;
mod text;
mod transformer;

pub use source::is_flux;

use super::clip::ClipConfig;
use super::flow::{Denoiser, FlowSchedule, Habits, ReadText, no_control, patches, unread_options};
use super::vae::{self, VaeConfig};
use super::{Facts, Family, Guidance, ImageDecoder, ImageEncoder, KnownTexts, Model, Wording, t5};
use crate::adapters::{Control, Target};
use crate::config::{AdapterLayout, ControlPlan, ModelPlan, StepPlan};
use crate::error::{Problems, Result};
use crate::nn::{Loader, Site, Step};
use crate::ops::Var;
use crate::precision::Role;
use crate::progress::Progress;
use crate::weights::{KeyMap, Location, Weights};

const LATENT_CHANNELS: usize = 16;
/// Those of diffusers' script.
const USUAL_LAYERS: &str = "attn.to_q,attn.to_k,attn.to_v,attn.to_out.0,attn.add_q_proj,attn.add_k_proj,\
    attn.add_v_proj,attn.to_add_out,ff.net.0.proj,ff.net.2,ff_context.net.0.proj,ff_context.net.2";

/// A checkpoint under the names of a diffusers folder, with what its tensor shapes do not tell.
struct Parts {
    weights: Weights,
    rotary_widths: [usize; 3],
    schedule: FlowSchedule,
    vae: VaeConfig,
    clip: ClipConfig,
    t5_tokenizer: t5::Tokenizer,
}

pub struct Flux {
    parts: Parts,
    names: KeyMap,
    latent_side: usize,
    is_schnell: bool,
    t5_vocabulary: usize,
    text_length: usize,
    masks_padding: bool,
    splits_layers: bool,
    warnings: Vec<String>,
}

impl Flux {
    pub fn open(location: Location, plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        Self::new(source::read(location, plan, progress)?, plan)
    }

    pub fn random(blocks: [usize; 2]) -> Result<Self> {
        Self::new(source::random(blocks)?, &ModelPlan::default())
    }

    fn new(parts: Parts, plan: &ModelPlan) -> Result<Self> {
        let weights = &parts.weights;
        let blocks = ["", "single_"].map(|kind| weights.count(&format!("transformer.{kind}transformer_blocks")));
        let is_schnell = !weights.has("transformer.time_text_embed.guidance_embedder.");
        Ok(Self {
            names: names::map(blocks[0], blocks[1]),
            latent_side: vae::latent_side(weights)?,
            is_schnell,
            t5_vocabulary: parts.t5_tokenizer.size(),
            text_length: plan.flux.t5_tokens.unwrap_or(if is_schnell { 256 } else { 512 }),
            masks_padding: plan.flux.masks_padding,
            splits_layers: plan.splits_layers,
            warnings: super::unread("Flux", unread_options(plan)).collect(),
            parts,
        })
    }

    /// Given `only_texts`, it encodes them and drops T5 before the transformer is loaded.
    fn denoiser(&self, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Denoiser> {
        let (parts, reader) = (&self.parts, text::Reader::new(self, loader, only_texts)?);
        let builder = loader.builder(&parts.weights, "transformer", Role::Ordinary);
        let transformer = Box::new(transformer::Transformer::new(&builder, reader.widths, parts.rotary_widths)?);
        let habits = Habits { schedule: parts.schedule, trains_on_means: false, draws_tokens: false };
        Ok(Denoiser { reader: Box::new(reader), transformer, habits })
    }
}

impl ReadText for text::Reader {
    fn read<'m>(&'m self, step: &Step<'_, 'm>, text: &Wording) -> Result<Vec<Var>> {
        self.read(step, text).map(|text| vec![text.context, text.pooled])
    }
}

impl Family for Flux {
    fn facts(&self) -> Facts {
        let embedding = self.parts.weights.tensors.get("text_encoder_2.encoder.final_layer_norm.weight");
        Facts {
            name: "Flux",
            kohya_version: "flux1",
            architecture: if self.is_schnell { "flux-1-schnell" } else { "flux-1-dev" },
            implementation: "https://github.com/black-forest-labs/flux",
            latent_side: self.latent_side,
            patch_side: self.latent_side * patches::SIDE,
            latent_channels: LATENT_CHANNELS,
            native_side: 1024,
            predicts_velocity: true,
            usual_steps: if self.is_schnell { 4 } else { 28 },
            usual_guidance: 3.5,
            usual_layers: USUAL_LAYERS,
            usual_layout: AdapterLayout::Kohya,
            guidance: Guidance::Told,
            reads_references: true,
            text_values: Some(self.text_length * embedding.map_or(0, |gain| gain.count())),
        }
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn review(&self, plan: &StepPlan, problems: &mut Problems) {
        if plan.caches_text && plan.network.trains_t5() {
            problems.add("cache_text_encoder_outputs needs a T5 that does not train. Remove it, or train_t5xxl.");
        }
        super::unread("Flux", plan.loss.diffusion_options()).for_each(|warning| problems.warn(warning));
    }

    fn truncates(&self, caption: &str) -> bool {
        self.parts.t5_tokenizer.words(caption).is_ok_and(|words| words.len() >= self.text_length)
    }

    fn fingerprint(&self) -> String {
        self.parts.weights.fingerprint()
    }

    fn image_encoder_hash(&self) -> String {
        vae::encoder_hash(&self.parts.weights, self.parts.vae)
    }

    fn image_encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>> {
        Ok(Box::new(vae::Encoder::new(&loader.builder(&self.parts.weights, "vae", Role::Wide), self.parts.vae)?))
    }

    fn image_decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>> {
        Ok(Box::new(vae::Decoder::new(&loader.builder(&self.parts.weights, "vae", Role::Wide), self.parts.vae)?))
    }

    fn model(&self, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Box<dyn Model>> {
        Ok(Box::new(self.denoiser(loader, only_texts)?))
    }

    fn target(&self, site: Site) -> Option<Target> {
        targets::target(self, site)
    }

    fn vocabularies(&self) -> Result<Vec<std::rc::Rc<crate::adapters::Vocabulary>>> {
        text::vocabularies(self)
    }

    fn new_control(&self, _: ControlPlan, _: u64) -> Result<Control> {
        Err(no_control("Flux"))
    }

    fn open_control(&self, _: Weights, _: Option<&serde_json::Value>) -> Result<Control> {
        Err(no_control("Flux"))
    }
}
