//! The transformer's names in a single file, and in adapters.

use crate::adapters::{Naming, Target};
use crate::config::{Block, Layer};
use crate::families::flow::single_file::split;
use crate::families::flow::{self, Targets};
use crate::networks::dit::IMAGE;
use crate::weights::{KeyMap, Weights};

/// For a `file` in either layout.
fn map(file: &Weights) -> KeyMap {
    let mut map = KeyMap::default();
    map.add("layers", "layers");
    for attention in (0..file.count("layers")).map(|index| format!("layers.{index}.attention")) {
        map.add_block(&attention, &attention, &[(IMAGE.joined, "qkv"), (IMAGE.out, "o")]);
    }
    map
}

pub fn is_original(file: &Weights) -> bool {
    file.has("layers.0.attention.qkv.")
}

/// `file` as diffusers names and shapes it.
pub fn ours(file: Weights) -> Weights {
    let map = map(&file);
    split(file.renamed(|name| map.ours(name).or(Some(name.to_owned()))), IMAGE.joined, IMAGE.qkv)
}

/// ComfyUI has no name for q, k or v alone, so the three train as one layer. diffusers cuts that up.
pub fn targets(weights: &Weights) -> Targets {
    let usual = flow::lycoris_targets(&[("layers", Some(Block::SINGLE))], map(weights));
    let usual = flow::under_original_names(usual, Naming::Original);
    Box::new(move |weights, site| {
        let target = usual(weights, site)?;
        Some(match target.naming {
            Naming::OnlyOthers => Target { layer: Some(Layer::Attention), naming: Naming::Original, ..target },
            _ if target.site.within.is_some() => Target { layer: None, naming: Naming::Usual, ..target },
            _ => target,
        })
    })
}
