//! The base model, how it reads text, and the loss that it is trained with.

use std::ops::Range;
use std::path::{Path, PathBuf};

use rand::Rng;

use super::{FlowPlan, FluxPlan};
use crate::config::options::{AdapterLayout, Options};
use crate::config::setting::{Setting, choices};
use crate::error::Problems;

choices!(LossType { L2 = "l2", L1 = "l1", Huber = "huber", SmoothL1 = "smooth_l1", });
choices!(KneeSchedule { Snr = "snr", Exponential = "exponential", Constant = "constant", });

/// Tokens that a text encoder reads at once, without its start and end marks.
const CHUNK_TOKENS: u64 = 75;

#[derive(Clone, Default)]
pub struct ModelPlan {
    pub path: PathBuf,
    pub vae: Option<PathBuf>,
    /// A language model's folder, and its tokenizer's.
    pub text_encoder: Option<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    pub predicts_velocity: bool,
    pub zero_terminal_snr: bool,
    /// Chunks of text after the first.
    pub more_chunks: usize,
    /// Last layers of the text encoder that are left out, where the family allows it.
    pub skipped_layers: usize,
    pub flux: FluxPlan,
    /// Where a single file holds q, k and v as one layer, each gets an adapter of its own.
    pub splits_layers: bool,
}

impl<P: AsRef<Path>> From<P> for ModelPlan {
    fn from(path: P) -> Self {
        Self { path: path.as_ref().to_owned(), ..Self::default() }
    }
}

/// A strength, and whether each sample draws its own, from 0 up to that.
#[derive(Clone, Copy)]
pub struct Strength(pub f32, pub bool);

impl Strength {
    pub fn draw(self, generator: &mut impl Rng) -> f32 {
        if self.1 { self.0 * generator.random::<f32>() } else { self.0 }
    }
}

#[derive(Clone)]
pub struct LossPlan {
    pub offset: Strength,
    pub adaptive_offset: f32,
    /// Levels of coarser noise, and how much weaker each is than the last.
    pub multires: Option<(usize, f32)>,
    pub perturbation: Strength,
    pub timesteps: Range<usize>,
    pub kind: LossType,
    pub knee: f32,
    pub knee_scale: f32,
    pub knee_schedule: KneeSchedule,
    pub min_snr_gamma: Option<f32>,
    pub debiased: bool,
    pub like_noise_prediction: bool,
    pub like_velocity: f32,
    pub flow: FlowPlan,
}

impl LossPlan {
    /// The weight and the knee that give this kind of loss, `share` of the way through the timesteps.
    pub fn shape(&self, share: f32, noise_to_signal: f32) -> [f32; 2] {
        let knee = match self.knee_schedule {
            KneeSchedule::Constant => self.knee * self.knee_scale,
            KneeSchedule::Exponential => self.knee_scale * self.knee.powf(share),
            KneeSchedule::Snr => (1.0 - self.knee) / (1.0 + noise_to_signal).powi(2) + self.knee,
        };
        match self.kind {
            LossType::L2 | LossType::SmoothL1 => [1.0, knee],
            LossType::Huber => [knee, knee],
            LossType::L1 => [0.5, 0.0],
        }
    }

    /// The options that a flow model does not read, as in kohya, each with whether it is set.
    pub fn diffusion_options(&self) -> [(&'static str, bool); 6] {
        [
            ("noise_offset", self.offset.0 > 0.0),
            ("multires_noise_iterations", self.multires.is_some()),
            ("min_snr_gamma", self.min_snr_gamma.is_some()),
            ("debiased_estimation_loss", self.debiased),
            ("scale_v_pred_loss_like_noise_pred", self.like_noise_prediction),
            ("v_pred_like_loss", self.like_velocity > 0.0),
        ]
    }

    /// The same loss with plain noise, at the one timestep that lies `share` of the way through those that train.
    pub fn at(&self, share: f32) -> Self {
        let (timestep, none) =
            (self.timesteps.start + (share * self.timesteps.len() as f32) as usize, Strength(0.0, false));
        Self { offset: none, multires: None, perturbation: none, timesteps: timestep..timestep + 1, ..self.clone() }
    }
}

impl Options {
    pub fn model(&self, path: PathBuf, problems: &mut Problems) -> ModelPlan {
        let chunks = (self.max_token_length / CHUNK_TOKENS).clamp(1, 8);
        if ![0, chunks * CHUNK_TOKENS].contains(&self.max_token_length) {
            problems.warn(format!(
                "max_token_length is {}, and is taken as {}, a multiple of 75.",
                self.max_token_length,
                chunks * CHUNK_TOKENS
            ));
        }
        ModelPlan {
            path,
            vae: self.vae.clone(),
            text_encoder: self.text_encoder.clone(),
            tokenizer: self.tokenizer.clone(),
            predicts_velocity: self.v_parameterization,
            zero_terminal_snr: self.zero_terminal_snr,
            more_chunks: chunks as usize - 1,
            skipped_layers: self.clip_skip.map_or(0, |skip| skip.0 - 1),
            flux: self.flux(problems),
            splits_layers: self.adapter_layout == Some(AdapterLayout::Diffusers) || self.lora_layers.is_some(),
        }
    }

    pub(super) fn loss(&self, problems: &mut Problems) -> LossPlan {
        let (first, end) = (self.min_timestep as usize, self.max_timestep.map_or(1000, |end| end.0));
        if first >= end {
            problems.add(format!("min_timestep ({first}) must be under max_timestep ({end})."));
        }
        if self.adaptive_noise_scale.0 != 0.0 && self.noise_offset == 0.0 {
            problems.warn("adaptive_noise_scale does nothing without noise_offset, as in kohya.");
        }
        LossPlan {
            offset: Strength(self.noise_offset as f32, self.noise_offset_random_strength),
            adaptive_offset: self.adaptive_noise_scale.0 as f32,
            multires: self.multires_noise_iterations.map(|levels| (levels.0, self.multires_noise_discount as f32)),
            perturbation: Strength(self.ip_noise_gamma as f32, self.ip_noise_gamma_random_strength),
            timesteps: first..end,
            kind: self.loss_type,
            knee: self.huber_c as f32,
            knee_scale: self.huber_scale as f32,
            knee_schedule: self.huber_schedule,
            min_snr_gamma: (self.min_snr_gamma > 0.0).then_some(self.min_snr_gamma as f32),
            debiased: self.debiased_estimation_loss,
            like_noise_prediction: self.scale_v_pred_loss_like_noise_pred,
            like_velocity: self.v_pred_like_loss as f32,
            flow: self.flow(problems),
        }
    }
}
