//! The timesteps and the loss of the flow families.

use super::definition::options;
use crate::config::setting::{Signed, choices};

choices!(TimestepSampling { Sigma = "sigma", Uniform = "uniform", Sigmoid = "sigmoid", Shift = "shift", FluxShift = "flux_shift" | "flux2_shift", QwenShift = "qwen_shift", Krea2Shift = "krea2_shift", UniformFluxShift = "uniform_flux_shift", UniformQwenShift = "uniform_qwen_shift", UniformKrea2Shift = "uniform_krea2_shift", LogSnr = "logsnr", QinglongFlux = "qinglong_flux", QinglongQwen = "qinglong_qwen", LognormBlend = "lognorm_blend", });
choices!(PredictionType { Raw = "raw", Additive = "additive", SigmaScaled = "sigma_scaled", });
choices!(Weighting { None = "none" | "uniform", SigmaSqrt = "sigma_sqrt", LogitNormal = "logit_normal", Mode = "mode", Cosmap = "cosmap", Bell = "bell", HalfBell = "half_bell", Weighted = "weighted", });

options! {
    FlowMatchingOptions;
    "Flow matching" {
        /// How each image's sigma is sampled; see docs/families.md.
        timestep_sampling: TimestepSampling = TimestepSampling::Sigma;
        /// For sigma and shift: above 1, more of the levels lie near noise.
        discrete_flow_shift: f64 = 3.0;
        /// For sigmoid, and the samplings that shift it: above 1, the levels spread from the middle.
        sigmoid_scale: f64 = 1.0;
        /// logit_normal and mode draw the sigmas for sigma; the others weigh the loss.
        weighting_scheme: Weighting = Weighting::None;
        /// For logit_normal, logsnr and qinglong_flux.
        logit_mean: Signed = Signed(0.0);
        /// For logit_normal, logsnr and qinglong_flux.
        logit_std: f64 = 1.0;
        /// For mode.
        mode_scale: Signed = Signed(1.29);
        /// Draw again when a sigma lies outside `min_timestep` and `max_timestep`, instead of squeezing all between them.
        preserve_distribution_shape: bool = false;
        /// What is done to the prediction before the loss. Flux was trained with raw.
        model_prediction_type: PredictionType = PredictionType::Raw;
    }
}
