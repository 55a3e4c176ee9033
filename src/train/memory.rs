//! The memory plan. It simulates the real step, so it needs no formula for any model or adapter.

use image::RgbImage;
use indicatif::BinaryBytes;

use super::state::State;
use super::{Trainer, passes, previews};
use crate::config::{ControlPlan, MemoryPlan, Method, Precision, Quantize, Recompute, StepPlan};
use crate::device::{Device, Fit, Footprint};
use crate::error::Result;
use crate::families::{Batch, Checkpoint, Example, FamilySpec, Framing, KnownPrompts, Prompt};
use crate::networks::{Image, Reference, Size, vae};
use crate::nn::Loader;
use crate::precision::{Policy, WeightPlacement};
use crate::progress::Silent;
use crate::random::Key;
use crate::sample::Request;

pub const STAND_IN_CAPTION: &str = "a photo of a red circle";

/// A step, as far as its memory goes.
#[derive(Clone)]
pub struct Workload<'a> {
    pub checkpoint: &'a Checkpoint,
    pub device: &'a Device,
    pub plan: StepPlan,
    pub size: Size,
    pub batch_size: usize,
    /// The most that an image has. None is larger than its image.
    pub controls: usize,
    /// The largest image that is encoded between steps, if any is.
    pub encoded: Option<Size>,
    /// Every caption is encoded before the first step.
    pub caches_captions: bool,
    /// A state that must fit it.
    pub state: Option<&'a State>,
}

#[derive(Clone)]
pub struct Choice {
    /// See `Network::fingerprints`.
    pub fingerprints: [String; 2],
    pub recomputed: usize,
    pub blocks: usize,
    pub placement: WeightPlacement,
    pub offloaded_bytes: u64,
    /// Values that train, their gradients and the optimizer's state, if those are on the host.
    pub host_bytes: u64,
    pub footprint: Footprint,
    pub modules: usize,
    pub trainable_values: usize,
}

/// An example of unit noise, where no image is at hand.
pub fn stand_in(spec: FamilySpec, size: Size, key: Key) -> Example {
    let mut distribution = Image::zeros(size.shrunk(spec.latent_side), 2 * spec.latent_channels);
    distribution.values.chunks_mut(distribution.channels).for_each(|latent| latent[spec.latent_channels..].fill(1.0));
    Example {
        distribution,
        caption: STAND_IN_CAPTION.into(),
        framing: Framing::whole(size),
        key,
        loss_weight: 1.0,
        loss_mask: None,
        controls: Vec::new(),
        references: Vec::new(),
    }
}

/// The same, with so many plain control images.
pub fn stand_in_with(controls: usize, spec: FamilySpec, size: Size, key: Key) -> Example {
    let example = stand_in(spec, size, key);
    let control = || if spec.reads_references { example.distribution.clone() } else { Image::zeros(size, 4) };
    let black = Reference::new(size.to_string(), move || Ok(RgbImage::new(size.width as u32, size.height as u32)));
    Example {
        controls: std::iter::repeat_with(control).take(controls).collect(),
        references: vec![black; if spec.sees_references { controls } else { 0 }],
        ..example
    }
}

impl<'a> Workload<'a> {
    /// On one image, whose latents and text are cached.
    pub fn of_one(checkpoint: &'a Checkpoint, device: &'a Device, plan: StepPlan, size: Size) -> Self {
        let controls = plan.is_paired.into();
        Self {
            checkpoint,
            device,
            plan,
            size,
            batch_size: 1,
            controls,
            encoded: None,
            caches_captions: true,
            state: None,
        }
    }

    fn policy(&self) -> Policy {
        Policy::choose(self.plan.precision, self.device).0
    }

    fn placement(&self, resident_bytes: u64) -> WeightPlacement {
        WeightPlacement { quantize: self.plan.quantize, resident_bytes }
    }

    /// What stays on `device` from step to step.
    fn residents(
        &self,
        device: &Device,
        texts: &[Prompt],
        recomputed: usize,
        resident_bytes: u64,
    ) -> Result<(Trainer, Option<vae::Encoder>)> {
        let of_model = Loader::placement(device, self.policy(), self.placement(resident_bytes));
        let known = KnownPrompts::in_memory(texts, self.caches_captions);
        let trainer = Trainer::new(self.checkpoint, &of_model, &self.plan, known, recomputed)?;
        let loader = Loader::new(device, self.policy());
        Ok((trainer, self.encoded.map(|_| self.checkpoint.family.vae().encoder(&loader)).transpose()?))
    }

