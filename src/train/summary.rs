//! A checked run, as `--dry_run`, the terminal and the report describe it.

use std::collections::BTreeMap;

use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

use super::Run;
use crate::components::Found;
use crate::config::Part;
use crate::device::{DType, Description};
use crate::networks::Size;
use crate::precision::Role;

#[derive(Serialize)]
pub struct Bucket {
    pub width: usize,
    pub height: usize,
    pub images: usize,
}

#[derive(Serialize)]
pub struct FullFineTune {
    /// What messages call each component that trains.
    pub parts: Vec<&'static str>,
    /// On the disk, for each save and each state.
    pub save_bytes: u64,
    pub state_bytes: u64,
}

#[derive(Serialize)]
pub struct Summary<'a> {
    pub device: &'a Description,
    pub replicas: usize,
    /// The device of each.
    pub replica_devices: &'a [String],
    /// The images in a full step, over all replicas.
    pub effective_batch_size: usize,
    pub family: &'static str,
    pub compute_dtype: DType,
    pub quantize: String,
    /// The quantised formats in the model's files.
    pub stored_as: Vec<&'static str>,
    pub download_bytes: u64,
    /// In an epoch, with their repeats.
    pub images: usize,
    pub image_files: usize,
    pub validation_images: usize,
    pub class_images_to_draw: usize,
    pub sample_prompts: usize,
    pub buckets: Vec<Bucket>,
    pub epochs: usize,
    pub steps: usize,
    /// By the run that this one resumes.
    pub steps_done: usize,
    pub seed: u64,
    pub full_fine_tune: Option<FullFineTune>,
    pub modules: usize,
    /// Each word of `token_abstraction`, with the names of its tokens.
    pub new_tokens: BTreeMap<&'a str, String>,
    pub trainable_parameters: usize,
    pub peak_bytes: u64,
    pub memory_budget_bytes: u64,
    pub segments: usize,
    pub recomputed_segments: usize,
    pub offloaded_bytes: u64,
    /// Trainable values, gradients and the optimizer's state that lie on the host, and whether in mapped files.
    pub host_bytes: u64,
    pub host_bytes_are_mapped: bool,
    pub vae_bands: usize,
    pub save_state_every_minutes: f64,
    pub overwrite: bool,
    /// It is no part of the overview, which the report shares.
    pub upload: Option<String>,
    pub warnings: &'a [String],
    pub notes: &'a [String],
}

impl Run {
    /// For the first dataset.
    pub(super) fn effective_batch(&self) -> usize {
        self.dataset.batch_sizes[0] * self.plan.data.batches_per_step
    }

    fn full_fine_tune(&self) -> Option<FullFineTune> {
        let network = Some(&self.plan.step.network).filter(|network| network.is_full)?;
        let rates = self.checkpoint.tuned_rates(network);
        let trains = |found: &&Found| rates.keys().any(|name| name.split('.').next() == Some(found.component.folder));
        let encoders = self.checkpoint.family.text().iter().flat_map(|source| &source.components).filter(trains);
        let denoiser = rates.values().any(|&(part, _)| part == Part::Denoiser).then_some("denoiser");
        let [save_bytes, state_bytes] = self.bytes_of_a_save();
        Some(FullFineTune {
            parts: denoiser.into_iter().chain(encoders.map(|found| found.component.what)).collect(),
            save_bytes,
            state_bytes,
        })
    }

    pub fn summary(&self) -> Summary<'_> {
        let buckets = self.dataset.buckets().into_iter();
        let weights = self.checkpoint.weights();
        Summary {
            stored_as: Vec::from_iter(weights.quantisations()),
            download_bytes: weights.pending_bytes(),
            device: self.device.description(),
            replicas: self.process_group.members.len(),
            replica_devices: &self.process_group.members,
            effective_batch_size: self.effective_batch(),
            family: self.checkpoint.family.spec().name,
            compute_dtype: self.policy.activations(Role::Ordinary),
            quantize: self.plan.step.quantize.to_string(),
            images: self.dataset.with_repeats(),
            image_files: self.dataset.files(),
            validation_images: self.dataset.validation_set().count(),
            class_images_to_draw: self.dataset.missing_images,
            sample_prompts: self.previews.len(),
            buckets: buckets.map(|(Size { width, height }, images)| Bucket { width, height, images }).collect(),
            epochs: self.order.epochs(),
            steps: self.order.steps,
            steps_done: self.steps_done(),
            seed: self.plan.step.seed,
            full_fine_tune: self.full_fine_tune(),
            host_bytes: self.memory.step.host_bytes,
            host_bytes_are_mapped: self.memory.maps_values,
            modules: self.memory.step.modules,
            new_tokens: self.token_names.spellings().into_iter().collect(),
            trainable_parameters: self.memory.step.trainable_values,
            peak_bytes: self.memory.peak_bytes,
            memory_budget_bytes: self.device.budget(self.plan.memory.limit).bytes,
            segments: self.memory.step.blocks,
            recomputed_segments: self.memory.step.recomputed,
            offloaded_bytes: self.memory.step.offloaded_bytes,
            vae_bands: self.memory.tiles,
            save_state_every_minutes: self.plan.output.state_interval.as_secs_f64() / 60.0,
            overwrite: self.plan.output.overwrites,
            upload: self.plan.upload.as_ref().map(|upload| upload.describe()),
            warnings: &self.remarks.warnings,
            notes: &self.remarks.notes,
        }
    }
}

