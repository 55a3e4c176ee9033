//! Puts a VAE from another file in the place of a checkpoint's own.

use std::path::Path;

use crate::error::Result;
use crate::models::vae;
use crate::progress::Progress;
use crate::weights::{self, Weights};

pub fn replace(weights: &mut Weights, source: &Path, progress: &dyn Progress) -> Result<()> {
    let file =
        vae::names::ours(weights::component(source, "vae", progress)?)?.renamed(|name| Some(format!("vae.{name}")));
    weights.tensors.retain(|name, _| !name.starts_with("vae."));
    weights.tensors.extend(file.tensors);
    weights.origin = format!("{}, with the VAE {},", weights.origin, file.origin);
    Ok(())
}
