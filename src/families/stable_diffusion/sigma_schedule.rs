//! The sigmas that a sampler visits, as diffusers' schedulers or ComfyUI's choose them.

use super::noise_schedule::{NoiseSchedule, Spacing};
use crate::config::{Sampler, Schedule};
use crate::families::{SigmaSchedule, Timestep};

pub fn of_diffusers(noise: &NoiseSchedule, steps: usize, sampler: Sampler) -> SigmaSchedule {
    let count = noise.timesteps();
    let config = &noise.config;
    let is_euler = matches!(sampler, Sampler::Euler | Sampler::EulerAncestral);
    // DPM++ lays out one timestep more, and leaves out the lowest.
    let extra = usize::from(sampler == Sampler::DpmPlusPlus2M);
    let timestep = |step: usize| match config.timestep_spacing {
        Spacing::Leading => ((step + extra) * (count / (steps + extra)).max(1) + config.steps_offset) as f64,
        Spacing::Trailing => ((step + 1) as f64 * count as f64 / steps as f64).round_ties_even() - 1.0,
        Spacing::Linspace => {
            let exact = ((step + extra) * (count - 1)) as f64 / (steps + extra - 1).max(1) as f64;
            if is_euler { exact } else { exact.round_ties_even() }
        }
    };
    let at = |timestep: f64| {
        let below = noise.sigma(timestep as usize);
        let above = noise.sigma(timestep as usize + 1);
        Timestep { sigma: below + (above - below) * timestep.fract() as f32, timestep: timestep as f32 }
    };
    let timesteps: Vec<_> = (0..steps).rev().map(timestep).map(at).collect();
    let highest = timesteps[0].sigma;
    let is_bare = is_euler && config.timestep_spacing != Spacing::Leading;
    let mut sigmas = SigmaSchedule::through(if is_bare { highest } else { highest.hypot(1.0) }, &timesteps);
    if sampler == Sampler::Ddim {
        // It steps down by a fixed number of timesteps, and keeps its latents at unit variance.
        let lowest = if config.set_alpha_to_one { 0.0 } else { noise.sigma(0) };
        for step in &mut sigmas.steps {
            let to = (step.from.timestep as usize).checked_sub(count / steps).map_or(lowest, |to| noise.sigma(to));
            step.carry = step.to.hypot(1.0) / to.hypot(1.0);
            step.to = to;
        }
    }
    sigmas
}

pub fn of_comfyui(noise: &NoiseSchedule, steps: usize, schedule: Schedule) -> SigmaSchedule {
    const KARRAS_POWER: f64 = 7.0;
    let logs = log_sigmas(noise);
    let last = noise.timesteps() - 1;
    let log_sigma = |step: usize| {
        let share = step as f64 / (steps - 1).max(1) as f64;
        match schedule {
            Schedule::Simple => logs[last - (step as f64 * (logs.len() as f64 / steps as f64)) as usize],
            Schedule::Normal => {
                let timestep = last as f64 * (1.0 - share);
                let below = logs[timestep as usize];
                let above = logs[timestep.ceil() as usize];
                below + (above - below) * timestep.fract()
            }
            Schedule::Karras => {
                let [high, low] = [logs[last], logs[0]].map(|log| (log / KARRAS_POWER).exp());
                (high + (low - high) * share).ln() * KARRAS_POWER
            }
        }
    };
    let at = |log: f64| {
        let nearest = (0..=last).min_by(|&a, &b| (logs[a] - log).abs().total_cmp(&(logs[b] - log).abs()));
        Timestep { sigma: log.exp() as f32, timestep: nearest.unwrap_or(0) as f32 }
    };
    let timesteps: Vec<_> = (0..steps).map(log_sigma).map(at).collect();
    SigmaSchedule::through(timesteps[0].sigma.hypot(1.0), &timesteps)
}

/// Of each timestep. ComfyUI computes them in fp64, and has its own stand-in for pure noise.
fn log_sigmas(noise: &NoiseSchedule) -> Vec<f64> {
    const LEAST_SIGNAL: f64 = 4.897_345_189_085_343_5e-8;
    let config = &noise.config;
    let last = noise.timesteps() - 1;
    let first_root = config.beta_start.sqrt();
    let last_root = config.beta_end.sqrt();
    let signals = (0..=last).scan(1.0, |signal: &mut f64, step| {
        *signal *= 1.0 - (first_root + (last_root - first_root) * step as f64 / last as f64).powi(2);
        Some(*signal)
    });
    let mut signals: Vec<_> = signals.collect();
    if config.rescale_betas_zero_snr {
        let top = signals[0].sqrt();
        let bottom = signals[last].sqrt();
        signals.iter_mut().for_each(|signal| *signal = ((signal.sqrt() - bottom) * top / (top - bottom)).powi(2));
        signals[last] = LEAST_SIGNAL;
    }
    signals.into_iter().map(|signal| ((1.0 - signal) / signal).ln() / 2.0).collect()
}
