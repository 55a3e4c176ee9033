//! The noise levels that a sampler visits, as diffusers' pipelines or ComfyUI choose them.

use serde::Deserialize;

use super::shifted;
use crate::config::Schedule;
use crate::models::{Descent, NoiseLevel};

/// The fields of diffusers' scheduler config that decide the noise levels.
#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
pub struct FlowSchedule {
    shift: f64,
    use_dynamic_shifting: bool,
    base_shift: f64,
    max_shift: f64,
    base_image_seq_len: f64,
    max_image_seq_len: f64,
    shift_terminal: Option<f64>,
}

impl Default for FlowSchedule {
    fn default() -> Self {
        Self::UNSHIFTED
    }
}

impl FlowSchedule {
    pub const UNSHIFTED: Self = Self {
        shift: 1.0,
        use_dynamic_shifting: false,
        base_shift: 0.5,
        max_shift: 1.15,
        base_image_seq_len: 256.0,
        max_image_seq_len: 4096.0,
        shift_terminal: None,
    };
    /// A larger picture spends longer near noise.
    pub const BY_SIZE: Self = Self { use_dynamic_shifting: true, ..Self::UNSHIFTED };

    /// For a picture of this many `tokens`.
    pub(super) fn shift(&self, tokens: f64) -> f64 {
        let along = (tokens - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len);
        let by_size = (self.base_shift + (self.max_shift - self.base_shift) * along).exp();
        if self.use_dynamic_shifting { by_size } else { self.shift }
    }

    pub fn descent(&self, tokens: usize, steps: usize, schedule: Option<Schedule>) -> Descent {
        let sigma = |step: usize| match schedule {
            Some(schedule) => self.of_comfyui(step, steps, schedule),
            None => self.of_diffusers(step, steps, tokens),
        };
        let level = |sigma: f64| NoiseLevel { sigma: sigma as f32, timestep: sigma as f32 * 1000.0 };
        let levels: Vec<_> = (0..steps).map(sigma).map(level).collect();
        Descent { signal: |sigma| 1.0 - sigma, ..Descent::through(1.0, &levels) }
    }

    fn of_diffusers(&self, step: usize, steps: usize, tokens: usize) -> f64 {
        let sigma = |step: usize| shifted(1.0 - step as f64 / steps as f64, self.shift(tokens as f64));
        match self.shift_terminal.filter(|&last| last > 0.0 && steps > 1) {
            Some(last) => 1.0 - (1.0 - sigma(step)) * (1.0 - last) / (1.0 - sigma(steps - 1)),
            None => sigma(step),
        }
    }

    /// ComfyUI shifts every size as the largest, and picks from a table of levels.
    fn of_comfyui(&self, step: usize, steps: usize, schedule: Schedule) -> f64 {
        const KARRAS_POWER: f64 = 7.0;
        let (shift, levels) =
            (self.shift(self.max_image_seq_len), if self.use_dynamic_shifting { 10_000.0 } else { 1000.0 });
        let (lowest, share) = (shifted(1.0 / levels, shift), step as f64 / (steps - 1).max(1) as f64);
        match schedule {
            Schedule::Simple => shifted(1.0 - (step as f64 * (levels / steps as f64)).floor() / levels, shift),
            Schedule::Normal => shifted(1.0 + (lowest - 1.0) * share, shift),
            Schedule::Karras => (1.0 + (lowest.powf(KARRAS_POWER.recip()) - 1.0) * share).powf(KARRAS_POWER),
        }
    }
}
