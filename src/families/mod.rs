//! The model families: for each, its components, its names and how it uses the networks.

mod anima;
mod batch;
mod checkpoint;
mod chroma;
mod clip_text;
mod control;
mod emphasis;
mod ernie;
mod family;
mod flow;
mod flux;
mod flux2;
mod flux3;
mod full;
#[cfg(test)]
mod full_parity;
mod guidance;
mod hidream;
mod ideogram4;
mod krea2;
mod new_tokens;
#[cfg(test)]
mod parity;
mod prompt;
mod published;
mod qwen_image;
mod qwen_image21;
mod refused;
mod sd15;
mod sd2;
mod sd3;
mod sdxl;
mod sigma_schedule;
mod stable_diffusion;
mod t5_text;
mod table;
mod text;
mod text_cache;
mod timesteps;
mod z_image;

pub use batch::{Batch, Example, Framing};
pub use checkpoint::Checkpoint;
pub use family::{Conditions, Family, FamilySpec, Model, Predictor, PublishedSize, Registration};
pub use flux::random_with_blocks as random_flux;
pub use guidance::Guidance;
pub use published::published_targets;
pub use sigma_schedule::{SigmaSchedule, SigmaStep, Timestep};
pub use table::{FAMILIES, of_file, of_source, parts_in};
pub use text::Prompt;
use text::{TextEncoder, TextSource};
pub use text_cache::KnownPrompts;
