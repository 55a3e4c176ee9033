//! A vision transformer's names. Ours are timm's, with q, k and v apart.

use crate::networks::head_order::paired;
use crate::weights::{Stored, Weights};

/// Parts of transformers' names, each with ours.
const SPELLINGS: [(&str, &str); 14] = [
    ("embeddings.patch_embedding.", "patch_embed.proj."),
    ("embeddings.position_embedding.weight", "pos_embed"),
    ("pos_embed.weight", "pos_embed"),
    ("encoder.layers.", "blocks."),
    ("post_layernorm.", "norm."),
    (".layer_norm1.", ".norm1."),
    (".layer_norm2.", ".norm2."),
    (".self_attn.", ".attn."),
    (".out_proj.", ".proj."),
    (".mlp.linear_fc1.", ".mlp.fc1."),
    (".mlp.linear_fc2.", ".mlp.fc2."),
    (".mlp.gate_proj.", ".mlp.fc1_g."),
    (".mlp.up_proj.", ".mlp.fc1_x."),
    (".mlp.down_proj.", ".mlp.fc2."),
];

/// The tower whose names in `file` have no prefix, in the shapes that our layers take.
pub fn ours(file: Weights) -> Weights {
    let respelled =
        |name: &str| SPELLINGS.iter().fold(name.to_owned(), |name, (theirs, ours)| name.replace(theirs, ours));
    let mut weights = file.renamed(|name| Some(respelled(name)));
    for (name, stored) in std::mem::take(&mut weights.tensors) {
        match name.split_once(".qkv.") {
            Some((layer, kind)) => {
                let parts = ["q_proj", "k_proj", "v_proj"].into_iter().enumerate();
                weights
                    .tensors
                    .extend(parts.map(|(index, part)| (format!("{layer}.{part}.{kind}"), stored.part(index, 3))));
            }
            None => drop(weights.tensors.insert(name.clone(), reshaped(&name, stored))),
        }
    }
    // EVA02's keys have none.
    for block in 0..weights.count("blocks") {
        if let Some(of_queries) = weights.tensors.get(&format!("blocks.{block}.attn.q_proj.bias")) {
            let zeros = Stored::uniform(0, of_queries.shape.clone(), 0.0);
            weights.tensors.entry(format!("blocks.{block}.attn.k_proj.bias")).or_insert(zeros);
        }
    }
    weights
}

fn reshaped(name: &str, mut stored: Stored) -> Stored {
    match (name, &stored.shape[..]) {
        ("patch_embed.proj.weight", &[outputs, ref inputs @ ..]) => {
            stored.shape = vec![outputs, inputs.iter().product()]
        }
        ("pos_embed" | "cls_token", &[1, rows, width]) => stored.shape = vec![rows, width],
        ("head.weight" | "head.bias", _) => return stored.padded(0),
        _ if name.contains(".mlp.fc1_") => return stored.padded(0),
        (_, [_, _]) if name.ends_with(".mlp.fc2.weight") => return stored.padded(1),
        _ => {}
    }
    stored
}

/// For a tower whose RoPE rotates the halves of a head, as Qwen's does.
pub fn with_paired_heads(mut weights: Weights, heads: usize) -> Weights {
    for (name, stored) in &mut weights.tensors {
        let width = stored.shape.first().filter(|_| name.contains(".q_proj.") || name.contains(".k_proj."));
        if let Some(head_width) = width.and_then(|width| width.checked_div(heads)).filter(|&width| width > 0) {
            *stored = paired(stored, head_width);
        }
    }
    weights
}
