//! The one list of the families, and how a checkpoint is told to be one of them.

use serde::Deserialize;

use super::family::{Family, Registration};
use super::{flux, flux2, hidream, qwen_image, sd15, sdxl, z_image};
use crate::components::{Components, Source};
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
];

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    pipeline: String,
}

pub fn open(source: Source, plan: &ModelPlan, progress: &dyn Progress) -> Result<Box<dyn Family>> {
    let family = match &source {
        Source::File(file) => of_file(file)?,
        _ => of_folder(&source, plan)?,
    };
    family.open(source, plan, progress)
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

fn of_folder(source: &Source, plan: &ModelPlan) -> Result<&'static Registration> {
    let pipeline = source.json(INDEX)?.map(|Index { pipeline }| pipeline).unwrap_or_default();
    let family = FAMILIES.iter().find(|family| family.pipelines.contains(&pipeline.as_str()));
    family.ok_or_else(|| Error::input(format!("{} holds a {pipeline}. {}.", plan.path.display(), give_a_known_model())))
}

/// The file's family, or what the file is instead.
fn of_file(file: &Weights) -> Result<&'static Registration> {
    if let Some(family) = FAMILIES.iter().find(|family| family.components[0].inside(file).is_some()) {
        return Ok(family);
    }
    let is_adapter = file.tensors.keys().any(|name| name.contains("lora_") || name.starts_with("lycoris_"));
    let mut parts = FAMILIES.iter().flat_map(|family| family.components).filter(|part| !part.options.is_empty());
    let lineage = file.family();
    let what = match FAMILIES.iter().find(|family| Some(family.name) == lineage) {
        _ if is_adapter => "an adapter, not a model. Give the model that it was trained for".to_owned(),
        Some(family) if family.components[0].prefixes.is_empty() => format!(
            "one file of {}, which lorakiln reads only as a whole. Give its diffusers folder or its Hub id",
            family.name
        ),
        Some(family) => {
            format!("not a whole {}: it has no {}. Give a whole model", family.name, family.components[0].what)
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
