//! The tensors of any trainer's adapter, sorted into modules, with no model at hand.

use std::collections::BTreeMap;

use serde_json::Value;

use super::dora::MAGNITUDES;
use super::names::{ALPHA, DIFFUSERS_PAIR, KOHYA_PAIR, PEFT_PREFIX};
use crate::error::Result;
use crate::weights::{PEFT_SETTINGS, Stored, Weights};

/// What PEFT calls a DoRA's magnitudes. An adapter's name and `.weight` may follow.
pub const PEFT_MAGNITUDES: &str = ".lora_magnitude_vector";

/// How a module's name starts when it holds no dots.
const FLAT_PREFIXES: [&str; 4] = ["lora_", "lycoris_", "lllite_", "oft_"];

/// What `down` and `up` are called: by kohya, by diffusers, by PEFT, and by diffusers' older scripts.
const PAIRS: [[&str; 2]; 6] = [
    KOHYA_PAIR,
    DIFFUSERS_PAIR,
    ["lora_A.default.weight", "lora_B.default.weight"],
    ["lora.down.weight", "lora.up.weight"],
    ["lora_linear_layer.down.weight", "lora_linear_layer.up.weight"],
    ["down.weight", "up.weight"],
];

/// The kinds that are no plain LoRA, by how the ending of one of their tensors starts. The first that fits wins.
const KINDS: [(&str, &str); 9] = [
    ("conditioning1.", "ControlNet-LLLite"),
    ("hada_", "LoHa"),
    ("lokr_", "LoKr"),
    ("lora_mid", "Tucker LoCon"),
    ("oft_", "OFT"),
    ("a1.", "GLoRA"),
    ("on_input", "IA3"),
    ("diff", "whole difference"),
    ("w_norm", "norm"),
];

pub struct Contents<'a> {
    pub weights: &'a Weights,
    pub modules: Vec<SavedModule<'a>>,
}

/// One module of a file.
pub struct SavedModule<'a> {
    pub name: &'a str,
    /// Each tensor with its whole name, by the ending that kohya would give it.
    pub tensors: BTreeMap<&'a str, (&'a str, &'a Stored)>,
    /// What PEFT's settings multiply it by, if the file holds them.
    pub peft_scale: Option<f32>,
}

/// A tensor's module, and its ending.
fn split(name: &str) -> (&str, &str) {
    // The second is ai-toolkit's.
    if let Some(module) = name.split_once(PEFT_MAGNITUDES).map(|(module, _)| module).or(name.strip_suffix(".magnitude"))
    {
        return (module, MAGNITUDES);
    }
    let mut spellings = PAIRS.iter().flat_map(|pair| pair.iter().zip(KOHYA_PAIR));
    let of_pair = spellings.find_map(|(own, kohyas)| Some((name.strip_suffix(own)?.strip_suffix('.')?, kohyas)));
    let dot = match FLAT_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        true => name.find('.'),
        false => name.rfind(".lora_").or(name.rfind('.')),
    };
    of_pair.or(dot.map(|dot| (&name[..dot], &name[dot + 1..]))).unwrap_or((name, ""))
}

fn peft_scale(settings: &Value, module: &str, rank: usize) -> Option<f32> {
    // Those of a single network name no component.
    let (component, path) = match module.split_once('.')? {
        _ if !settings["lora_alpha"].is_null() => (String::new(), module.trim_start_matches(PEFT_PREFIX)),
        (component, path) => (format!("{component}."), path),
    };
    let setting = |name: &str| &settings[format!("{component}{name}")];
    let names_it = |pattern: &str| match pattern.strip_prefix('^') {
        Some(whole) => whole == path,
        None => format!(".{module}").ends_with(&format!(".{pattern}")),
    };
    let own = setting("alpha_pattern").as_object().into_iter().flatten().find(|(pattern, _)| names_it(pattern));
    let alpha = own.map_or(setting("lora_alpha"), |(_, alpha)| alpha);
    let alpha = alpha.as_f64().or_else(|| alpha.as_str()?.parse().ok())? as f32;
    Some(alpha / if *setting("use_rslora") == true { (rank as f32).sqrt() } else { rank as f32 })
}