    pub fn simulate(&self, recomputed: usize, resident_bytes: u64) -> Result<Choice> {
        let example = stand_in_with(self.controls, self.checkpoint.family.spec(), self.size, Key::new(0, 0, 0));
        let texts = [example.prompt()].into_iter().chain(passes::slider_texts(self.plan.slider.as_ref()));
        let known = Vec::from_iter(texts.filter(|_| self.caches_captions));
        let batch = Batch::of(example, self.batch_size);
        let (footprint, trainer) = self.device.simulate(|device| {
            let (mut trainer, encoder) = self.residents(device, &known, recomputed, resident_bytes)?;
            if let Some(state) = self.state {
                state.restore(&mut trainer)?;
            }
            trainer.gradients(&[batch], self.plan.network.rank)?;
            if let Some((encoder, size)) = encoder.zip(self.encoded) {
                encoder.encode(&Image::zeros(size, 4))?;
            }
            Ok(trainer)
        })?;
        let network = &trainer.network;
        let blocks = trainer.blocks;
        let home = network.parameters.device();
        Ok(Choice {
            recomputed: recomputed.min(blocks),
            blocks,
            placement: self.placement(resident_bytes),
            offloaded_bytes: trainer.device.meter().offloaded_bytes.get(),
            host_bytes: if home.is_same(&trainer.device) { 0 } else { home.meter().live_bytes() },
            footprint,
            modules: network.modules(),
            trainable_values: network.values(),
            fingerprints: network.fingerprints(),
        })
    }

    /// The step with the least offload that fits, or with all of it.
    fn offloading(&self, plan: MemoryPlan, recomputed: usize) -> Result<Choice> {
        let budget = self.device.budget(plan.limit);
        let resident = self.simulate(recomputed, u64::MAX)?;
        if budget.holds(resident.footprint) {
            return Ok(resident);
        }
        self.simulate(recomputed, budget.most_resident(|bytes| Ok(self.simulate(recomputed, bytes)?.footprint))?)
    }

    /// Recomputes as few checkpointed blocks as the budget allows. If all are too few it offloads, and then it refuses.
    pub fn choose(&self, plan: MemoryPlan) -> Result<Choice> {
        let budget = self.device.budget(plan.limit);
        let mut best = self.offloading(plan, if plan.recompute == Recompute::None { 0 } else { usize::MAX })?;
        let work = format!("Training at {} in batches of {}", self.size, self.batch_size);
        let has_room = plan.recompute == Recompute::Auto && best.offloaded_bytes == 0 && budget.holds(best.footprint);
        let mut too_few = 0;
        while has_room && too_few < best.recomputed {
            let tried = self.simulate(too_few.midpoint(best.recomputed), best.placement.resident_bytes)?;
            if budget.holds(tried.footprint) {
                best = tried;
            } else {
                too_few = tried.recomputed + 1;
            }
        }
        budget.admit(&work, best.footprint, || self.advice(plan) + &self.lighter_network().unwrap_or_default())?;
        Ok(best)
    }

    /// The tiles in which to encode an image and what that needs, or a refusal.
    pub fn encoding(&self, plan: MemoryPlan) -> Result<(usize, Footprint)> {
        let budget = self.device.budget(plan.limit);
        let (tiles, footprint) = budget.fewest_tiles(|device, tiles| {
            let encoder = self.checkpoint.family.vae().encoder(&Loader::new(device, self.policy()).in_tiles(tiles))?;
            encoder.encode(&Image::zeros(self.size, 4)).map(drop)
        })?;
        budget.admit(&format!("Encoding an image of {}", self.size), footprint, || "Lower resolution.".into())?;
        Ok((tiles, footprint))
    }

    /// The same for generating `requests` between two steps. If they need more offload than `step` has, it gets more.
    pub fn sampling(&self, requests: &[Request], plan: MemoryPlan, step: &mut Choice) -> Result<(usize, Footprint)> {
        let Some(largest) = requests.iter().max_by_key(|request| request.cost()) else {
            return Ok((1, Footprint::default()));
        };
        let budget = self.device.budget(plan.limit);
        let request = [Request { steps: 1, ..largest.clone() }];
        let (fit, footprint) = budget.fit(step.placement.resident_bytes, |device, Fit { tiles, resident_bytes }| {
            let (trainer, _encoder) =
                self.residents(device, &Vec::from_iter(previews::texts(&request)), 0, resident_bytes)?;
            let loader = Loader::new(device, self.policy()).in_tiles(tiles);
            previews::generate(&trainer, &*self.checkpoint.family, &loader, &request[0], &Silent).map(drop)
        })?;
        let advice = || "Lower --w and --h in sample_prompts, or generate no samples.".into();
        budget.admit(&format!("Generating a sample of {} while training", largest.size), footprint, advice)?;
        if fit.resident_bytes < step.placement.resident_bytes {
            *step = self.simulate(step.recomputed, fit.resident_bytes)?;
        }
        Ok((fit.tiles, footprint))
    }

