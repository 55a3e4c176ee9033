//! The learning rate of each part, and those that cannot have been meant.

use super::{Adafactor, Method, NetworkPlan, OptimizerPlan, Part};
use crate::config::arguments;
use crate::config::options::{OptimizerKind, Options};
use crate::config::tracked::{Need, When};
use crate::error::Problems;

/// Adam and its like move each value by about the learning rate in a step, so more than this wipes out an adapter.
const MOST_FOR_ADAM: f64 = 0.1;
/// Prodigy multiplies the rate that it finds by the learning rate. Under this, its estimate hardly leaves its start.
const LEAST_FOR_PRODIGY: f64 = 0.01;

impl Options {
    /// That of every part which has none of its own. It does not count as read.
    pub(super) fn learning_rate(&self) -> f64 {
        self.optimizer.learning_rate.unwrap_or(match () {
            () if self.optimizer.optimizer_type.0.finds_its_lr() => 1.0,
            () if self.optimizer.unet_lr.is_some() => 2e-6,
            () if self.trains_controlnet() || self.is_full() => 5e-6,
            () => 1e-4,
        })
    }

    /// Adafactor with relative steps finds its own.
    fn takes_lrs(&self) -> When {
        let is_off = |(name, value): (&str, &str)| name == "relative_step" && value.eq_ignore_ascii_case("false");
        let is_relative = self.optimizer.optimizer_type.0 == OptimizerKind::Adafactor
            && !arguments::pairs(&self.optimizer.optimizer_args).any(is_off);
        When::holds(!is_relative, "for Adafactor, unless optimizer_args has relative_step=False")
    }

    fn shared_lr(&self, when: &When, is_used: bool) -> f64 {
        let shared = When::holds(is_used, "since each part that trains has its own, in unet_lr or text_encoder_lr");
        self.optimizer.learning_rate.read_if(self.takes_lrs().and(shared).and(when));
        self.learning_rate()
    }

    /// Zero if it does not train.
    pub(super) fn denoiser_lr(&self) -> f64 {
        let trains = !self.adapter.network_train_text_encoder_only.read();
        let when = When::holds(trains, "since network_train_text_encoder_only is set");
        let own = self.optimizer.unet_lr.read_if(self.takes_lrs().and(&when));
        let shared = self.shared_lr(&when, own.is_none());
        if trains { own.unwrap_or(shared) } else { 0.0 }
    }

    /// Never empty.
    pub(super) fn text_encoder_lrs(&self, when: &When) -> Vec<f64> {
        let own = self.optimizer.text_encoder_lr.read_if(self.takes_lrs().and(when));
        let is_open = When::holds(self.is_full(), "but in a full fine-tune. Set text_encoder_lr")
            .and(When::holds(own.is_empty(), "beside text_encoder_lr"));
        let adapter = &self.adapter;
        let kohyas = [&adapter.learning_rate_te, &adapter.learning_rate_te1, &adapter.learning_rate_te2];
        let [all, first, second] =
            kohyas.map(|lr| lr.read_if(is_open.and(self.takes_lrs()).and(when)).filter(|_| self.is_full()));
        let each = [first.or(all), second.or(all)];
        let shared = self.shared_lr(when, own.is_empty() && each.contains(&None));
        if own.is_empty() { each.map(|lr| lr.unwrap_or(shared)).into() } else { own }
    }

    /// Those of the text encoders' adapters. Zero for those that get none.
    pub(super) fn text_adapter_lrs(&self) -> Vec<f64> {
        let option = &self.adapter.network_train_unet_only;
        let is_frozen = option.read_if(if **option { Need::TrainableTextEncoder.into() } else { When::default() });
        let unfrozen = When::holds(
            !is_frozen,
            "since network_train_unet_only is set. Set that to false to train the text encoders",
        );
        let lrs = self.text_encoder_lrs(&self.without_control().and(unfrozen).and(Need::TrainedTextEncoder));
        if is_frozen || self.trains_control_network() || *self.adapter.train_text_encoder_ti { vec![0.0] } else { lrs }
    }

    pub(super) fn check_lrs(&self, network: &NetworkPlan, optimizer: &OptimizerPlan, problems: &mut Problems) {
        let source = |name: &'static str, is_set: bool| if is_set { name } else { "learning_rate" };
        let of_encoders = [0, 1, 2].map(|index| network.lr(Part::TextEncoder(index)));
        let of_text = of_encoders.into_iter().chain(network.tokens.iter().flat_map(|tokens| tokens.lrs));
        let of_text = of_text.map(|lr| (source("text_encoder_lr", !self.optimizer.text_encoder_lr.is_empty()), lr));
        let of_denoiser = (source("unet_lr", self.optimizer.unet_lr.is_some()), network.lr(Part::Denoiser));
        let mut lrs = Vec::from_iter([of_denoiser].into_iter().chain(of_text).filter(|&(_, lr)| lr > 0.0));
        lrs.dedup_by_key(|(name, _)| *name);

        let kind = optimizer.kind;
        for (name, lr) in lrs {
            let problem = match optimizer.method {
                _ if kind.finds_its_lr() && lr < LEAST_FOR_PRODIGY => format!(
                    "{name} is {lr:e}, and {kind} multiplies the learning rate that it finds by that, so that part would learn nothing. Set it to about 1."
                ),
                _ if kind.finds_its_lr() || kind == OptimizerKind::Automagic => continue,
                Method::Sgd { .. }
                | Method::Adafactor(Adafactor { relative_step: true, .. } | Adafactor { scale_parameter: true, .. }) => {
                    continue;
                }
                _ if lr > MOST_FOR_ADAM && kind != OptimizerKind::SgdScheduleFree => format!(
                    "{name} is {lr}, which would wreck the adapter: {kind} needs about 1e-4. A learning rate of 1 is for Prodigy. Lower it, or change optimizer_type."
                ),
                _ => continue,
            };
            if self.resumes_first_release { problems.warn(problem) } else { problems.refuse(name, problem) }
        }
    }
}
