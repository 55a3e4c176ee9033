//! How the flow families choose their timesteps, and weigh them.

use crate::config::options::{Options, PredictionType, TimestepSampling, Weighting};
use crate::error::Problems;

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
            ("timestep_sampling", self.sampling != usual.flow_matching.timestep_sampling),
            ("discrete_flow_shift", ![1.0, usual.flow_matching.discrete_flow_shift].contains(&self.shift)),
            ("weighting_scheme", self.weighting != usual.flow_matching.weighting_scheme),
            ("model_prediction_type", self.prediction != usual.flow_matching.model_prediction_type),
            ("guidance_scale", self.guidance != usual.model.guidance_scale as f32),
        ]
    }
}

impl Options {
    pub(super) fn flow(&self, problems: &mut Problems) -> FlowPlan {
        if self.flow_matching.discrete_flow_shift == 0.0 {
            problems.refuse("discrete_flow_shift", "discrete_flow_shift must be above 0. A shift of 1 is none.");
        }
        let samples_sigmas = [Weighting::LogitNormal, Weighting::Mode].contains(&self.flow_matching.weighting_scheme);
        if samples_sigmas && self.flow_matching.timestep_sampling != TimestepSampling::Sigma {
            problems.warn(format!(
                "weighting_scheme {} does nothing unless timestep_sampling is sigma.",
                self.flow_matching.weighting_scheme
            ));
        }
        FlowPlan {
            sampling: self.flow_matching.timestep_sampling,
            shift: self.flow_matching.discrete_flow_shift,
            sigmoid_scale: self.flow_matching.sigmoid_scale,
            weighting: self.flow_matching.weighting_scheme,
            logit_mean: self.flow_matching.logit_mean.0,
            logit_deviation: self.flow_matching.logit_std,
            mode_scale: self.flow_matching.mode_scale.0,
            prediction: self.flow_matching.model_prediction_type,
            guidance: self.model.guidance_scale as f32,
        }
    }
}
