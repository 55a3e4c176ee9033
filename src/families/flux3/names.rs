//! The transformer's names: diffusers', and Black Forest Labs', which single files have.

use crate::families::flow::single_file::with_scales;
use crate::weights::{KeyMap, Weights};

pub const LAST_MODULATION: &str = "norm_out.linear";
/// The text's, the noisy image's and the references'.
pub const STREAMS: [&str; 3] = ["txt", "image", "image_cond"];
/// The blocks of each of those alone, and then the joint ones.
pub const LISTS: [(&str, &str); 4] = [
    ("txt_mode_blocks", "txt_mode_blocks"),
    ("mode_blocks.image", "content_mode_blocks.image"),
    ("mode_blocks.image_cond", "content_mode_blocks.image_cond"),
    ("single_transformer_blocks", "single_blocks"),
];
const ENDS: [(&str, &str); 4] = [
    ("x_embedders", "emb_in"),
    ("context_embedder", "txt_in"),
    ("proj_out", "final_layer.image.linear"),
    (LAST_MODULATION, "final_layer.image.adaLN_modulation.1"),
];
const BLOCK: [(&str, &str); 8] = [
    ("attn.to_q", "q_proj"),
    ("attn.to_k", "k_proj"),
    ("attn.to_v", "v_proj"),
    ("attn.to_out.0", "attn_out"),
    ("attn.norm_q.weight", "norm.query_norm.scale"),
    ("attn.norm_k.weight", "norm.key_norm.scale"),
    ("ff.linear_in", "mlp_in"),
    ("ff.linear_out", "mlp_out"),
];

/// For the blocks that `weights` have, under either names.
pub fn map(weights: &Weights) -> KeyMap {
    let mut map = KeyMap::default();
    ENDS.into_iter().for_each(|(ours, theirs)| map.add(ours, theirs));
    for (ours, theirs) in [("timestep_embedder", "time_in"), ("target_timestep_embedder", "ref_time_in")] {
        map.add_block(ours, theirs, &[("linear_1", "in_layer"), ("linear_2", "out_layer")]);
    }
    for stage in ["early", "single"] {
        for modulation in STREAMS.map(|stream| format!("{stage}_stream_modulations.{stream}")) {
            map.add(format!("{modulation}.linear"), format!("{modulation}.lin"));
        }
    }
    for (ours, theirs) in LISTS {
        for index in 0..weights.count(ours).max(weights.count(theirs)) {
            map.add_block(&format!("{ours}.{index}"), &format!("{theirs}.{index}"), &BLOCK);
        }
    }
    map
}

/// `file` as diffusers names and shapes it. An unknown name is kept, so that the transformer refuses it.
pub fn ours(file: Weights) -> Weights {
    if !file.has("emb_in.") {
        return file;
    }
    let map = map(&file);
    // Only its makers' training read those projectors.
    let rename =
        |name: &str| (!name.starts_with("repa_projectors.")).then(|| map.ours(name).unwrap_or(name.to_owned()));
    let mut own = with_scales(file).renamed(rename);
    own.tensors.entry(format!("{LAST_MODULATION}.weight")).and_modify(|stored| *stored = stored.with_halves_swapped());
    own
}
