//! What adapters call each layer, and which kind of layer it is.
//!
//! kohya adapts q, k and v as the one layer that a single file holds, and diffusers adapts each.
//! Both are targets, so that either file loads, but a run trains only one of the two.

use super::Flux;
use super::names::{LAST_MODULATION, parts_of};
use crate::adapters::Target;
use crate::config::{Block, Layer, Part};
use crate::models::flow::block_of;
use crate::nn::Site;

pub fn target(family: &Flux, site: Site) -> Option<Target> {
    let (component, path) = site.path.split_once('.')?;
    let name = |prefix: &str, path: &str| format!("lora_{prefix}_{}", path.replace('.', "_"));
    let kind = if path.contains("attn.") { Layer::Attention } else { Layer::Transformer };
    let (name, part, layer, block) = match component {
        "text_encoder" => (name("te1", path), Part::TextEncoder(0), Some(kind), None),
        "text_encoder_2" => (name("te3", path), Part::TextEncoder(1), Some(Layer::T5), None),
        "transformer" => {
            let lists = [("transformer_blocks", Block::DOUBLE), ("single_transformer_blocks", Block::SINGLE)];
            let block = lists.into_iter().find_map(|(list, stage)| block_of(&family.parts.weights, path, list, stage));
            let (original, is_joined) =
                (family.names.theirs(path).filter(|_| path != LAST_MODULATION), parts_of(path).is_some());
            let layer = match block {
                _ if family.splits_layers && is_joined => None,
                _ if !family.splits_layers && site.within.is_some() => None,
                Some(_) => Some(kind),
                // kohya and LyCORIS adapt only the blocks, but `lora_layers` may name any layer.
                None => family.splits_layers.then_some(Layer::Ends),
            };
            let name = original.map_or_else(|| name("transformer", path), |original| name("unet", &original));
            (name, Part::Denoiser, layer, block)
        }
        _ => return None,
    };
    Some(Target { name, part, layer, block, site })
}
