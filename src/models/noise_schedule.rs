//! Stable Diffusion's discrete noise schedule, in diffusers' fp32 arithmetic.

use serde::Deserialize;

use super::{Descent, NoiseLevel};

/// The fields of a diffusers scheduler config that decide the noise levels. The defaults are SDXL's.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct ScheduleConfig {
    num_train_timesteps: usize,
    beta_start: f64,
    beta_end: f64,
    beta_schedule: String,
    timestep_spacing: Spacing,
    steps_offset: usize,
    pub prediction_type: String,
    pub rescale_betas_zero_snr: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Spacing {
    Leading,
    Trailing,
    Linspace,
}

impl Default for ScheduleConfig {
    fn default() -> Self {
        Self {
            num_train_timesteps: 1000,
            beta_start: 0.00085,
            beta_end: 0.012,
            beta_schedule: "scaled_linear".into(),
            timestep_spacing: Spacing::Leading,
            steps_offset: 1,
            prediction_type: "epsilon".into(),
            rescale_betas_zero_snr: false,
        }
    }
}

#[derive(Clone)]
pub struct NoiseSchedule {
    /// At each timestep, the share of a noisy latent's variance that is signal.
    signal: Vec<f32>,
    spacing: Spacing,
    offset: usize,
}

impl NoiseSchedule {
    /// Fails with what the config asks for and is not built.
    pub fn new(config: &ScheduleConfig) -> Result<Self, String> {
        let count = config.num_train_timesteps;
        if config.prediction_type != "epsilon" || config.rescale_betas_zero_snr {
            return Err("v-prediction or zero terminal SNR".into());
        }
        if config.beta_schedule != "scaled_linear" || !(2..=100_000).contains(&count) {
            return Err(format!("a {} noise schedule of {count} steps", config.beta_schedule));
        }
        let (first, last) = (config.beta_start.sqrt(), config.beta_end.sqrt());
        let signal = (0..count).scan(1.0, |signal: &mut f64, step| {
            let root = (first + (last - first) * step as f64 / (count - 1) as f64) as f32;
            *signal *= f64::from(1.0 - root * root);
            Some(*signal as f32)
        });
        Ok(Self { signal: signal.collect(), spacing: config.timestep_spacing, offset: config.steps_offset })
    }

    pub fn timesteps(&self) -> usize {
        self.signal.len()
    }

    /// What the clean latents and the noise are multiplied by at `timestep`.
    pub fn mixture(&self, timestep: usize) -> (f32, f32) {
        (self.signal[timestep].sqrt(), (1.0 - self.signal[timestep]).sqrt())
    }

    pub fn descent(&self, steps: usize) -> Descent {
        let count = self.timesteps();
        let timestep = |step: usize| match self.spacing {
            Spacing::Leading => (step * (count / steps) + self.offset) as f64,
            Spacing::Trailing => ((step + 1) as f64 * count as f64 / steps as f64).round_ties_even() - 1.0,
            Spacing::Linspace => (step * (count - 1)) as f64 / (steps - 1).max(1) as f64,
        };
        let sigma = |timestep: f64| {
            let signal = self.signal[(timestep as usize).min(count - 1)];
            ((1.0 - signal) / signal).sqrt()
        };
        let level = |timestep: f64| {
            let (below, above) = (sigma(timestep), sigma(timestep + 1.0));
            NoiseLevel { sigma: below + (above - below) * timestep.fract() as f32, timestep: timestep as f32 }
        };
        let levels: Vec<_> = (0..steps).rev().map(timestep).map(level).collect();
        let highest = levels[0].sigma;
        Descent { start: if self.spacing == Spacing::Leading { highest.hypot(1.0) } else { highest }, levels }
    }
}
