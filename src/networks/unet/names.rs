//! The U-Net's names in a single file, which kohya's SDXL adapters use too.

use crate::weights::{KeyMap, Weights};

const RESNET: [(&str, &str); 6] = [
    ("norm1", "in_layers.0"),
    ("conv1", "in_layers.2"),
    ("time_emb_proj", "emb_layers.1"),
    ("norm2", "out_layers.0"),
    ("conv2", "out_layers.3"),
    ("conv_shortcut", "skip_connection"),
];

const ENDS: [(&str, &str); 8] = [
    ("time_embedding.linear_1", "time_embed.0"),
    ("time_embedding.linear_2", "time_embed.2"),
    ("add_embedding.linear_1", "label_emb.0.0"),
    ("add_embedding.linear_2", "label_emb.0.2"),
    ("conv_in", "input_blocks.0.0"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
];

/// The U-Net in `file`, under diffusers' names. An unknown name is kept, so that the U-Net refuses it.
pub fn ours(file: Weights) -> Weights {
    if !file.has("input_blocks.") {
        return file;
    }
    let names = of_single_file(&file, "");
    file.renamed(|name| names.ours(name).or(Some(name.to_owned())))
}

/// The map for a U-Net that has diffusers' names, under `prefix`.
pub fn of_folder(weights: &Weights, prefix: &str) -> KeyMap {
    let levels = weights.count(&format!("{prefix}down_blocks"));
    let layers = weights.count(&format!("{prefix}down_blocks.0.resnets"));
    key_map(levels, layers, |level| weights.has(&format!("{prefix}down_blocks.{level}.attentions.")))
}

/// The map for a U-Net that has a single file's names, under `prefix`.
pub fn of_single_file(weights: &Weights, prefix: &str) -> KeyMap {
    let blocks = weights.count(&format!("{prefix}input_blocks"));
    let levels = 1 + (0..blocks).filter(|block| weights.has(&format!("{prefix}input_blocks.{block}.0.op."))).count();
    let layers = (blocks / levels).saturating_sub(1);
    key_map(levels, layers, |level| weights.has(&format!("{prefix}input_blocks.{}.1.", 1 + level * (layers + 1))))
}

/// A single file numbers its blocks straight through, where diffusers nests them in levels.
fn key_map(levels: usize, layers: usize, has_attention: impl Fn(usize) -> bool) -> KeyMap {
    let mut map = KeyMap::default();
    ENDS.into_iter().for_each(|(ours, theirs)| map.add(ours, theirs));
    map.add_block("mid_block.resnets.0", "middle_block.0", &RESNET);
    map.add_block("mid_block.resnets.1", "middle_block.2", &RESNET);
    for level in 0..levels {
        let first = level * (layers + 1);
        let down = format!("down_blocks.{level}");
        let up = format!("up_blocks.{level}");
        let going_down = (0..layers).map(|layer| (&down, layer, format!("input_blocks.{}", first + layer + 1)));
        let going_up = (0..=layers).map(|layer| (&up, layer, format!("output_blocks.{}", first + layer)));
        for (ours, layer, theirs) in going_down.chain(going_up) {
            map.add_block(&format!("{ours}.resnets.{layer}"), &format!("{theirs}.0"), &RESNET);
            map.add(format!("{ours}.attentions.{layer}"), format!("{theirs}.1"));
        }
        map.add(format!("{down}.downsamplers.0.conv"), format!("input_blocks.{}.0.op", first + layers + 1));
        let position = 1 + usize::from(has_attention(levels - 1 - level));
        map.add(format!("{up}.upsamplers.0.conv"), format!("output_blocks.{}.{position}.conv", first + layers));
    }
    map
}
