//! The transformer's names in a single file.

use crate::families::flow::single_file::split;
use crate::networks::dit::IMAGE;
use crate::weights::{KeyMap, Weights};

const ATTENTION: [(&str, &str); 4] =
    [(IMAGE.joined, "qkv"), ("to_out.0", "out"), ("norm_q", "q_norm"), ("norm_k", "k_norm")];

/// For a `file` in either layout.
pub fn map(file: &Weights) -> KeyMap {
    let mut map = KeyMap::default();
    map.add("all_x_embedder.2-1", "x_embedder");
    map.add("all_final_layer.2-1", "final_layer");
    for list in ["noise_refiner", "context_refiner", "layers"] {
        for attention in (0..file.count(list)).map(|index| format!("{list}.{index}.attention")) {
            map.add_block(&attention, &attention, &ATTENTION);
        }
    }
    map
}

/// `file` as diffusers names and shapes it.
pub fn ours(file: Weights) -> Weights {
    let map = map(&file);
    // Nothing reads that norm.
    let mut own = file.renamed(|name| (name != "norm_final.weight").then(|| map.ours(name).unwrap_or(name.to_owned())));
    for (_, token) in own.tensors.iter_mut().filter(|(name, _)| name.ends_with("_pad_token")) {
        token.shape = vec![1, token.count()];
    }
    split(own, IMAGE.joined, IMAGE.qkv)
}
