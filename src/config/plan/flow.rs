//! How the flow families choose their timesteps, and weigh them.

use serde::Serialize;

use crate::config::options::{Options, PredictionType, TimestepSampling, Weighting};
use crate::config::tracked::{Need, When};
use crate::error::Problems;

#[derive(Clone, Copy, Serialize)]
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

impl Options {
    pub(super) fn flow(&self, problems: &mut Problems) -> FlowPlan {
        use TimestepSampling::{
            FluxShift, Krea2Shift, LogSnr, QinglongFlux, QinglongQwen, QwenShift, Shift, Sigma, Sigmoid,
        };

        let own = &self.flow_matching;
        if *own.discrete_flow_shift == 0.0 {
            problems.refuse("discrete_flow_shift", "discrete_flow_shift must be above 0. A shift of 1 is none.");
        }
        let flow = When::from(Need::FlowMatching);
        let sampled = flow.and(When::holds(self.loss.timestep_density.is_empty(), "beside timestep_density"));
        let sampling = own.timestep_sampling.read_if(&sampled);
        let sampled_by = |kinds: &[TimestepSampling]| {
            let names = Vec::from_iter(kinds.iter().map(ToString::to_string)).join(" or ");
            sampled.and(When::holds(kinds.contains(&sampling), format!("unless timestep_sampling is {names}")))
        };
        let samples_sigmas = [Weighting::LogitNormal, Weighting::Mode].contains(&own.weighting_scheme);
        let weighting = own.weighting_scheme.read_if(if samples_sigmas { sampled_by(&[Sigma]) } else { flow.clone() });
        let weighted_by = |kind: Weighting| {
            flow.and(When::holds(weighting == kind, format!("unless weighting_scheme is {kind}")))
                .and(sampled_by(&[Sigma]))
        };
        let by_logits = match sampling {
            LogSnr | QinglongFlux => sampled.clone(),
            _ => weighted_by(Weighting::LogitNormal),
        };
        FlowPlan {
            sampling,
            shift: own.discrete_flow_shift.read_if(sampled_by(&[Sigma, Shift])),
            sigmoid_scale: own.sigmoid_scale.read_if(sampled_by(&[
                Sigmoid,
                Shift,
                FluxShift,
                QwenShift,
                Krea2Shift,
                QinglongFlux,
                QinglongQwen,
            ])),
            weighting,
            logit_mean: own.logit_mean.read_if(&by_logits).0,
            logit_deviation: own.logit_std.read_if(&by_logits),
            mode_scale: own.mode_scale.read_if(weighted_by(Weighting::Mode)).0,
            prediction: own.model_prediction_type.read_if(&flow),
            guidance: self.model.guidance_scale.read_if(Need::DistilledGuidance) as f32,
        }
    }
}
