//! OpenCLIP's names for the text encoder.

use crate::weights::{KeyMap, Weights};

const LAYER: [(&str, &str); 5] = [
    ("layer_norm1", "ln_1"),
    ("layer_norm2", "ln_2"),
    ("self_attn", "attn"),
    ("mlp.fc1", "mlp.c_fc"),
    ("mlp.fc2", "mlp.c_proj"),
];

/// The text encoder in `file`, as transformers names and shapes it.
pub fn ours(file: Weights) -> Weights {
    if file.has("transformer.resblocks.") {
        return from_open_clip(file);
    }
    // transformers has saved CLIP both with and without `text_model.` before its names.
    let is_bare =
        |name: &str| ["embeddings.", "encoder.", "final_layer_norm."].iter().any(|start| name.starts_with(start));
    file.renamed(|name| Some(format!("{}{name}", if is_bare(name) { "text_model." } else { "" })))
}

fn from_open_clip(file: Weights) -> Weights {
    let mut map = KeyMap::default();
    map.add("text_model.embeddings.token_embedding", "token_embedding");
    map.add("text_model.embeddings.position_embedding.weight", "positional_embedding");
    map.add("text_model.final_layer_norm", "ln_final");
    map.add("text_projection", "text_projection");
    for layer in 0..file.count("transformer.resblocks") {
        map.add_block(&format!("text_model.encoder.layers.{layer}"), &format!("transformer.resblocks.{layer}"), &LAYER);
    }

    let mut tensors = Vec::new();
    for (name, stored) in &file.tensors {
        let Some(name) = map.ours(name) else { continue };
        if let Some((attention, kind)) = name.split_once("in_proj_") {
            let parts = ["q", "k", "v"].into_iter().enumerate();
            tensors
                .extend(parts.map(|(index, part)| (format!("{attention}{part}_proj.{kind}"), stored.part(index, 3))));
        } else if name == "text_projection" {
            tensors.push((format!("{name}.weight"), stored.transposed()));
        } else {
            tensors.push((name, stored.clone()));
        }
    }
    Weights { tensors: tensors.into_iter().collect(), ..file }
}
