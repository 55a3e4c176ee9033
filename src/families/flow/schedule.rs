//! The sigmas that a sampler visits, as diffusers' pipelines or ComfyUI choose them.

use serde::Deserialize;

use super::shifted;
use crate::config::Schedule;
use crate::families::{SigmaSchedule, Timestep};

/// The fields of diffusers' scheduler config that decide the sigmas.
#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
pub struct FlowSchedule {
    shift: f64,
    /// UniPC's name for `shift`.
    flow_shift: Option<f64>,
    use_dynamic_shifting: bool,
    base_shift: f64,
    max_shift: f64,
    base_image_seq_len: f64,
    max_image_seq_len: f64,
    shift_terminal: Option<f64>,
    #[serde(skip)]
    levels: Levels,
    /// ComfyUI's shift and the levels in its table, where they do not follow from the rest.
    #[serde(skip)]
    comfyui: Option<(f64, f64)>,
}

/// The levels that a pipeline has its scheduler shift.
#[derive(Clone, Copy, Default)]
pub enum Levels {
    /// Even steps from 1 to 0.
    #[default]
    Even,
    /// The same, but with Flux.2's shift, which also depends on the number of steps.
    Fitted,
    /// Even steps over the scheduler's own range, and every image is shifted as one of this many `tokens`.
    SchedulersOwn { tokens: usize },
    /// Even quantiles of a logit-normal distribution. Its mean is 0 at 1024 tokens, and grows with the image.
    LogitNormal { deviation: f64 },
}

impl Default for FlowSchedule {
    fn default() -> Self {
        Self::UNSHIFTED
    }
}

impl FlowSchedule {
    pub const UNSHIFTED: Self = Self {
        shift: 1.0,
        flow_shift: None,
        use_dynamic_shifting: false,
        base_shift: 0.5,
        max_shift: 1.15,
        base_image_seq_len: 256.0,
        max_image_seq_len: 4096.0,
        shift_terminal: None,
        levels: Levels::Even,
        comfyui: None,
    };
    /// A larger image spends longer near noise.
    pub const BY_SIZE: Self = Self { use_dynamic_shifting: true, ..Self::UNSHIFTED };

    pub const QWEN_IMAGES: Self =
        Self { max_shift: 0.9, max_image_seq_len: 8192.0, shift_terminal: Some(0.02), ..Self::BY_SIZE };

    pub const KREAS: Self = Self { max_image_seq_len: 6400.0, ..Self::BY_SIZE };

    pub fn shifted_by(shift: f64) -> Self {
        Self { shift, ..Self::UNSHIFTED }
    }

    /// `None` if it follows the image's size.
    pub fn fixed_shift(&self) -> Option<f64> {
        (!self.use_dynamic_shifting).then(|| self.shift(0.0))
    }

    pub fn with(self, levels: Levels) -> Self {
        Self { levels, ..self }
    }

    pub fn in_comfyui(self, shift: f64, levels: f64) -> Self {
        Self { comfyui: Some((shift, levels)), ..self }
    }

    /// For an image of this many `tokens`.
    pub(super) fn shift(&self, tokens: f64) -> f64 {
        let along = (tokens - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len);
        let by_size = (self.base_shift + (self.max_shift - self.base_shift) * along).exp();
        if self.use_dynamic_shifting { by_size } else { self.flow_shift.unwrap_or(self.shift) }
    }

    pub fn sigmas(&self, tokens: usize, steps: usize, schedule: Option<Schedule>) -> SigmaSchedule {
        let sigma = |step: usize| match schedule {
            Some(schedule) => self.of_comfyui(step, steps, schedule),
            None => self.of_diffusers(step, steps, tokens),
        };
        let level = |sigma: f64| Timestep { sigma: sigma as f32, timestep: sigma as f32 * 1000.0 };
        let levels: Vec<_> = (0..steps).map(sigma).map(level).collect();
        SigmaSchedule { signal: |sigma| 1.0 - sigma, ..SigmaSchedule::through(1.0, &levels) }
    }

    fn of_diffusers(&self, step: usize, steps: usize, tokens: usize) -> f64 {
        const LOWEST: f64 = 1e-3;
        let (shift, stride) = match self.levels {
            Levels::LogitNormal { deviation } => {
                let logit =
                    0.5 * (tokens as f64 / 1024.0).ln() + deviation * normal_quantile(1.0 - step as f64 / steps as f64);
                return shifted((1.0 + (-logit.clamp(-7.5, 9.0)).exp()).recip(), self.shift);
            }
            Levels::Fitted if self.use_dynamic_shifting => {
                (fitted_shift(tokens as f64, steps as f64), 1.0 / steps as f64)
            }
            Levels::Even | Levels::Fitted => (self.shift(tokens as f64), 1.0 / steps as f64),
            Levels::SchedulersOwn { tokens } if self.flow_shift.is_some() => {
                (self.shift(tokens as f64), (1.0 - LOWEST) / steps as f64)
            }
            // Euler's scheduler ends at its lowest level, which a fixed shift has moved once already.
            Levels::SchedulersOwn { tokens } => {
                let lowest = if self.use_dynamic_shifting { LOWEST } else { shifted(LOWEST, self.shift) };
                (self.shift(tokens as f64), (1.0 - lowest) / (steps - 1).max(1) as f64)
            }
        };
        let sigma = |step: usize| shifted(1.0 - step as f64 * stride, shift);
        match self.shift_terminal.filter(|&last| last > 0.0 && steps > 1) {
            Some(last) => 1.0 - (1.0 - sigma(step)) * (1.0 - last) / (1.0 - sigma(steps - 1)),
            None => sigma(step),
        }
    }

    /// ComfyUI shifts every size as the largest, and picks from a table of levels.
    fn of_comfyui(&self, step: usize, steps: usize, schedule: Schedule) -> f64 {
        const KARRAS_POWER: f64 = 7.0;
        let own = (self.shift(self.max_image_seq_len), if self.use_dynamic_shifting { 10_000.0 } else { 1000.0 });
        let (shift, levels) = self.comfyui.unwrap_or(own);
        let lowest = shifted(1.0 / levels, shift);
        let share = step as f64 / (steps - 1).max(1) as f64;
        match schedule {
            Schedule::Simple => shifted(1.0 - (step as f64 * (levels / steps as f64)).floor() / levels, shift),
            Schedule::Normal => shifted(1.0 + (lowest - 1.0) * share, shift),
            Schedule::Karras => (1.0 + (lowest.powf(KARRAS_POWER.recip()) - 1.0) * share).powf(KARRAS_POWER),
        }
    }
}

/// The value under which this `share` of a standard normal distribution lies, to at most 8.
fn normal_quantile(share: f64) -> f64 {
    let closer = |guess: f64, halvings: i32| {
        let is_low = 0.5 * libm::erfc(-guess / std::f64::consts::SQRT_2) < share;
        guess + if is_low { 8.0 } else { -8.0 } * 0.5_f64.powi(halvings)
    };
    (1..50).fold(0.0, closer)
}

/// The logarithm of Flux.2's shift is a line over the tokens at 10 steps, and another at 200. A large image takes the latter.
fn fitted_shift(tokens: f64, steps: f64) -> f64 {
    let at_10 = 8.738_095_24e-5 * tokens + 1.898_333_33;
    let at_200 = 1.692_7e-4 * tokens + 0.456_666_66;
    (if tokens > 4300.0 { at_200 } else { at_200 + (at_10 - at_200) * (200.0 - steps) / 190.0 }).exp()
}
