//! The memory plan. It rehearses the real step, so it needs no formula for any model or adapter.

use indicatif::BinaryBytes;

use super::state::State;
use super::{Trainer, previews};
use crate::config::{ControlPlan, MemoryPlan, Method, Precision, Quantize, Recompute, StepPlan};
use crate::device::{Device, Fit, Footprint};
use crate::error::Result;
use crate::models::{Batch, Checkpoint, Example, Facts, Framing, Image, ImageEncoder, KnownTexts, Size, Wording};
use crate::nn::Loader;
use crate::precision::{Holding, Policy};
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
    /// The largest picture that is encoded between steps, if any is.
    pub encoded: Option<Size>,
    /// A state that must fit it.
    pub state: Option<&'a State>,
}

#[derive(Clone)]
pub struct Choice {
    /// See `Network::fingerprints`.
    pub fingerprints: [String; 2],
    pub recomputed: usize,
    pub segments: usize,
    pub holding: Holding,
    pub offloaded_bytes: u64,
    pub footprint: Footprint,
    pub modules: usize,
    pub trainable_values: usize,
}

/// An example of unit noise, where no picture is at hand.
pub fn stand_in(facts: Facts, size: Size, key: Key) -> Example {
    let mut distribution = Image::zeros(size.shrunk(facts.latent_side), 2 * facts.latent_channels);
    distribution.values.chunks_mut(distribution.channels).for_each(|latent| latent[facts.latent_channels..].fill(1.0));
    Example {
        distribution,
        caption: STAND_IN_CAPTION.into(),
        framing: Framing::whole(size),
        key,
        loss_weight: 1.0,
        loss_mask: None,
        control: None,
    }
}

/// The same, with a plain control picture if `plan` reads one.
pub fn stand_in_for(plan: &StepPlan, facts: Facts, size: Size, key: Key) -> Example {
    let example = stand_in(facts, size, key);
    let control = || if facts.reads_references { example.distribution.clone() } else { Image::zeros(size, 4) };
    Example { control: plan.is_paired.then(control), ..example }
}

