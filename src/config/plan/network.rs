//! The adapter, and the rate of each part.

use crate::config::arguments::Arguments;
use crate::config::options::{NetworkModule, Options};
use crate::config::setting::Count;
use crate::error::Problems;

/// A part of a model that has a rate of its own.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    Denoiser,
    TextEncoder(usize),
}

#[derive(Clone)]
pub struct NetworkPlan {
    /// As kohya names it.
    pub module: String,
    pub rank: usize,
    pub alpha: f32,
    /// A DyLoRA's unit of rank.
    pub dynamic_unit: Option<usize>,
    pub max_norm: Option<f32>,
    denoiser_rate: f64,
    /// Never empty. The last serves any later encoders too.
    encoder_rates: Vec<f64>,
}

impl NetworkPlan {
    /// The ranks that train are the multiples of this.
    pub fn unit(&self) -> usize {
        self.dynamic_unit.unwrap_or(self.rank)
    }

    /// Zero for a part that gets no adapter.
    pub fn rate(&self, part: Part) -> f64 {
        match part {
            Part::Denoiser => self.denoiser_rate,
            Part::TextEncoder(index) => self.encoder_rates[index.min(self.encoder_rates.len() - 1)],
        }
    }

    /// The rate that the metrics show: the denoiser's, if it trains.
    pub fn main_rate(&self) -> f64 {
        [self.denoiser_rate].iter().chain(&self.encoder_rates).copied().find(|&rate| rate > 0.0).unwrap_or(0.0)
    }
}

impl Options {
    pub(super) fn network(&self, problems: &mut Problems) -> NetworkPlan {
        if self.network_module.is_none() && self.network_dim.is_none() {
            problems.add("Without network_module this asks for a full fine-tune, which lorakiln does not do. Set network_module = \"networks.lora\".");
        }
        let (module, rank) =
            (self.network_module.unwrap_or(NetworkModule::Lora), self.network_dim.map_or(4, |rank| rank.0));
        let mut arguments = Arguments::new("network_args", &self.network_args, problems);
        let dynamic_unit =
            (module == NetworkModule::Dylora).then(|| arguments.take::<Count>("unit").map_or(1, |unit| unit.0));
        arguments.finish(module, &["conv_dim", "conv_alpha", "rank_dropout", "module_dropout", "dropout"]);
        if let Some(unit) = dynamic_unit.filter(|&unit| !rank.is_multiple_of(unit)) {
            problems.add(format!(
                "network_dim ({rank}) must be a multiple of the unit in network_args ({unit}). Change one of them."
            ));
        }

        if self.text_encoder_lr.len() > 2 {
            problems.add("text_encoder_lr lists more rates than there are text encoders. Give one or two.");
        }
        let shared_rate = self.text_encoder_lr.is_empty().then_some(self.learning_rate);
        let encoder_rates = self.text_encoder_lr.iter().copied().chain(shared_rate);
        let plan = NetworkPlan {
            module: module.to_string(),
            rank,
            alpha: if self.network_alpha == 0.0 { rank as f32 } else { self.network_alpha as f32 },
            dynamic_unit,
            max_norm: (self.scale_weight_norms > 0.0).then_some(self.scale_weight_norms as f32),
            denoiser_rate: if self.network_train_text_encoder_only {
                0.0
            } else {
                self.unet_lr.unwrap_or(self.learning_rate)
            },
            encoder_rates: if self.network_train_unet_only { vec![0.0] } else { encoder_rates.collect() },
        };
        if plan.main_rate() == 0.0 {
            problems.add("Nothing would train: every part has a rate of 0 or is left out. Check learning_rate and the network_train_*_only options.");
        }
        plan
    }
}
