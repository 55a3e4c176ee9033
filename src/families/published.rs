//! The layers of a published model, for work on adapters whose own model is not at hand.

use super::checkpoint::Checkpoint;
use super::table::FAMILIES;
use crate::adapters::{Fitted, fit_targets};
use crate::config::ModelPlan;
use crate::error::{Error, Result};
use crate::progress::Silent;
use crate::weights::Weights;

/// Those that `files` change, in the first published model that has a layer for each of their modules.
pub fn published_targets(files: &[&Weights]) -> Result<Option<Fitted>> {
    let mut told = files.iter().filter_map(|file| Some((&file.origin, file.family()?)));
    let first = told.next();
    if let Some(((origin, family), (other, others))) =
        first.and_then(|own| Some((own, told.find(|other| other.1 != own.1)?)))
    {
        return Err(Error::input(format!(
            "{origin} is for {family}, but {other} is for {others}. Give adapters for one model."
        )));
    }
    let families = FAMILIES.iter().filter(|family| first.is_none_or(|(_, told)| family.name.starts_with(told)));
    let mut nearest = None;
    for (family, size) in families.flat_map(|family| family.sizes.iter().map(move |size| (family, size))) {
        let checkpoint = Checkpoint::check(family.open((size.random)(size.id)?, &ModelPlan::default(), &Silent)?)?;
        match fit_targets(&checkpoint.targets, files) {
            Some(fitted) if fitted.is_exact || first.is_some() => return Ok(Some(fitted)),
            fitted => nearest = nearest.or(fitted),
        }
    }
    Ok(nearest)
}
