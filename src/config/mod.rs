//! Options: each defined once, read from configs and flags, and checked into a `Plan` of plain data.

mod arguments;
mod dataset_config;
mod diffusers;
mod document;
mod draft;
mod entry;
mod flat;
mod foreign;
mod format_1;
mod given;
mod import;
mod options;
mod own_kind;
#[cfg(test)]
mod page;
mod plan;
mod prompts;
mod read;
mod reader;
mod setting;
mod stored;
#[cfg(test)]
mod tests;
mod text;
mod tracked;

use std::path::PathBuf;

pub use diffusers::ALIASES;
pub use draft::{Draft, Purpose};
pub use foreign::FOREIGN;
pub use given::{FORMAT_KEY, Given};
pub use options::{
    AdapterLayout, Backend, Definition, IMAGE_COLUMN, Interpolation, LossType, OptimizerKind, Options, PartOption,
    Precision, PredictionType, Quantize, Recompute, SAMPLING_OPTIONS, Sampler, Schedule, Scheduler, TimestepBias,
    TimestepSampling, Weighting, definitions,
};
pub use own_kind::OwnKind;
pub use plan::*;
pub use prompts::{SamplePrompt, adapter_tag, read_prompts};
pub use setting::{Arity, Kind};
pub use stored::StoredOptions;
pub use text::{ConfigText, Typed};
pub use tracked::Need;

/// Where caches go: `LORAKILN_CACHE_DIR`, or the user's cache folder.
pub fn cache_folder() -> PathBuf {
    let usual = || dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("lorakiln");
    std::env::var_os("LORAKILN_CACHE_DIR").map_or_else(usual, PathBuf::from)
}
