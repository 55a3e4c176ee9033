//! Stable Diffusion's discrete noise schedule, in diffusers' fp32 arithmetic.

use serde::Deserialize;

use crate::config::ModelPlan;

const VELOCITY: &str = "v_prediction";

/// The fields of a diffusers scheduler config that decide the sigmas. The defaults are SDXL's.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct ScheduleConfig {
    num_train_timesteps: usize,
    pub beta_start: f64,
    pub beta_end: f64,
    beta_schedule: String,
    pub timestep_spacing: Spacing,
    pub steps_offset: usize,
    prediction_type: String,
    pub rescale_betas_zero_snr: bool,
    /// DDIM ends at no noise, and not at the first timestep's.
    #[serde(default = "ddims_own_default")]
    pub set_alpha_to_one: bool,
}

fn ddims_own_default() -> bool {
    true
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spacing {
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
            set_alpha_to_one: false,
        }
    }
}

impl ScheduleConfig {
    /// For a single file, which marks these two with empty tensors.
    pub fn marked(predicts_velocity: bool, rescale_betas_zero_snr: bool) -> Self {
        let usual = Self { rescale_betas_zero_snr, ..Self::default() };
        if predicts_velocity { Self { prediction_type: VELOCITY.into(), ..usual } } else { usual }
    }

    /// Switches on what either the checkpoint or the options ask for, and warns where they disagree.
    pub fn reconcile(&mut self, plan: &ModelPlan) -> Vec<String> {
        let both = [
            ("v_parameterization", self.prediction_type == VELOCITY, plan.predicts_velocity),
            ("zero_terminal_snr", self.rescale_betas_zero_snr, plan.zero_terminal_snr),
        ];
        if plan.predicts_velocity {
            self.prediction_type = VELOCITY.into();
        }
        self.rescale_betas_zero_snr |= plan.zero_terminal_snr;
        let warning = |(option, marked, _): (&str, bool, bool)| match marked {
            true => format!("The model is marked for {option}, so that is on, though the config does not set it."),
            false => format!(
                "{option} is set, but the model is not marked for it. If the model was not trained so, the adapter will be useless."
            ),
        };
        both.into_iter().filter(|(_, marked, asked)| marked != asked).map(warning).collect()
    }
}

#[derive(Clone)]
pub struct NoiseSchedule {
    /// At each timestep, the share of a noisy latent's variance that is signal.
    signal: Vec<f32>,
    /// The same before any rescaling to zero terminal SNR. kohya weighs timesteps by this.
    usual_signal: Vec<f32>,
    pub predicts_velocity: bool,
    pub config: ScheduleConfig,
}

impl NoiseSchedule {
    /// Fails with what the config asks for and is not built.
    pub fn new(config: &ScheduleConfig) -> Result<Self, String> {
        let count = config.num_train_timesteps;
        if !["epsilon", VELOCITY].contains(&config.prediction_type.as_str()) {
            return Err(format!("{} prediction", config.prediction_type));
        }
        if config.beta_schedule != "scaled_linear" || !(2..=100_000).contains(&count) {
            return Err(format!("a {} noise schedule of {count} steps", config.beta_schedule));
        }
        let first = config.beta_start.sqrt();
        let last = config.beta_end.sqrt();
        let signal = (0..count).scan(1.0, |signal: &mut f64, step| {
            let root = (first + (last - first) * step as f64 / (count - 1) as f64) as f32;
            *signal *= f64::from(1.0 - root * root);
            Some(*signal as f32)
        });
        let usual_signal: Vec<f32> = signal.collect();
        let top = usual_signal[0].sqrt();
        let bottom = usual_signal[count - 1].sqrt();
        let rescale = |&signal: &f32| {
            if config.rescale_betas_zero_snr {
                ((signal.sqrt() - bottom) * top / (top - bottom)).powi(2)
            } else {
                signal
            }
        };
        Ok(Self {
            signal: usual_signal.iter().map(rescale).collect(),
            usual_signal,
            predicts_velocity: config.prediction_type == VELOCITY,
            config: config.clone(),
        })
    }

    pub fn timesteps(&self) -> usize {
        self.signal.len()
    }

    /// What the clean latents and the noise are multiplied by at `timestep`.
    pub fn mixture(&self, timestep: usize) -> (f32, f32) {
        (self.signal[timestep].sqrt(), (1.0 - self.signal[timestep]).sqrt())
    }

    pub fn signal_to_noise(&self, timestep: usize) -> f32 {
        self.usual_signal[timestep] / (1.0 - self.usual_signal[timestep])
    }

    /// Pure noise would have an infinite level, so diffusers stops a little short of it.
    pub fn sigma(&self, timestep: usize) -> f32 {
        let signal = self.signal[timestep.min(self.timesteps() - 1)].max(2.0_f32.powi(-24));
        ((1.0 - signal) / signal).sqrt()
    }
}
