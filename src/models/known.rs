//! Tells which family a checkpoint belongs to.

use serde::Deserialize;

use super::flow::{Pipeline, Source, published};
use super::flux::{self, Flux};
use super::stable_diffusion::StableDiffusion;
use super::{Family, flux2, hidream, qwen_image, sd15, sdxl, z_image};
use crate::config::ModelPlan;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::weights::{self, Location, Weights};

/// For messages.
pub const NAMES: &str = "SD 1.5, SDXL, Flux.1, Flux.2, Flux.2 Klein, Z-Image, Qwen-Image and HiDream";

type Open = fn(&Source) -> Result<Pipeline>;

/// The families that come only as diffusers folders: their pipelines, and what `Weights::family` calls them.
const PIPELINES: [(&[&str], &str, Open); 5] = [
    (&["Flux2Pipeline"], "Flux.2", flux2::open),
    (&["Flux2KleinPipeline"], "Flux.2", flux2::open_klein),
    (&["ZImagePipeline", "ZImageImg2ImgPipeline"], "Z-Image", z_image::open),
    (&["QwenImagePipeline", "QwenImageImg2ImgPipeline"], "Qwen-Image", qwen_image::open),
    (&["HiDreamImagePipeline"], "HiDream", hidream::open),
];

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    pipeline: String,
}

/// The model at `location`, if it is one of `PIPELINES`.
pub(super) fn pipeline(location: &Location, plan: &ModelPlan, progress: &dyn Progress) -> Result<Option<Pipeline>> {
    let folder = match location {
        Location::Folder(folder) => folder,
        Location::File(path) => return refuse_lone_part(&Weights::open(path)?).map(|()| None),
    };
    let Index { pipeline } = folder.index()?;
    let Some((_, name, open)) = PIPELINES.iter().find(|(classes, ..)| classes.contains(&pipeline.as_str())) else {
        return Ok(None);
    };
    if plan.flux.names_a_part() {
        return Err(Error::input(format!(
            "ae, clip_l and t5xxl are for Flux.1, and {} is {name}. Remove them; its parts are vae, text_encoder and tokenizer.",
            folder.path.display()
        )));
    }
    open(&Source { folder, plan, progress }).map(Some)
}

fn refuse_lone_part(file: &Weights) -> Result<()> {
    let is_adapter = || file.tensors.keys().any(|name| name.contains("lora_") || name.starts_with("lycoris_"));
    match file.family().filter(|family| PIPELINES.iter().any(|(_, name, _)| name == family) && !is_adapter()) {
        Some(name) => Err(Error::input(format!(
            "{} is one file of {name}, which lorakiln reads only as a whole. Give its diffusers folder or its Hub id.",
            file.origin
        ))),
        None => Ok(()),
    }
}

/// The family and size that `bench --family` calls `name`, with random weights.
pub(super) fn random(name: &str) -> Result<Box<dyn Family>> {
    let single_file = |weights| -> Result<Box<dyn Family>> {
        Ok(Box::new(StableDiffusion::of_single_file(weights, &ModelPlan::default())?))
    };
    let open: Open = match name {
        "sd15" => return single_file(sd15::random_weights()),
        "sdxl" => return single_file(sdxl::random_weights()),
        "flux1" => return Ok(Box::new(Flux::random([19, 38])?)),
        "flux2" => flux2::open,
        "klein-4b" | "klein-9b" => flux2::open_klein,
        "z-image" => z_image::open,
        "qwen-image" => qwen_image::open,
        "hidream" => hidream::open,
        _ => return Err(Error::input(format!("There is no family {name}."))),
    };
    Ok(Box::new(published::random(name, open)?))
}

/// Opens a model by its path or Hub id.
pub(super) fn open(plan: &ModelPlan, progress: &dyn Progress) -> Result<Box<dyn Family>> {
    let location = weights::locate(&plan.path, progress)?;
    if let Some(pipeline) = pipeline(&location, plan, progress)? {
        return Ok(Box::new(pipeline));
    }
    if plan.text_encoder.is_some() || plan.tokenizer.is_some() {
        return Err(Error::input(format!(
            "text_encoder and tokenizer give a language model, and {} reads none. Remove them; Flux.1 takes clip_l and t5xxl.",
            plan.path.display()
        )));
    }
    if flux::is_flux(&location, plan)? {
        return Ok(Box::new(Flux::open(location, plan, progress)?));
    }
    Ok(Box::new(StableDiffusion::open(location, plan, progress)?))
}
