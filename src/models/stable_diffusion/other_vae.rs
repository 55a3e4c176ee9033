//! Puts a VAE from another file in the place of a checkpoint's own.

use std::path::Path;

use crate::error::{Error, Result};
use crate::models::vae;
use crate::progress::Progress;
use crate::weights::{self, Weights};

pub fn replace(weights: &mut Weights, source: &Path, progress: &dyn Progress) -> Result<()> {
    let file = weights::component(source, "vae", progress)?;
    let prefix = if file.has("first_stage_model.") { "first_stage_model." } else { "" };
    let is_single_file = file.has(&format!("{prefix}encoder.down."));
    if !is_single_file && !file.has("encoder.down_blocks.") {
        return Err(Error::input(format!(
            "{} holds no VAE. Give the vae option a VAE's file, or remove it.",
            file.origin
        )));
    }
    let names = if is_single_file { vae::names::of_single_file(&file, prefix) } else { vae::names::of_old_folder("") };
    // What a single file holds beside the two halves is left from its training.
    let file = file.renamed(|name| {
        Some(format!("vae.{}", names.ours(name.strip_prefix(prefix)?).or((!is_single_file).then(|| name.to_owned()))?))
    });
    weights.tensors.retain(|name, _| !name.starts_with("vae."));
    weights.tensors.extend(file.tensors);
    weights.origin = format!("{}, with the VAE {},", weights.origin, file.origin);
    Ok(())
}
