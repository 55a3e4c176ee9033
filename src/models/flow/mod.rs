//! What flow-matching families share. Their noisy latents are `(1 - sigma) * clean + sigma * noise`,
//! and they predict `noise - clean`.

pub mod loss;
pub mod patches;
mod schedule;
#[cfg(test)]
mod tests;

pub use schedule::FlowSchedule;

/// Moves `sigma` towards noise, for a `shift` above 1.
fn shifted(sigma: f64, shift: f64) -> f64 {
    shift * sigma / (1.0 + (shift - 1.0) * sigma)
}