impl Workload<'_> {
    fn policy(&self) -> Policy {
        Policy::choose(self.plan.precision, self.device).0
    }

    fn holding(&self, resident_bytes: u64) -> Holding {
        Holding { quantize: self.plan.quantize, resident_bytes }
    }

    /// What stays on `device` from step to step.
    fn residents(
        &self,
        device: &Device,
        texts: &[Wording],
        recomputed: usize,
        resident_bytes: u64,
    ) -> Result<(Trainer, Option<Box<dyn ImageEncoder>>)> {
        let of_model = Loader::holding(device, self.policy(), self.holding(resident_bytes));
        let trainer = Trainer::new(self.checkpoint, &of_model, &self.plan, KnownTexts::silent(texts), recomputed)?;
        let loader = Loader::new(device, self.policy());
        Ok((trainer, self.encoded.map(|_| self.checkpoint.family.image_encoder(&loader)).transpose()?))
    }

    pub fn rehearse(&self, recomputed: usize, resident_bytes: u64) -> Result<Choice> {
        let batch = Batch::of(
            stand_in_for(&self.plan, self.checkpoint.family.facts(), self.size, Key::new(0, 0, 0)),
            self.batch_size,
        );
        let (footprint, trainer) = self.device.rehearse(|device| {
            let (mut trainer, encoder) =
                self.residents(device, &[Wording::Caption(STAND_IN_CAPTION.into())], recomputed, resident_bytes)?;
            if let Some(state) = self.state {
                state.restore(&mut trainer)?;
            }
            trainer.gradients(&[batch], self.plan.network.rank)?;
            if let Some((encoder, size)) = encoder.zip(self.encoded) {
                encoder.encode(&Image::zeros(size, 4))?;
            }
            Ok(trainer)
        })?;
        let (network, segments) = (&trainer.network, trainer.segments);
        Ok(Choice {
            recomputed: recomputed.min(segments),
            segments,
            holding: self.holding(resident_bytes),
            offloaded_bytes: trainer.device.meter().offloaded_bytes.get(),
            footprint,
            modules: network.modules(),
            trainable_values: network.values(),
            fingerprints: network.fingerprints(),
        })
    }

    /// The step with the least offload that fits, or with all of it.
    fn offloading(&self, plan: MemoryPlan, recomputed: usize) -> Result<Choice> {
        let (budget, resident) = (self.device.budget(plan.limit), self.rehearse(recomputed, u64::MAX)?);
        if budget.holds(resident.footprint) {
            return Ok(resident);
        }
        self.rehearse(recomputed, budget.most_resident(|bytes| Ok(self.rehearse(recomputed, bytes)?.footprint))?)
    }

    /// Recomputes as few segments as the budget allows. If all are too few it offloads, and then it refuses.
    pub fn choose(&self, plan: MemoryPlan) -> Result<Choice> {
        let budget = self.device.budget(plan.limit);
        let mut best = self.offloading(plan, if plan.recompute == Recompute::None { 0 } else { usize::MAX })?;
        let work = format!("Training at {} in batches of {}", self.size, self.batch_size);
        let has_room = plan.recompute == Recompute::Auto && best.offloaded_bytes == 0 && budget.holds(best.footprint);
        let mut too_few = 0;
        while has_room && too_few < best.recomputed {
            let tried = self.rehearse(too_few.midpoint(best.recomputed), best.holding.resident_bytes)?;
            if budget.holds(tried.footprint) {
                best = tried;
            } else {
                too_few = tried.recomputed + 1;
            }
        }
        budget.admit(&work, best.footprint, || self.advice(plan) + &self.lighter_network().unwrap_or_default())?;
        Ok(best)
    }

    /// The bands in which to encode a picture and what that needs, or a refusal.
    pub fn encoding(&self, plan: MemoryPlan) -> Result<(usize, Footprint)> {
        let budget = self.device.budget(plan.limit);
        let (bands, footprint) = budget.fewest_bands(|device, bands| {
            let encoder = self.checkpoint.family.image_encoder(&Loader::new(device, self.policy()).in_bands(bands))?;
            encoder.encode(&Image::zeros(self.size, 4)).map(drop)
        })?;
        budget.admit(&format!("Encoding a picture of {}", self.size), footprint, || "Lower resolution.".into())?;
        Ok((bands, footprint))
    }

    /// The same for drawing `requests` between two steps. If they need more offload than `step` has, it gets more.
    pub fn drawing(&self, requests: &[Request], plan: MemoryPlan, step: &mut Choice) -> Result<(usize, Footprint)> {
        let weight =
            |request: &&Request| (request.size.area() * (1 + request.control.iter().len()), request.prompt.len());
        let Some(largest) = requests.iter().max_by_key(weight) else {
            return Ok((1, Footprint::default()));
        };
        let (budget, request) = (self.device.budget(plan.limit), [Request { steps: 1, ..largest.clone() }]);
        let (fit, footprint) = budget.fit(step.holding.resident_bytes, |device, Fit { bands, resident_bytes }| {
            let (trainer, _encoder) =
                self.residents(device, &Vec::from_iter(previews::texts(&request)), 0, resident_bytes)?;
            let loader = Loader::new(device, self.policy()).in_bands(bands);
            previews::draw(&trainer, &*self.checkpoint.family, &loader, &request[0], &Silent).map(drop)
        })?;
        let advice = || "Lower --w and --h in sample_prompts, or draw no samples.".into();
        budget.admit(&format!("Drawing a sample of {} while training", largest.size), footprint, advice)?;
        if fit.resident_bytes < step.holding.resident_bytes {
            *step = self.rehearse(step.recomputed, fit.resident_bytes)?;
        }
        Ok((fit.bands, footprint))
    }

    /// If `step` offloads, the mildest quantising under which it would not have to.
    pub fn instead_of_offload(&self, plan: MemoryPlan, step: &Choice) -> Option<String> {
        let fits = |quantize: Quantize| {
            let smaller = Self { plan: StepPlan { quantize, ..self.plan.clone() }, state: None, ..self.clone() };
            let tried = smaller.rehearse(step.recomputed, u64::MAX);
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
        let (budget, mut smaller) = (self.device.budget(plan.limit), Self { state: None, ..self.clone() });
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
        (network.control, network.start) = (Some(ControlPlan::Lllite(Default::default())), None);
        let needed = BinaryBytes(lighter.rehearse(usize::MAX, u64::MAX).ok()?.footprint.needed_bytes);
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
