//! The transformer's names: diffusers', and NVIDIA's, which single files have.

use crate::weights::{KeyMap, Weights};

const ENDS: [(&str, &str); 6] = [
    ("patch_embed.proj", "x_embedder.proj.1"),
    ("time_embed.t_embedder", "t_embedder.1"),
    ("time_embed.norm", "t_embedding_norm"),
    ("norm_out.linear_1", "final_layer.adaln_modulation.1"),
    ("norm_out.linear_2", "final_layer.adaln_modulation.2"),
    ("proj_out", "final_layer.linear"),
];
const ATTENTION: [(&str, &str); 6] = [
    ("to_q", "q_proj"),
    ("to_k", "k_proj"),
    ("to_v", "v_proj"),
    ("to_out.0", "output_proj"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
];
/// The text's adapter, which is a component of its own, and what is left from training.
const NOT_ITS_OWN: [&str; 4] = ["llm_adapter.", "accum_", "pos_embedder.", "_extra_state"];

/// For the blocks that `weights` have, under either names.
pub fn map(weights: &Weights) -> KeyMap {
    let mut map = KeyMap::default();
    ENDS.into_iter().for_each(|(ours, theirs)| map.add(ours, theirs));
    for index in 0..weights.count("transformer_blocks").max(weights.count("blocks")) {
        let [ours, theirs] = ["transformer_blocks", "blocks"].map(|list| format!("{list}.{index}"));
        map.add_block(&format!("{ours}.attn1"), &format!("{theirs}.self_attn"), &ATTENTION);
        map.add_block(&format!("{ours}.attn2"), &format!("{theirs}.cross_attn"), &ATTENTION);
        map.add_block(
            &format!("{ours}.ff"),
            &format!("{theirs}.mlp"),
            &[("net.0.proj", "layer1"), ("net.2", "layer2")],
        );
        for (number, branch) in (1..).zip(["self_attn", "cross_attn", "mlp"]) {
            let layers = [("linear_1", "1"), ("linear_2", "2")];
            map.add_block(&format!("{ours}.norm{number}"), &format!("{theirs}.adaln_modulation_{branch}"), &layers);
        }
    }
    map
}

/// `file` as diffusers names it. An unknown name is kept, so that the transformer refuses it.
pub fn ours(file: Weights) -> Weights {
    let map = map(&file);
    let is_own = |name: &str| !NOT_ITS_OWN.iter().any(|part| name.contains(part));
    file.renamed(|name| is_own(name).then(|| map.ours(name).unwrap_or(name.to_owned())))
}
