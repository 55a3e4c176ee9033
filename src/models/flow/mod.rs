//! What flow-matching families share. Their noisy latents are `(1 - sigma) * clean + sigma * noise`,
//! and they predict `noise - clean`.

mod autoencoder;
pub mod blocks;
mod denoiser;
pub mod feed;
mod frozen_text;
pub mod loss;
#[cfg(test)]
pub mod parity;
pub mod patches;
mod pipeline;
pub mod published;
mod schedule;
mod source;
#[cfg(test)]
mod tests;
pub mod transformer;

pub use autoencoder::{Autoencoder, Statistics};
pub use denoiser::{Denoiser, Habits, ReadText};
pub use frozen_text::TextEncoders;
pub use pipeline::{Pipeline, block_of, no_control, unread_options};
pub use schedule::{FlowSchedule, Levels};
pub use source::Source;

/// Moves `sigma` towards noise, for a `shift` above 1.
fn shifted(sigma: f64, shift: f64) -> f64 {
    shift * sigma / (1.0 + (shift - 1.0) * sigma)
}
