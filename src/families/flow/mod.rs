//! What flow-matching families share (Lipman et al., arXiv 2210.02747).
//! Their noisy latents are `(1 - sigma) * clean + sigma * noise`, and they predict `noise - clean`.

mod conventions;
mod denoiser;
pub mod loss;
#[cfg(test)]
pub mod parity;
mod pipeline;
mod schedule;
pub mod single_file;
#[cfg(test)]
mod tests;

pub use conventions::FlowConventions;
pub use denoiser::{Denoiser, predictor};
pub use pipeline::{Pipeline, Targets, block_of, lycoris_targets, rotary_axes, under_original_names};
pub use schedule::{FlowSchedule, Levels};

/// Moves `sigma` towards noise, for a `shift` above 1.
fn shifted(sigma: f64, shift: f64) -> f64 {
    shift * sigma / (1.0 + (shift - 1.0) * sigma)
}
