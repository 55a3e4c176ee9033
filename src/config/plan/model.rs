//! The base model, how it reads text, and the loss that it is trained with.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rand::Rng;
use serde::Serialize;

use super::FlowPlan;
use crate::config::options::{AdapterLayout, HuberSchedule, LossType, Options, PartOption, TimestepBias};
use crate::config::tracked::{Need, When};
use crate::error::Problems;

/// Tokens that a text encoder reads at once, without its start and end marks.
pub const CHUNK_TOKENS: usize = 75;

#[derive(Clone, Default)]
pub struct ModelPlan {
    pub path: PathBuf,
    /// Those that replace a component, or that a single file lacks.
    pub parts: BTreeMap<PartOption, PathBuf>,
    pub predicts_velocity: bool,
    pub zero_terminal_snr: bool,
    /// Chunks of text after the first.
    pub more_chunks: usize,
    /// No option sets that, so the captions may.
    pub fits_chunks: bool,
    /// Last layers of the text encoder that are left out, where the family allows it.
    pub skipped_layers: usize,
    /// The tokens that T5 or a language model reads.
    pub text_length: Option<usize>,
    pub masks_t5_padding: bool,
    pub weighs_captions: bool,
    /// Where a single file holds q, k and v as one layer, each gets an adapter of its own.
    pub splits_layers: bool,
    pub distilled: Option<bool>,
    /// Adapters that are part of the base model, each with its strength.
    pub base_weights: Vec<(PathBuf, f32)>,
    /// `None` unless the model is to train.
    pub assistant: Option<Assistant>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Assistant {
    /// The published one, if the model needs it.
    Usual,
    None,
    File(PathBuf),
}

impl<P: AsRef<Path>> From<P> for ModelPlan {
    fn from(path: P) -> Self {
        Self { path: path.as_ref().to_owned(), ..Self::default() }
    }
}

/// A strength, and whether each sample draws its own, from 0 up to that.
#[derive(Clone, Copy, Serialize)]
pub struct Strength(pub f32, pub bool);

impl Strength {
    pub fn sample(self, generator: &mut impl Rng) -> f32 {
        if self.1 { self.0 * generator.random::<f32>() } else { self.0 }
    }
}

/// Its fields' names are hashed into the best checkpoint.
#[derive(Clone, Serialize)]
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
    #[serde(skip)]
    pub bias: Option<TimestepBias>,
    /// Unless it is empty, how likely each stretch of the timesteps is.
    #[serde(skip)]
    pub density: Vec<f64>,
    /// A sigma outside `timesteps` is drawn again.
    #[serde(skip)]
    pub keeps_shape: bool,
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

    /// The same loss with plain noise, at the one timestep that lies `share` of the way through those that train.
    pub fn at(&self, share: f32) -> Self {
        let timestep = self.timesteps.start + (share * self.timesteps.len() as f32) as usize;
        let none = Strength(0.0, false);
        Self {
            offset: none,
            multires: None,
            perturbation: none,
            timesteps: timestep..timestep + 1,
            keeps_shape: false,
            ..self.clone()
        }
    }
}

impl Options {
    pub fn model(&self, path: PathBuf, problems: &mut Problems) -> ModelPlan {
        let tokens = self.model.max_token_length.read_if(Need::ClipChunks).map(|tokens| tokens.0);
        let chunks = tokens.map_or(1, |tokens| (tokens / CHUNK_TOKENS).clamp(1, 8));
        if let Some(tokens) = tokens.filter(|&tokens| tokens != chunks * CHUNK_TOKENS) {
            let taken = chunks * CHUNK_TOKENS;
            problems.warn(format!("max_token_length is {tokens}, and is taken as {taken}, a multiple of 75."));
        }
        if self.model.ae.is_some() && self.model.vae.is_some() && *self.model.ae != *self.model.vae {
            problems.refuse("ae", "ae and vae both give the VAE. Remove one of them.");
        }
        let parts = [
            (PartOption::Vae, &self.model.vae),
            (PartOption::Ae, &self.model.ae),
            (PartOption::ClipL, &self.model.clip_l),
            (PartOption::ClipG, &self.model.clip_g),
            (PartOption::T5xxl, &self.model.t5xxl),
            (PartOption::TextEncoder, &self.model.text_encoder),
            (PartOption::Tokenizer, &self.model.tokenizer),
            (PartOption::UnconditionalDit, &self.model.unconditional_dit),
        ];
        ModelPlan {
            path,
            parts: parts.into_iter().filter_map(|(option, path)| Some((option, path.read()?))).collect(),
            predicts_velocity: self.model.v_parameterization.read_if(Need::NoiseSchedule),
            zero_terminal_snr: self.model.zero_terminal_snr.read_if(Need::NoiseSchedule),
            more_chunks: chunks - 1,
            fits_chunks: tokens.is_none(),
            skipped_layers: self.model.clip_skip.read_if(Need::ClipSkip).map_or(0, |skip| skip.0 - 1),
            text_length: self.model.t5xxl_max_token_length.read_if(Need::TextLength).map(|length| length.0),
            masks_t5_padding: self.model.apply_t5_attn_mask.read_if(Need::T5Mask),
            splits_layers: *self.output.adapter_layout == Some(AdapterLayout::Diffusers)
                || self.adapter.lora_layers.is_some()
                || !self.adapter.include_layers.is_empty(),
            weighs_captions: self.captions.weighted_captions.read_if(When::from(Need::ClipChunks).and(Need::Brackets)),
            distilled: self.model.distilled.read_if(Need::Distillable),
            base_weights: self.base_weights(problems),
            assistant: None,
        }
    }

