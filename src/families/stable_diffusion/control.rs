//! The control networks that this family takes: a ControlNet, and on SDXL an LLLite.

use super::StableDiffusion;
use crate::adapters::{Lllite, LlliteSite};
use crate::error::{Error, Result};
use crate::networks::controlnet::Host;

const LLLITE_LAYERS: [&str; 4] = ["attn1.to_q", "attn1.to_k", "attn1.to_v", "attn2.to_q"];

impl StableDiffusion {
    pub(super) fn controlnet_host(&self) -> Result<Host> {
        Host::new(self.weights.without_prefix("unet."), self.unet.clone(), self.inputs, self.vae.latent_side)
    }

    pub(super) fn lllite(&self) -> Result<Lllite> {
        let weights = &self.weights;
        let version = self.version;
        if !version.exports_single_file_names {
            return Err(Error::input(format!(
                "ControlNet-LLLite is for SDXL, and this model is {}. Use a full ControlNet, or an SDXL model.",
                version.name
            )));
        }
        let bottom = weights.count("unet.down_blocks").saturating_sub(1);
        let sites = weights.under("unet.").filter_map(|(name, stored)| {
            let path =
                name.strip_suffix(".weight").filter(|path| LLLITE_LAYERS.iter().any(|end| path.ends_with(end)))?;
            let (level, is_usual) = match path.split('.').collect::<Vec<_>>()[1..] {
                ["down_blocks", level, ..] => (level.parse().ok()?, true),
                ["up_blocks", level, ..] => (bottom.checked_sub(level.parse().ok()?)?, false),
                _ => (bottom, true),
            };
            let single = self.unet_names.theirs(path.strip_prefix("unet.")?)?;
            Some(LlliteSite {
                name: format!("{}unet_{}", Lllite::PREFIX, single.replace('.', "_")),
                path: path.to_owned(),
                inputs: stored.shape[1],
                patch_side: self.vae.latent_side << level,
                is_usual,
            })
        });
        Ok(Lllite(sites.collect()))
    }
}
