//! What an adapter's file is, by its header.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::contents::{Contents, SavedModule};
use super::resize::is_dylora;
use crate::config::AdapterLayout;
use crate::error::Result;
use crate::weights::Weights;

/// The parts of a model, by how their modules' names start. The first that fits wins; the rest is the denoiser.
const PARTS: [(&str, &[&str]); 3] = [
    ("text_encoder_3", &["lora_te3_", "text_encoder_3."]),
    ("text_encoder_2", &["lora_te2_", "text_encoder_2."]),
    ("text_encoder", &["lora_te", "text_encoder"]),
];

#[derive(Serialize)]
pub struct Summary {
    /// Such as `LoRA` or `LoKr`: the kind of most of its modules, or that of its convolutions.
    pub kind: String,
    pub layout: AdapterLayout,
    pub modules: usize,
    pub modules_by_kind: BTreeMap<String, usize>,
    pub modules_by_part: BTreeMap<&'static str, usize>,
    /// Each that occurs, from the lowest.
    pub ranks: BTreeSet<usize>,
    pub alphas: Vec<f32>,
}

fn counted<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}

impl Summary {
    /// `None` if `weights` are no adapter.
    pub fn of(weights: &Weights) -> Result<Option<Self>> {
        let file = Contents::of(weights);
        let modules: Vec<_> = file.modules.iter().filter(|module| module.kind().is_some()).collect();
        let modules_by_kind = counted(modules.iter().filter_map(|module| module.kind()));
        // Layers without a kernel hold a plain LoRA in these kinds too.
        let telling = modules_by_kind.iter().max_by_key(|&(kind, count)| (kind.contains("LoCon"), count));
        let Some((kind, _)) = telling else { return Ok(None) };
        let mut alphas = Vec::new();
        for module in &modules {
            alphas.extend(file.alpha(module)?.or(module.peft_scale.zip(module.rank()).map(|(s, r)| s * r as f32)));
        }
        alphas.sort_by(f32::total_cmp);
        alphas.dedup();
        let part = |module: &&SavedModule| {
            let fitting = PARTS.iter().find(|(_, starts)| starts.iter().any(|start| module.name.starts_with(start)));
            fitting.map_or("denoiser", |(part, _)| part)
        };
        Ok(Some(Self {
            kind: if is_dylora(&weights.metadata) { "DyLoRA".to_owned() } else { kind.clone() },
            layout: if modules[0].name.contains('.') { AdapterLayout::Diffusers } else { AdapterLayout::Kohya },
            modules: modules.len(),
            modules_by_part: counted(modules.iter().map(part)),
            ranks: modules.iter().filter_map(|module| module.rank()).collect(),
            modules_by_kind,
            alphas,
        }))
    }
}
