//! The base model, how it reads text, and the loss that it is trained with.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rand::Rng;

use super::FlowPlan;
use crate::config::options::{AdapterLayout, HuberSchedule, LossType, Options, PartOption};
use crate::error::Problems;

/// Tokens that a text encoder reads at once, without its start and end marks.
const CHUNK_TOKENS: u64 = 75;

#[derive(Clone, Default)]
pub struct ModelPlan {
    pub path: PathBuf,
    /// Those that replace a component, or that a single file lacks.
    pub parts: BTreeMap<PartOption, PathBuf>,
    pub predicts_velocity: bool,
    pub zero_terminal_snr: bool,
    /// Chunks of text after the first.
    pub more_chunks: usize,
    /// Last layers of the text encoder that are left out, where the family allows it.
    pub skipped_layers: usize,
    /// The tokens that T5 or a language model reads.
    pub text_length: Option<usize>,
    pub masks_t5_padding: bool,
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
    pub fn sample(self, generator: &mut impl Rng) -> f32 {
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
    pub huber_delta: f32,
    pub huber_scale: f32,
    pub huber_schedule: HuberSchedule,
    pub min_snr_gamma: Option<f32>,
    pub debiased: bool,
    pub like_noise_prediction: bool,
    pub like_velocity: f32,
    pub flow: FlowPlan,
}

impl LossPlan {
    /// The weight and the Huber delta that give this kind of loss, `share` of the way through the timesteps.
    pub fn shape(&self, share: f32, noise_to_signal: f32) -> [f32; 2] {
        let huber_delta = match self.huber_schedule {
            HuberSchedule::Constant => self.huber_delta * self.huber_scale,
            HuberSchedule::Exponential => self.huber_scale * self.huber_delta.powf(share),
            HuberSchedule::Snr => (1.0 - self.huber_delta) / (1.0 + noise_to_signal).powi(2) + self.huber_delta,
        };
        match self.kind {
            LossType::L2 | LossType::SmoothL1 => [1.0, huber_delta],
            LossType::Huber => [huber_delta, huber_delta],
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
        let timestep = self.timesteps.start + (share * self.timesteps.len() as f32) as usize;
        let none = Strength(0.0, false);
        Self { offset: none, multires: None, perturbation: none, timesteps: timestep..timestep + 1, ..self.clone() }
    }
}

impl Options {
    pub fn model(&self, path: PathBuf, problems: &mut Problems) -> ModelPlan {
        let chunks = (self.model.max_token_length / CHUNK_TOKENS).clamp(1, 8);
        if ![0, chunks * CHUNK_TOKENS].contains(&self.model.max_token_length) {
            problems.warn(format!(
                "max_token_length is {}, and is taken as {}, a multiple of 75.",
                self.model.max_token_length,
                chunks * CHUNK_TOKENS
            ));
        }
        if self.model.ae.is_some() && self.model.vae.is_some() && self.model.ae != self.model.vae {
            problems.refuse("ae", "ae and vae both give the VAE. Remove one of them.");
        }
        let parts = [
            (PartOption::Vae, &self.model.vae),
            (PartOption::Ae, &self.model.ae),
            (PartOption::ClipL, &self.model.clip_l),
            (PartOption::T5xxl, &self.model.t5xxl),
            (PartOption::TextEncoder, &self.model.text_encoder),
            (PartOption::Tokenizer, &self.model.tokenizer),
        ];
        ModelPlan {
            path,
            parts: parts.into_iter().filter_map(|(option, path)| Some((option, path.clone()?))).collect(),
            predicts_velocity: self.model.v_parameterization,
            zero_terminal_snr: self.model.zero_terminal_snr,
            more_chunks: chunks as usize - 1,
            skipped_layers: self.model.clip_skip.map_or(0, |skip| skip.0 - 1),
            text_length: self.model.t5xxl_max_token_length.map(|length| length.0),
            masks_t5_padding: self.model.apply_t5_attn_mask,
            splits_layers: self.output.adapter_layout == Some(AdapterLayout::Diffusers)
                || self.adapter.lora_layers.is_some(),
        }
    }

    pub(super) fn loss(&self, problems: &mut Problems) -> LossPlan {
        let first = self.loss.min_timestep as usize;
        let end = self.loss.max_timestep.map_or(1000, |end| end.0);
        if first >= end {
            problems.refuse("min_timestep", format!("min_timestep ({first}) must be under max_timestep ({end})."));
        }
        if self.loss.adaptive_noise_scale.0 != 0.0 && self.loss.noise_offset == 0.0 {
            problems.warn("adaptive_noise_scale does nothing without noise_offset, as in kohya.");
        }
        LossPlan {
            offset: Strength(self.loss.noise_offset as f32, self.loss.noise_offset_random_strength),
            adaptive_offset: self.loss.adaptive_noise_scale.0 as f32,
            multires: self
                .loss
                .multires_noise_iterations
                .map(|levels| (levels.0, self.loss.multires_noise_discount as f32)),
            perturbation: Strength(self.loss.ip_noise_gamma as f32, self.loss.ip_noise_gamma_random_strength),
            timesteps: first..end,
            kind: self.loss.loss_type,
            huber_delta: self.loss.huber_c as f32,
            huber_scale: self.loss.huber_scale as f32,
            huber_schedule: self.loss.huber_schedule,
            min_snr_gamma: (self.loss.min_snr_gamma > 0.0).then_some(self.loss.min_snr_gamma as f32),
            debiased: self.loss.debiased_estimation_loss,
            like_noise_prediction: self.loss.scale_v_pred_loss_like_noise_pred,
            like_velocity: self.loss.v_pred_like_loss as f32,
            flow: self.flow(problems),
        }
    }
}