impl Summary<'_> {
    /// Each topic with its line.
    pub fn overview(&self) -> Vec<(&'static str, String)> {
        let any = |count: usize, text: String| if count > 0 { text } else { String::new() };
        let Self { image_files, images, validation_images, class_images_to_draw, steps, steps_done, .. } = *self;
        let buckets =
            self.buckets.iter().map(|bucket| format!("{}x{} ({})", bucket.width, bucket.height, bucket.images));
        let to_generate = format!("{class_images_to_draw} to generate");
        let at_hand = format!(
            "{image_files} files, {images} with repeats, in {}{}{}",
            buckets.collect::<Vec<_>>().join(", "),
            any(validation_images, format!("; {validation_images} in the validation set")),
            any(class_images_to_draw, format!("; {class_images_to_draw} class images to generate")),
        );
        let images = if image_files == 0 { to_generate } else { at_hand };
        let resumed = any(steps_done, format!(", resuming after step {steps_done}"));
        let memory = format!(
            "{} of {}, recomputing {} of {} checkpointed blocks{}{}",
            BinaryBytes(self.peak_bytes),
            BinaryBytes(self.memory_budget_bytes),
            self.recomputed_segments,
            self.segments,
            any(usize::from(self.offloaded_bytes > 0), format!(", offloading {}", BinaryBytes(self.offloaded_bytes))),
            any(self.vae_bands - 1, format!(", VAE in {} tiles", self.vae_bands))
        );
        let weights = any(usize::from(self.quantize != "none"), format!(", with frozen weights in {}", self.quantize));
        let stored = any(self.stored_as.len(), format!("; stored as {}", self.stored_as.join(", ")));
        let download = any(self.download_bytes as usize, format!("; {} to download", BinaryBytes(self.download_bytes)));
        let values = HumanCount(self.trainable_parameters as u64);
        let alike = self.replica_devices.chunk_by(|a, b| a == b);
        let devices =
            alike.map(|alike| format!("{}{}", any(alike.len() - 1, format!("{} replicas on ", alike.len())), alike[0]));
        let batch = format!(
            "{} image{} in a step{}",
            self.effective_batch_size,
            any(self.effective_batch_size - 1, "s".into()),
            any(self.replicas - 1, format!(", over {} replicas", self.replicas))
        );
        let tokens = String::from_iter(self.new_tokens.iter().map(|(word, names)| format!("; {word} is {names}")));
        let trained = match &self.full_fine_tune {
            Some(FullFineTune { parts, save_bytes, state_bytes }) => (
                "Trains",
                format!(
                    "a full fine-tune of the {}, {values} values in fp32; each save takes {}, and each state {}",
                    parts.join(" and "),
                    BinaryBytes(*save_bytes),
                    BinaryBytes(*state_bytes)
                ),
            ),
            None => ("Adapter", format!("{} modules, {values} trainable values in fp32{tokens}", self.modules)),
        };
        let home = if self.host_bytes_are_mapped {
            "files in output_dir, since the host's memory is too small"
        } else {
            "the host's memory"
        };
        let on_host = any(
            usize::from(self.host_bytes > 0),
            format!("; {} for the values and the optimizer in {home}", BinaryBytes(self.host_bytes)),
        );
        vec![
            ("Device", devices.collect::<Vec<_>>().join("; ")),
            ("Model", format!("{} in {}{weights}{stored}{download}", self.family, self.compute_dtype)),
            trained,
            ("Images", images),
            ("Batch", batch),
            ("Length", format!("{steps} steps over {} epochs, seed {}{resumed}", self.epochs, self.seed)),
            ("Memory", memory + &on_host),
        ]
    }
}
