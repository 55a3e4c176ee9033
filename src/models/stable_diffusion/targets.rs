//! What kohya calls each layer, and which kind of layer it is.

use super::{ENCODERS, Spec};
use crate::adapters::Target;
use crate::config::{Layer, Part};
use crate::nn::Site;
use crate::weights::KeyMap;

pub fn target(spec: &Spec, unet_names: &KeyMap, site: Site) -> Option<Target> {
    let (component, path) = site.path.split_once('.')?;
    let holds = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
    let layer = match () {
        () if holds(&[".attn1.", ".attn2.", ".self_attn."]) => Some(Layer::Attention),
        () if holds(&[".attentions.", ".mlp."]) => Some(Layer::Transformer),
        () if holds(&[".resnets.", "samplers."]) => Some(Layer::Resnet),
        // LyCORIS finds these by their diffusers names.
        () if spec.exports_single_file_names => None,
        () if holds(&["time_embedding."]) => Some(Layer::TimeEmbedding),
        () => holds(&["conv_in", "conv_out"]).then_some(Layer::Ends),
    };
    let name = |prefix: &str, path: &str| format!("lora_{prefix}_{}", path.replace('.', "_"));
    if component != "unet" {
        let index = ENCODERS.iter().position(|&encoder| encoder == component)?;
        return Some(Target {
            name: name(spec.encoders[index].export, path),
            part: Part::TextEncoder(index),
            layer,
            block: None,
            site,
        });
    }
    let single = unet_names.theirs(path)?;
    let mut segments = single.split('.');
    let stage = segments
        .next()
        .and_then(|stage| ["input_blocks", "middle_block", "output_blocks"].iter().position(|&known| known == stage));
    let block = stage
        .zip(segments.next().and_then(|index| index.parse().ok()))
        .map(|(stage, index)| (spec.block)(stage, index));
    Some(Target {
        name: name("unet", if spec.exports_single_file_names { &single } else { path }),
        part: Part::Denoiser,
        layer,
        block,
        site,
    })
}
