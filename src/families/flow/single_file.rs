//! What the single files of the flow families share: q, k and v in one tensor, and names that tell what tensors do not.

use crate::components::Components;
use crate::config::Assistant;
use crate::weights::{Stored, Weights};

/// `file` with each layer whose name ends in `joined` cut into equal `parts`.
pub fn split<const N: usize>(mut file: Weights, joined: &str, parts: [&str; N]) -> Weights {
    let is_joined = |name: &String, stored: &mut Stored| {
        name.rsplit_once('.').is_some_and(|(layer, _)| layer.ends_with(joined))
            && stored.shape.first().is_some_and(|rows| rows % N == 0)
    };
    for (name, stored) in Vec::from_iter(file.tensors.extract_if(.., is_joined)) {
        file.tensors.extend((0..).zip(parts).map(|(index, part)| (name.replace(joined, part), stored.part(index, N))));
    }
    file
}

/// Black Forest Labs end a norm's name in `scale`, and ComfyUI in `weight`.
pub fn with_scales(file: Weights) -> Weights {
    file.renamed(|name| {
        Some(name.replace("query_norm.weight", "query_norm.scale").replace("key_norm.weight", "key_norm.scale"))
    })
}

/// By the options, or else by what its name or its folder `tells`. A folder that tells nothing is of a base model.
pub fn is_distilled(components: &Components, tells: Option<bool>) -> Option<bool> {
    let has_assistant = matches!(components.plan.assistant, Some(Assistant::File(_)));
    let is_folder = components.source.file().is_none();
    components.plan.distilled.or(tells).or(has_assistant.then_some(true)).or(is_folder.then_some(false))
}
