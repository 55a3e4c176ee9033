//! The transformer's names: diffusers', and Krea's, which single files have.

use crate::weights::{KeyMap, Weights};

const ENDS: [(&str, &str); 11] = [
    ("img_in", "first"),
    ("time_embed.linear_1", "tmlp.0"),
    ("time_embed.linear_2", "tmlp.2"),
    ("time_mod_proj", "tproj.1"),
    ("txt_in.norm.weight", "txtmlp.0.scale"),
    ("txt_in.linear_1", "txtmlp.1"),
    ("txt_in.linear_2", "txtmlp.3"),
    ("text_fusion.projector", "txtfusion.projector"),
    ("final_layer.linear", "last.linear"),
    ("final_layer.norm.weight", "last.norm.scale"),
    ("final_layer.scale_shift_table", "last.modulation.lin"),
];
const LISTS: [(&str, &str); 3] = [
    ("transformer_blocks", "blocks"),
    ("text_fusion.layerwise_blocks", "txtfusion.layerwise_blocks"),
    ("text_fusion.refiner_blocks", "txtfusion.refiner_blocks"),
];
const BLOCK: [(&str, &str); 11] = [
    ("attn.to_q", "attn.wq"),
    ("attn.to_k", "attn.wk"),
    ("attn.to_v", "attn.wv"),
    ("attn.to_gate", "attn.gate"),
    ("attn.to_out.0", "attn.wo"),
    ("attn.norm_q.weight", "attn.qknorm.qnorm.scale"),
    ("attn.norm_k.weight", "attn.qknorm.knorm.scale"),
    ("ff", "mlp"),
    ("norm1.weight", "prenorm.scale"),
    ("norm2.weight", "postnorm.scale"),
    ("scale_shift_table", "mod.lin"),
];

/// For the blocks that `weights` have, under either names.
pub fn map(weights: &Weights) -> KeyMap {
    let mut map = KeyMap::default();
    ENDS.into_iter().for_each(|(ours, theirs)| map.add(ours, theirs));
    for (ours, theirs) in LISTS {
        for index in 0..weights.count(ours).max(weights.count(theirs)) {
            map.add_block(&format!("{ours}.{index}"), &format!("{theirs}.{index}"), &BLOCK);
        }
    }
    map
}

/// `file` as diffusers names and shapes it. An unknown name is kept, so that the transformer refuses it.
pub fn ours(file: Weights) -> Weights {
    if !file.has("txtfusion.") {
        return file;
    }
    let map = map(&file);
    let mut own = file.renamed(|name| map.ours(name).or(Some(name.to_owned())));
    let tables =
        own.tensors.iter_mut().filter(|(name, _)| name.starts_with("transformer_blocks.") && name.ends_with("_table"));
    for (_, table) in tables.filter(|(_, table)| table.shape.len() == 1 && table.count().is_multiple_of(6)) {
        *table = table.picked(vec![6, table.count() / 6], 1, |place| place);
    }
    own
}
