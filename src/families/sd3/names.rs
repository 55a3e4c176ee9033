//! The transformer's names in a single file and in kohya's adapters, and what adapters call each layer.

use crate::adapters::{Naming, Target};
use crate::config::{Block, Layer, Part};
use crate::families::flow::single_file::split;
use crate::families::flow::{self, Targets};
use crate::families::flux::names::{LAST_MODULATION, STREAMS};
use crate::networks::dit::{AttentionNames, IMAGE, TEXT};
use crate::weights::{KeyMap, Weights};

pub const POSITIONS: &str = "pos_embed.pos_embed";
/// A convolution whose stride is its size, and so a Linear over patches.
pub const PATCHES: &str = "pos_embed.proj";

fn add_attention(map: &mut KeyMap, ours: &str, theirs: &str, names: &AttentionNames) {
    let [query, key] = names.norms;
    for (our_layer, their_layer) in [(names.joined, "qkv"), (names.out, "proj"), (query, "ln_q"), (key, "ln_k")] {
        map.add(format!("{ours}.{our_layer}"), format!("{theirs}.{their_layer}"));
    }
}

fn map(blocks: usize) -> KeyMap {
    let mut map = KeyMap::default();
    for (ours, theirs) in [("timestep", "t_embedder"), ("text", "y_embedder")] {
        map.add_block(
            &format!("time_text_embed.{ours}_embedder"),
            theirs,
            &[("linear_1", "mlp.0"), ("linear_2", "mlp.2")],
        );
    }
    map.add(POSITIONS, "pos_embed");
    map.add(PATCHES, "x_embedder.proj");
    map.add("proj_out", "final_layer.linear");
    map.add(LAST_MODULATION, "final_layer.adaLN_modulation.1");
    for index in 0..blocks {
        let ours = format!("transformer_blocks.{index}");
        let streams = ["context", "x"].map(|stream| format!("joint_blocks.{index}.{stream}_block"));
        for (names, theirs) in STREAMS.iter().zip(&streams) {
            map.add(format!("{ours}.{}", names.modulation), format!("{theirs}.adaLN_modulation.1"));
            map.add_block(
                &format!("{ours}.{}", names.feed),
                &format!("{theirs}.mlp"),
                &[("net.0.proj", "fc1"), ("net.2", "fc2")],
            );
            add_attention(&mut map, &format!("{ours}.attn"), &format!("{theirs}.attn"), &names.attention);
        }
        add_attention(&mut map, &format!("{ours}.attn2"), &format!("{}.attn2", streams[1]), &IMAGE);
    }
    map
}

/// The modulations that have no gate. A single file holds their shift first, and diffusers their scale.
fn swapped(blocks: usize) -> [String; 2] {
    [LAST_MODULATION.to_owned(), format!("transformer_blocks.{}.{}", blocks.saturating_sub(1), STREAMS[0].modulation)]
}

/// `file` as diffusers names it.
pub fn ours(file: Weights) -> Weights {
    let blocks = file.count("joint_blocks");
    let mut own = file;
    if blocks > 0 {
        let map = map(blocks);
        own = own.renamed(|name| map.ours(name).or(Some(name.to_owned())));
        own = split(split(own, IMAGE.joined, IMAGE.qkv), TEXT.joined, TEXT.qkv);
        let swapped = swapped(blocks);
        for (_, stored) in
            own.tensors.iter_mut().filter(|(name, _)| swapped.iter().any(|layer| name.starts_with(layer)))
        {
            *stored = stored.with_halves_swapped();
        }
    }
    if let Some(weight) = own.tensors.get_mut(&format!("{PATCHES}.weight")).filter(|weight| weight.shape.len() == 4) {
        weight.shape = vec![weight.shape[0], weight.shape[1..].iter().product()];
    }
    own
}

pub fn targets(weights: &Weights) -> Targets {
    let blocks = weights.count("transformer_blocks");
    let of_transformer = flow::lycoris_targets(&[("transformer_blocks", Some(Block::DOUBLE))], map(blocks));
    let swapped = swapped(blocks);
    Box::new(move |weights, site| {
        let (component, path) = site.path.split_once('.')?;
        let Some(index) = ["text_encoder", "text_encoder_2", "text_encoder_3"].iter().position(|&own| own == component)
        else {
            let is_swapped = swapped.iter().any(|layer| layer == path);
            // Other loaders would take its adapter for a convolution's.
            let target = (path != PATCHES).then(|| of_transformer(weights, site.clone()))??;
            return Some(if is_swapped { Target { naming: Naming::SwappedInOriginal, ..target } } else { target });
        };
        let name = format!("lora_te{}_{}", index + 1, path.replace('.', "_"));
        let (layer, naming) = match index {
            2 => (Some(Layer::T5), Naming::OnlyKohyas(name.clone())),
            _ if path.contains("self_attn.") => (Some(Layer::Attention), Naming::Usual),
            _ => (path.contains("mlp.").then_some(Layer::Transformer), Naming::Usual),
        };
        Some(Target { name, part: Part::TextEncoder(index), layer, block: None, site, naming, original: None })
    })
}
