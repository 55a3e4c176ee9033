//! What the tensors and the modules of an adapter's file are called.

use super::Target;

pub const ALPHA: &str = "alpha";
/// The endings of `down` and `up`.
pub const KOHYA_PAIR: [&str; 2] = ["lora_down.weight", "lora_up.weight"];
pub const DIFFUSERS_PAIR: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

/// A module's name, without what differs between the spellings of one layout.
pub fn plain_name(module: &str) -> String {
    module.replace('.', "_").replace("_text_model_", "_")
}

/// The plain names that a file may give the module of `target`: kohya's, diffusers', and the mix of the two that
/// diffusers' scripts write for other programs.
pub fn plain_names(target: &Target) -> [String; 3] {
    [target.name.as_str(), &target.site.path, &format!("lora_{}", target.site.path)].map(plain_name)
}
