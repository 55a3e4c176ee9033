//! The transformer's names: diffusers', and Black Forest Labs', which single files have.

use crate::families::flow::single_file::{split, with_scales};
use crate::networks::dit::{IMAGE, TEXT};
use crate::weights::{KeyMap, Weights};

pub const LAST_MODULATION: &str = "norm_out.linear";

/// Of the layers that ComfyUI knows only by these names.
pub fn of_conditioning() -> KeyMap {
    let mut map = KeyMap::default();
    for (ours, theirs) in [("timestep", "time_in"), ("guidance", "guidance_in")] {
        let layers = [("linear_1", "in_layer"), ("linear_2", "out_layer")];
        map.add_block(&format!("time_guidance_embed.{ours}_embedder"), theirs, &layers);
    }
    for name in ["double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"] {
        map.add(format!("{name}.linear"), format!("{name}.lin"));
    }
    map
}

/// For this many double and single blocks.
pub fn map(double: usize, single: usize) -> KeyMap {
    let mut map = of_conditioning();
    map.add("x_embedder", "img_in");
    map.add("context_embedder", "txt_in");
    map.add("proj_out", "final_layer.linear");
    map.add(LAST_MODULATION, "final_layer.adaLN_modulation.1");
    let streams = [("txt", TEXT, "ff_context"), ("img", IMAGE, "ff")];
    for (index, (stream, names, feed)) in (0..double).flat_map(|index| streams.iter().map(move |own| (index, own))) {
        let mut add = |ours: &str, theirs: &str| {
            map.add(format!("transformer_blocks.{index}.{ours}"), format!("double_blocks.{index}.{stream}_{theirs}"));
        };
        add(&format!("attn.{}", names.joined), "attn.qkv");
        add(&format!("attn.{}.weight", names.norms[0]), "attn.norm.query_norm.scale");
        add(&format!("attn.{}.weight", names.norms[1]), "attn.norm.key_norm.scale");
        add(&format!("attn.{}", names.out), "attn.proj");
        add(&format!("{feed}.linear_in"), "mlp.0");
        add(&format!("{feed}.linear_out"), "mlp.2");
    }
    for index in 0..single {
        let layers = [
            ("to_qkv_mlp_proj", "linear1"),
            ("to_out", "linear2"),
            ("norm_q.weight", "norm.query_norm.scale"),
            ("norm_k.weight", "norm.key_norm.scale"),
        ];
        map.add_block(&format!("single_transformer_blocks.{index}.attn"), &format!("single_blocks.{index}"), &layers);
    }
    map
}

/// `file` as diffusers names and shapes it. An unknown name is kept, so that the transformer refuses it.
pub fn ours(file: Weights) -> Weights {
    if !file.has("double_blocks.") {
        return file;
    }
    let map = map(file.count("double_blocks"), file.count("single_blocks"));
    let mut own = with_scales(file).renamed(|name| map.ours(name).or(Some(name.to_owned())));
    own.tensors.entry(format!("{LAST_MODULATION}.weight")).and_modify(|stored| *stored = stored.with_halves_swapped());
    split(split(own, TEXT.joined, TEXT.qkv), IMAGE.joined, IMAGE.qkv)
}