impl<'a> Contents<'a> {
    pub fn of(weights: &'a Weights) -> Self {
        let mut sorted = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (name, stored) in &weights.tensors {
            let (module, ending) = split(name);
            // Of two spellings of one tensor, the second keeps its own, and so fits nothing.
            let tensors = sorted.entry(module).or_default();
            tensors.insert(if tensors.contains_key(ending) { name.as_str() } else { ending }, (name.as_str(), stored));
        }
        let settings = weights.metadata.get(PEFT_SETTINGS).and_then(|text| serde_json::from_str::<Value>(text).ok());
        let modules = sorted.into_iter().map(|(name, tensors)| {
            let held = SavedModule { name, tensors, peft_scale: None };
            let peft_scale = settings.as_ref().and_then(|settings| peft_scale(settings, name, held.rank()?));
            SavedModule { peft_scale, ..held }
        });
        Self { weights, modules: modules.collect() }
    }

    pub fn is_adapter(&self) -> bool {
        self.modules.iter().any(|module| module.kind().is_some())
    }

    /// The module's own alpha. Without one, it is applied as it is, or at its `peft_scale`.
    pub fn alpha(&self, module: &SavedModule) -> Result<Option<f32>> {
        let read = |(name, stored): &(&str, &Stored)| {
            stored.scalar().ok_or_else(|| self.weights.problem(&format!("holds {name}, which is not one number")))
        };
        module.tensors.get(ALPHA).map(read).transpose()
    }
}

impl SavedModule<'_> {
    pub fn shape(&self, ending: &str) -> Option<&[usize]> {
        self.tensors.get(ending).map(|(_, stored)| &*stored.shape).filter(|shape| !shape.contains(&0))
    }

    fn has(&self, start: &str) -> bool {
        self.tensors.keys().any(|ending| ending.starts_with(start))
    }

    /// `None` for a module with whole matrices.
    pub fn rank(&self) -> Option<usize> {
        let firsts = [KOHYA_PAIR[0], "hada_w1_b", "lokr_w2_b", "lokr_w1_b", "a2.weight", "down.0.weight"];
        firsts.into_iter().find_map(|ending| self.shape(ending)?.first().copied())
    }

    /// The outputs and the inputs of its layer, whose kernel has so many `taps`.
    pub fn sides(&self, taps: usize) -> Option<[usize; 2]> {
        let side = |ending: &str, axis: usize| self.shape(ending)?.get(axis).copied();
        let of_whole = |ending: &str| Some([side(ending, 0)?, side(ending, 1)?]);
        let of_product = |matrix: &str, core: &str, taps: usize| {
            let is_tucker = self.has(core);
            let inputs = side(&format!("{matrix}_b"), 1)? / if is_tucker { 1 } else { taps };
            Some([side(&format!("{matrix}_a"), usize::from(is_tucker))?, inputs])
        };
        let of_lora = || Some([side(KOHYA_PAIR[1], 0)?, side(KOHYA_PAIR[0], 1)?]);
        let of_lokr = || {
            let small = of_whole("lokr_w1").or_else(|| of_product("lokr_w1", "lokr_t1", 1))?;
            let large = of_whole("lokr_w2").or_else(|| of_product("lokr_w2", "lokr_t2", taps))?;
            Some([small[0].checked_mul(large[0])?, small[1].checked_mul(large[1])?])
        };
        let of_glora = || Some([side("b1.weight", 0)?, side("a2.weight", 1)?]);
        of_lora().or_else(of_glora).or_else(|| of_product("hada_w1", "hada_t1", taps)).or_else(of_lokr)
    }

    /// Whether it is a LoRA on a convolution larger than 1x1.
    pub fn has_kernel(&self) -> bool {
        self.shape(KOHYA_PAIR[0]).is_some_and(|shape| shape.iter().skip(2).any(|&side| side > 1))
    }

    /// `None` for tensors that are no known adapter's.
    pub fn kind(&self) -> Option<String> {
        let kind = KINDS.into_iter().find(|(start, _)| self.has(start)).map(|(_, kind)| kind);
        let is_pair = KOHYA_PAIR.iter().all(|ending| self.tensors.contains_key(ending));
        let kind = kind.or(is_pair.then(|| if self.has_kernel() { "LoCon" } else { "LoRA" }))?;
        Some(match (self.has(MAGNITUDES), kind) {
            (true, "LoRA" | "LoCon") => "DoRA".to_owned(),
            (true, _) => format!("{kind} with DoRA"),
            (false, "OFT") if self.shape("oft_blocks").is_some_and(|shape| shape.len() == 4) => "BOFT".to_owned(),
            (false, _) => kind.to_owned(),
        })
    }
}
