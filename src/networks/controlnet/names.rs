//! A ControlNet's names in the original single file.

use super::HINT;
use crate::networks::unet;
use crate::weights::Weights;

/// Gives a file in the original layout diffusers' names. Any other is left as it is.
pub fn as_diffusers(file: Weights) -> Weights {
    let Some(prefix) = ["control_model.", ""].into_iter().find(|prefix| file.has(&format!("{prefix}zero_convs.")))
    else {
        return file;
    };
    let mut map = unet::names::of_single_file(&file, prefix);
    map.add("controlnet_mid_block", "middle_block_out.0");
    for index in 0..file.count(&format!("{prefix}zero_convs")) {
        map.add(format!("controlnet_down_blocks.{index}"), format!("zero_convs.{index}.0"));
    }
    // The activations between the hint's layers take the odd numbers.
    let layers = file.under(&format!("{prefix}input_hint_block.")).count() / 2;
    for index in 0..layers {
        let ours = match index {
            0 => "conv_in".to_owned(),
            _ if index + 1 == layers => "conv_out".to_owned(),
            _ => format!("blocks.{}", index - 1),
        };
        map.add(format!("{HINT}.{ours}"), format!("input_hint_block.{}", 2 * index));
    }
    file.renamed(|name| name.strip_prefix(prefix).and_then(|name| map.ours(name)).or(Some(name.to_owned())))
}
