//! A flow-matching family, as its `open` puts it together.

use std::rc::Rc;

use super::{Denoiser, FlowConventions};
use crate::adapters::{Naming, Target};
use crate::components::Found;
use crate::config::{Block, Layer, Part, StepPlan};
use crate::error::{Problems, Result};
use crate::families::{Family, FamilySpec, Model, TextEncoder, TextSource};
use crate::networks::dit::Transformer;
use crate::networks::vae::Autoencoder;
use crate::nn::{Builder, Loader, RotaryAxes, Site};
use crate::precision::Role;
use crate::weights::{KeyMap, Weights};

type Build = Box<dyn Fn(&Builder) -> Result<Box<dyn Transformer>>>;
pub type Targets = Box<dyn Fn(&Weights, Site) -> Option<Target>>;

pub struct Pipeline {
    pub spec: FamilySpec,
    pub conventions: FlowConventions,
    pub vae: Autoencoder,
    pub text: Vec<Rc<TextSource>>,
    /// The transformer's, under `transformer.`, and any others that identify the model.
    pub weights: Weights,
    pub transformer: Build,
    pub targets: Targets,
}

/// The block of `list` that the layer at `path` is in, as one of `stage`.
pub fn block_of(weights: &Weights, path: &str, list: &str, stage: usize) -> Option<Block> {
    let index = path.strip_prefix(list)?.strip_prefix('.')?.split('.').next()?.parse().ok()?;
    Some(Block { stage, index, count: weights.count(&format!("transformer.{list}")) })
}

/// Outside diffusers' layout, a module has the name that LyCORIS gives it, which ComfyUI reads.
/// `lists` holds each list of blocks, with the stage that `network_args` chooses it by, if any.
/// `originals` gives the paths that a single file has, where those differ.
pub fn lycoris_targets(lists: &'static [(&'static str, Option<usize>)], originals: KeyMap) -> Targets {
    Box::new(move |weights, site| {
        // HiDream's router is no layer to diffusers, which could not load an adapter for it.
        let path = site.path.strip_prefix("transformer.").filter(|path| !path.ends_with(".ff_i.gate"))?;
        let list = lists.iter().find(|(list, _)| path.starts_with(list));
        let layer = match list {
            Some(_) if path.contains(".attn") || path.contains("attention.") => Layer::Attention,
            Some(_) => Layer::Transformer,
            None => Layer::Ends,
        };
        let block = list.and_then(|&(list, stage)| block_of(weights, path, list, stage?));
        let original = originals.theirs(path);
        let is_joined = !weights.tensors.contains_key(&format!("{}.weight", site.path));
        let (name, layer, naming) = match is_joined {
            true => (format!("lora_unet_{}", original.as_ref()?), None, Naming::OnlyOthers),
            false => (format!("lycoris_{path}"), Some(layer), Naming::Usual),
        };
        Some(Target { name: name.replace('.', "_"), part: Part::Denoiser, layer, block, site, naming, original })
    })
}

/// For a family that ComfyUI knows only by its own paths. `in_blocks` is how the layers of its blocks are named.
pub fn under_original_names(usual: Targets, in_blocks: Naming) -> Targets {
    Box::new(move |weights, site| {
        let target = usual(weights, site)?;
        let path = target.original.as_deref().or(target.site.path.strip_prefix("transformer."))?;
        let name = format!("lora_unet_{}", path.replace('.', "_"));
        let naming = match target.layer {
            None => return Some(target),
            Some(Layer::Ends) if in_blocks == Naming::Original => Naming::OnlyKohyas(name.clone()),
            Some(_) => in_blocks.clone(),
        };
        Some(Target { name, naming, ..target })
    })
}

/// Each axis rotates an even share of a head.
pub fn rotary_axes(transformer: &Found, widths: &[usize], head_width: usize, base: f64) -> Result<RotaryAxes> {
    let fit = widths.iter().all(|&width| width % 2 == 0 && width <= head_width.min(1024));
    if !fit || widths.iter().sum::<usize>() != head_width || base <= 0.0 {
        return Err(transformer.unsupported(&format!("rotary axes of {widths:?} in heads of {head_width}")));
    }
    Ok(RotaryAxes::new(widths, base))
}

impl Pipeline {
    pub fn denoiser(&self, loader: &Loader, encoders: Vec<Box<dyn TextEncoder>>) -> Result<Denoiser> {
        let transformer = self.load(loader, &self.weights, "transformer")?;
        Ok(Denoiser { encoders, transformer, conventions: self.conventions })
    }

    /// The transformer that `weights` hold under `path`.
    pub fn load(&self, loader: &Loader, weights: &Weights, path: &str) -> Result<Rc<dyn Transformer>> {
        let builder = loader.builder(weights, path, Role::Ordinary);
        let transformer = (self.transformer)(&builder)?;
        builder.check_all_used().map(|()| transformer.into())
    }
}

impl Family for Pipeline {
    fn spec(&self) -> FamilySpec {
        self.spec
    }

    fn review(&self, plan: &StepPlan, problems: &mut Problems) {
        let FamilySpec { name, reads_references, .. } = self.spec;
        let text_is_frozen = self.text.iter().all(|source| source.is_layerwise);
        if text_is_frozen && plan.network.lr(Part::Denoiser) == 0.0 {
            problems.add(format!("Only the transformer of {name} can train. Remove network_train_text_encoder_only."));
        }
        if plan.is_paired && !reads_references && plan.network.control.is_none() {
            problems.add(format!(
                "{name} reads no second image. Remove conditioning_data_dir, conditioning_image_column or controls_beside_images."
            ));
        }
    }

    fn identifying_weights(&self) -> Weights {
        self.weights.clone()
    }

    fn vae(&self) -> &Autoencoder {
        &self.vae
    }

    fn text(&self) -> &[Rc<TextSource>] {
        &self.text
    }

    fn model(&self, loader: &Loader, encoders: Vec<Box<dyn TextEncoder>>) -> Result<Box<dyn Model>> {
        Ok(Box::new(self.denoiser(loader, encoders)?))
    }

    fn target(&self, site: Site) -> Option<Target> {
        (self.targets)(&self.weights, site)
    }
}
