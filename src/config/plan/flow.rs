//! Flow-matching models: Flux's separate files and its T5, and how noise levels are drawn and weighed.

use std::path::PathBuf;

use crate::config::options::Options;
use crate::config::setting::{Setting, choices};
use crate::error::Problems;

choices!(TimestepSampling { Sigma = "sigma", Uniform = "uniform", Sigmoid = "sigmoid", Shift = "shift", FluxShift = "flux_shift", });
choices!(PredictionType { Raw = "raw", Additive = "additive", SigmaScaled = "sigma_scaled", });
choices!(Weighting { None = "none" | "uniform", SigmaSqrt = "sigma_sqrt", LogitNormal = "logit_normal", Mode = "mode", Cosmap = "cosmap", });

#[derive(Clone, Default)]
pub struct FluxPlan {
    pub ae: Option<PathBuf>,
    pub clip: Option<PathBuf>,
    pub t5: Option<PathBuf>,
    pub t5_tokens: Option<usize>,
    pub masks_padding: bool,
}

impl FluxPlan {
    pub fn names_a_part(&self) -> bool {
        [&self.ae, &self.clip, &self.t5].iter().any(|part| part.is_some())
    }
}

#[derive(Clone, Copy)]
pub struct FlowPlan {
    pub sampling: TimestepSampling,
    pub shift: f64,
    pub sigmoid_scale: f64,
    pub weighting: Weighting,
    pub logit_mean: f64,
    pub logit_deviation: f64,
    pub mode_scale: f64,
    pub prediction: PredictionType,
    pub guidance: f32,
}

impl FlowPlan {
    /// The options that only a flow model reads, each with whether it is set.
    pub fn options(&self) -> [(&'static str, bool); 5] {
        let usual = Options::default();
        [
            ("timestep_sampling", self.sampling != usual.timestep_sampling),
            ("discrete_flow_shift", ![1.0, usual.discrete_flow_shift].contains(&self.shift)),
            ("weighting_scheme", self.weighting != usual.weighting_scheme),
            ("model_prediction_type", self.prediction != usual.model_prediction_type),
            ("guidance_scale", self.guidance != usual.guidance_scale as f32),
        ]
    }
}

impl Options {
    pub(super) fn flux(&self, problems: &mut Problems) -> FluxPlan {
        if self.ae.is_some() && self.vae.is_some() && self.ae != self.vae {
            problems.add("ae and vae both give the VAE. Remove one of them.");
        }
        FluxPlan {
            ae: self.ae.clone(),
            clip: self.clip_l.clone(),
            t5: self.t5xxl.clone(),
            t5_tokens: self.t5xxl_max_token_length.map(|length| length.0),
            masks_padding: self.apply_t5_attn_mask,
        }
    }

    pub(super) fn flow(&self, problems: &mut Problems) -> FlowPlan {
        if self.discrete_flow_shift == 0.0 {
            problems.add("discrete_flow_shift must be above 0. A shift of 1 is none.");
        }
        let draws_levels = [Weighting::LogitNormal, Weighting::Mode].contains(&self.weighting_scheme);
        if draws_levels && self.timestep_sampling != TimestepSampling::Sigma {
            problems.warn(format!(
                "weighting_scheme {} does nothing unless timestep_sampling is sigma.",
                self.weighting_scheme
            ));
        }
        FlowPlan {
            sampling: self.timestep_sampling,
            shift: self.discrete_flow_shift,
            sigmoid_scale: self.sigmoid_scale,
            weighting: self.weighting_scheme,
            logit_mean: self.logit_mean.0,
            logit_deviation: self.logit_std,
            mode_scale: self.mode_scale.0,
            prediction: self.model_prediction_type,
            guidance: self.guidance_scale as f32,
        }
    }
}
