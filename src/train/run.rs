//! A run whose config, dataset, model header, device and memory have all been checked.

use std::collections::BTreeSet;
use std::time::Duration;

use super::identity::{Identity, Setting};
use super::memory::Choice;
use super::process_group::ProcessGroup;
use super::state::State;
use super::{passes, previews};
use crate::adapters::TokenNames;
use crate::cache::Cache;
use crate::config::{Need, Plan, Series};
use crate::data::{Dataset, Order};
use crate::device::Device;
use crate::error::Remarks;
use crate::families::{Checkpoint, Prompt};
use crate::precision::Policy;
use crate::sample::Request;
use crate::weights::TunedModel;

pub struct Run {
    pub(super) plan: Plan,
    pub(super) checkpoint: Checkpoint,
    /// What a full fine-tune saves.
    pub(super) tuned: Option<TunedModel>,
    pub(super) dataset: Dataset,
    pub(super) cache: Cache,
    pub(super) token_names: TokenNames,
    pub(super) order: Order,
    pub(super) device: Device,
    pub(super) process_group: ProcessGroup,
    pub(super) policy: Policy,
    /// Every caption is encoded before the first step.
    pub(super) caches_captions: bool,
    pub(super) memory: Fitted,
    pub(super) state: Option<State>,
    pub(super) previews: Vec<Request>,
    pub(super) model_fingerprint: String,
    pub(super) remarks: Remarks,
}

/// How each phase fits in memory.
pub struct Fitted {
    pub step: Choice,
    /// Of the VAE, for the dataset and for samples.
    pub tiles: usize,
    pub preview_tiles: usize,
    pub peak_bytes: u64,
    /// The host has no room for the step's `host_bytes`, so they are mapped from files in the output folder.
    pub maps_values: bool,
}

impl Run {
    /// By the run that this one resumes, or as `initial_step` says.
    pub(super) fn steps_done(&self) -> usize {
        let skipped = self.plan.skipped.map_or(0, |skipped| skipped.steps(self.order.steps_per_epoch));
        self.state.as_ref().map_or(skipped, State::step)
    }

    /// Every caption and prompt that is known before the run.
    pub(super) fn texts(&self) -> Vec<Prompt> {
        let captions = self.dataset.all_prompts(self.checkpoint.family.spec()).into_iter().flatten();
        let of_slider = passes::slider_texts(self.plan.step.slider.as_ref());
        Vec::from_iter(captions.chain(of_slider).chain(previews::texts(&self.previews)).collect::<BTreeSet<_>>())
    }

    pub fn device_timeout(&self) -> Option<Duration> {
        self.plan.device_timeout()
    }

    pub(super) fn resolved(&self) -> String {
        self.plan.resolved(self.order.steps)
    }

    pub(super) fn saves_by_epochs(&self) -> Series {
        let output = &self.plan.output;
        let every = output.saves_in_run.map(|saves| (self.order.epochs() / saves).max(1)).or(output.by_epochs.every);
        Series { every, ..output.by_epochs }
    }

    /// States hold this text.
    pub(super) fn target(&self) -> String {
        let spec = self.checkpoint.family.spec();
        let prediction = if spec.predicts_velocity { "v" } else { "epsilon" };
        match spec.meets.contains(&Need::FlowMatching) {
            true => self.plan.step.loss.flow.prediction.to_string(),
            false if spec.zero_terminal_snr => format!("{prediction} with zero terminal SNR"),
            false => prediction.to_owned(),
        }
    }

    /// What a run that resumes this one is compared by.
    pub(super) fn identity(&self) -> Identity {
        let Plan { step, data, .. } = &self.plan;
        let [adapter, parameter_groups] = self.memory.step.fingerprints.clone();
        Identity::from([
            (Setting::Model, self.model_fingerprint.clone()),
            (Setting::Dataset, self.dataset.fingerprint()),
            (Setting::Adapter, adapter),
            (Setting::ParameterGroups, parameter_groups),
            (Setting::NetworkDim, step.network.rank.to_string()),
            (Setting::DyloraUnit, step.network.dynamic_unit.map_or("none".into(), |unit| unit.to_string())),
            (Setting::OptimizerType, step.optimizer.kind.to_string()),
            (Setting::Replicas, data.replicas.to_string()),
            (Setting::BatchSize, Vec::from_iter(self.dataset.batch_sizes.iter().map(usize::to_string)).join(",")),
            (Setting::Accumulation, data.batches_per_step.to_string()),
            (Setting::Quantize, step.quantize.to_string()),
            (Setting::UseEma, step.optimizer.average_decay.is_some().to_string()),
            (Setting::Seed, step.seed.to_string()),
            (Setting::Target, self.target()),
        ])
    }
}