    fn base_weights(&self, problems: &mut Problems) -> Vec<(PathBuf, f32)> {
        let files = self.model.base_weights.read();
        let strengths =
            self.model.base_weights_multiplier.read_if(When::holds(!files.is_empty(), "without base_weights"));
        if !files.is_empty() && strengths.len() > files.len() {
            let why = "base_weights_multiplier has more values than base_weights has files. Give one for each.";
            problems.refuse("base_weights_multiplier", why);
        }
        let strengths = strengths.into_iter().map(|strength| strength.0 as f32).chain(std::iter::repeat(1.0));
        files.into_iter().zip(strengths).collect()
    }

    pub(super) fn assistant(&self) -> Assistant {
        match self.model.assistant_lora.read() {
            None => Assistant::Usual,
            Some(word) if word.as_os_str().eq_ignore_ascii_case("none") => Assistant::None,
            Some(file) => Assistant::File(file),
        }
    }

    pub(super) fn part_mut(&mut self, option: PartOption) -> &mut Option<PathBuf> {
        match option {
            PartOption::Vae => self.model.vae.value_mut(),
            PartOption::Ae => self.model.ae.value_mut(),
            PartOption::ClipL => self.model.clip_l.value_mut(),
            PartOption::ClipG => self.model.clip_g.value_mut(),
            PartOption::T5xxl => self.model.t5xxl.value_mut(),
            PartOption::TextEncoder => self.model.text_encoder.value_mut(),
            PartOption::Tokenizer => self.model.tokenizer.value_mut(),
            PartOption::UnconditionalDit => self.model.unconditional_dit.value_mut(),
        }
    }

    pub(super) fn loss(&self, problems: &mut Problems) -> LossPlan {
        let first = self.loss.min_timestep.read() as usize;
        let end = self.loss.max_timestep.read().map_or(1000, |end| end.0);
        if first >= end {
            problems.refuse("min_timestep", format!("min_timestep ({first}) must be under max_timestep ({end})."));
        }
        let noised = When::from(Need::NoiseSchedule);
        let offset = noised.and(When::holds(*self.loss.noise_offset > 0.0, "without noise_offset"));
        let multires = self.loss.multires_noise_iterations.is_some();
        let multires = noised.and(When::holds(multires, "without multires_noise_iterations"));
        let perturbed = When::holds(*self.loss.ip_noise_gamma > 0.0, "without ip_noise_gamma");
        let is_huber = [LossType::Huber, LossType::SmoothL1].contains(&self.loss.loss_type);
        let huber = When::holds(is_huber, "unless loss_type is huber or smooth_l1");
        let scaled =
            huber.and(When::holds(*self.loss.huber_schedule != HuberSchedule::Snr, "under huber_schedule = \"snr\""));
        let discount = self.loss.multires_noise_discount.read_if(multires) as f32;
        let gamma = self.loss.min_snr_gamma.read_if(&noised) as f32;
        let density = self.loss.timestep_density.read();
        if !density.is_empty() && density.iter().sum::<f64>() == 0.0 {
            problems.refuse("timestep_density", "timestep_density is all zero. Raise one of its numbers.");
        }
        let limited = When::from(Need::FlowMatching)
            .and(When::holds(first > 0 || end < 1000, "without min_timestep or max_timestep"));
        LossPlan {
            density,
            bias: Some(self.loss.timestep_bias.read()).filter(|&bias| bias != TimestepBias::Balanced),
            keeps_shape: self.flow_matching.preserve_distribution_shape.read_if(limited),
            offset: Strength(
                self.loss.noise_offset.read_if(&noised) as f32,
                self.loss.noise_offset_random_strength.read_if(&offset),
            ),
            adaptive_offset: self.loss.adaptive_noise_scale.read_if(&offset).0 as f32,
            multires: self.loss.multires_noise_iterations.read_if(&noised).map(|levels| (levels.0, discount)),
            perturbation: Strength(
                self.loss.ip_noise_gamma.read() as f32,
                self.loss.ip_noise_gamma_random_strength.read_if(perturbed),
            ),
            timesteps: first..end,
            kind: self.loss.loss_type.read(),
            huber_delta: self.loss.huber_c.read_if(&huber) as f32,
            huber_scale: self.loss.huber_scale.read_if(scaled) as f32,
            huber_schedule: self.loss.huber_schedule.read_if(&huber),
            min_snr_gamma: (gamma > 0.0).then_some(gamma),
            debiased: self.loss.debiased_estimation_loss.read_if(&noised),
            like_noise_prediction: self.loss.scale_v_pred_loss_like_noise_pred.read_if(&noised),
            like_velocity: self.loss.v_pred_like_loss.read_if(&noised) as f32,
            flow: self.flow(problems),
        }
    }
}
