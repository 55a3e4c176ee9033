//! The one list of the families, and how a checkpoint is told to be one of them.

use std::path::Path;

use serde::Deserialize;

use super::family::{Family, Registration};
use super::{
    anima, chroma, ernie, flux, flux2, flux3, hidream, ideogram4, krea2, qwen_image, qwen_image21, refused, sd2, sd3,
    sd15, sdxl, z_image,
};
use crate::components::{Components, SCHEDULER, Source};
use crate::config::ModelPlan;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::weights::{INDEX, Weights};

pub const FAMILIES: &[Registration] = &[
    sdxl::FAMILY,
    sd15::FAMILY,
    flux::FAMILY,
    flux2::FAMILY,
    flux2::KLEIN,
    z_image::FAMILY,
    qwen_image::FAMILY,
    hidream::FAMILY,
    krea2::FAMILY,
    qwen_image21::FAMILY,
    anima::FAMILY,
    flux3::KLEIN,
    chroma::FAMILY,
    ernie::FAMILY,
    ideogram4::FAMILY,
    sd3::FAMILY,
    sd2::FAMILY,
];

#[derive(Deserialize)]
struct Class {
    #[serde(default, rename = "_class_name")]
    name: String,
}

/// The family of the model in `source`, and its components.
pub fn resolve(
    source: Source,
    plan: &ModelPlan,
    progress: &dyn Progress,
) -> Result<(&'static Registration, Components)> {
    let family = of_source(&source, &plan.path)?;
    let components = Components::resolve(family.name, family.components, source, plan, progress)?;
    components.found.iter().try_for_each(|found| refused::check(&found.weights))?;
    Ok((family, components))
}

/// The family of `source`, which is the model at `path`.
pub fn of_source(source: &Source, path: &Path) -> Result<&'static Registration> {
    source.file().map_or_else(|| of_folder(source, path), of_file)
}

/// What messages call each component that `file` holds, of whichever family.
pub fn parts_in(file: &Weights) -> Vec<&'static str> {
    let own = FAMILIES.iter().find(|family| (family.is_in)(file));
    let families = FAMILIES.iter().filter(|family| own.is_none_or(|own| own.name == family.name));
    let parts = families.flat_map(|family| family.components).filter(|part| own.is_some() || !part.options.is_empty());
    let mut names = Vec::from_iter(parts.filter(|part| part.inside(file).is_some()).map(|part| part.what));
    // Without a model, one part has the same tensors under several names.
    names.truncate(if own.is_some() { usize::MAX } else { 1 });
    names
}

impl Registration {
    pub fn open(&self, source: Source, plan: &ModelPlan, progress: &dyn Progress) -> Result<Box<dyn Family>> {
        (self.open)(&Components::resolve(self.name, self.components, source, plan, progress)?)
    }
}

fn give_a_known_model() -> String {
    let names = Vec::from_iter(FAMILIES.iter().map(|family| family.name));
    format!("Give a model of a family that lorakiln knows: {}", names.join(", "))
}

fn of_folder(source: &Source, path: &Path) -> Result<&'static Registration> {
    let pipeline = source.json(INDEX)?.map(|Class { name }| name).unwrap_or_default();
    if source.json(SCHEDULER).is_ok_and(|class| class.is_some_and(|Class { name }| name.starts_with("EDM"))) {
        return Err(refused::refusal(&path.display().to_string(), "an EDM model, such as Playground 2.5 or CosXL"));
    }
    let fitting = Vec::from_iter(FAMILIES.iter().filter(|family| family.pipelines.contains(&pipeline.as_str())));
    // Where families share a pipeline, the denoiser tells.
    let has_denoiser =
        |family: &&&Registration| source.weights_of(family.components[0]).is_some_and(|own| (family.is_in)(&own));
    let family = fitting.iter().skip(1).find(has_denoiser).or(fitting.first()).copied();
    family.ok_or_else(|| Error::input(format!("{} holds a {pipeline}. {}.", path.display(), give_a_known_model())))
}

/// The file's family, or what the file is instead.
pub fn of_file(file: &Weights) -> Result<&'static Registration> {
    refused::check(file)?;
    if let Some(family) = FAMILIES.iter().find(|family| (family.is_in)(file)) {
        return Ok(family);
    }
    let is_adapter = file.tensors.keys().any(|name| name.contains("lora_") || name.starts_with("lycoris_"));
    let mut parts = FAMILIES.iter().flat_map(|family| family.components).filter(|part| !part.options.is_empty());
    let lineage = file.family();
    let what = match FAMILIES.iter().find(|family| Some(family.name) == lineage) {
        _ if is_adapter => "an adapter, not a model. Give the model that it was trained for".to_owned(),
        Some(family) => {
            format!("not a whole {}: it has no denoiser. Give the model itself", family.name)
        }
        None => match parts.find(|part| lineage.is_none() && part.inside(file).is_some()) {
            Some(part) => {
                format!("a {}, which belongs in the {} option. Give the model itself", part.what, part.option())
            }
            None => format!("{}. {}", lineage.unwrap_or("no known model"), give_a_known_model()),
        },
    };
    Err(Error::input(format!("{} is {what}.", file.origin)))
}