    /// If `step` offloads, the mildest quantising under which it would not have to.
    pub fn instead_of_offload(&self, plan: MemoryPlan, step: &Choice) -> Option<String> {
        let fits = |quantize: Quantize| {
            let smaller = Self { plan: StepPlan { quantize, ..self.plan.clone() }, state: None, ..self.clone() };
            let tried = smaller.simulate(step.recomputed, u64::MAX);
            tried.is_ok_and(|tried| self.device.budget(plan.limit).holds(tried.footprint))
        };
        let is_the_cause = step.offloaded_bytes > 0 && !fits(self.plan.quantize);
        let quantize = [Quantize::Int8, Quantize::Nf4].into_iter().find(|&quantize| is_the_cause && fits(quantize))?;
        Some(format!(
            "Offloading {} of frozen weights slows each step; with quantize = \"{quantize}\" they all stay on the device.",
            BinaryBytes(step.offloaded_bytes)
        ))
    }

    /// Tries the usual savings, one on top of the other, until the step fits.
    fn advice(&self, plan: MemoryPlan) -> String {
        type Saving = fn(&mut Workload) -> Option<String>;
        let savings: [Saving; 6] = [
            |work| {
                (std::mem::replace(&mut work.batch_size, 1) > 1)
                    .then(|| "train_batch_size = 1 (raise gradient_accumulation_steps instead)".into())
            },
            |work| {
                (work.plan.precision == Precision::Fp32).then(|| {
                    work.plan.precision = Precision::Fp16;
                    "mixed_precision = \"fp16\"".into()
                })
            },
            |work| match &mut work.plan.optimizer.method {
                Method::AdamW { in_bytes: in_bytes @ false, .. } => {
                    *in_bytes = true;
                    Some("optimizer_type = \"AdamW8bit\"".into())
                }
                _ => None,
            },
            |work| work.shrink_to(1024),
            |work| work.shrink_to(768),
            |work| work.shrink_to(512),
        ];
        let budget = self.device.budget(plan.limit);
        let mut smaller = Self { state: None, ..self.clone() };
        let mut changes: Vec<String> =
            (plan.recompute == Recompute::None).then(|| "recompute = \"auto\"".into()).into_iter().collect();
        let mut savings = savings.into_iter();
        while let Ok(step) = smaller.offloading(plan, usize::MAX) {
            let needed = BinaryBytes(step.footprint.needed_bytes);
            if budget.holds(step.footprint) {
                let hint = smaller.instead_of_offload(plan, &step).map_or(String::new(), |hint| format!(" {hint}"));
                return format!("It fits, in {needed}, with {}.{hint}", changes.join(", and "));
            }
            let Some(change) = savings.find_map(|saving| saving(&mut smaller)) else {
                return format!(
                    "Even at its smallest it needs {needed}. Free some memory, raise --max_memory, or use a larger device."
                );
            };
            changes.retain(|earlier| !earlier.starts_with("resolution"));
            changes.push(change);
        }
        "Lower resolution.".into()
    }

    /// What an LLLite would need in place of a full ControlNet, if the model takes one.
    fn lighter_network(&self) -> Option<String> {
        let mut lighter = Self { state: None, ..self.clone() };
        let network = &mut lighter.plan.network;
        network.control.filter(|&control| control == ControlPlan::ControlNet)?;
        network.control = Some(ControlPlan::Lllite(Default::default()));
        network.start = None;
        let needed = BinaryBytes(lighter.simulate(usize::MAX, u64::MAX).ok()?.footprint.needed_bytes);
        Some(format!(" ControlNet-LLLite needs only {needed}: set network_module = \"lllite\"."))
    }

    fn shrink_to(&mut self, side: usize) -> Option<String> {
        (self.size.area() > side * side).then(|| {
            self.size = Size { width: side, height: side };
            self.encoded = self.encoded.and(Some(self.size));
            format!("resolution = {side}")
        })
    }
}
