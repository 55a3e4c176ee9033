//! Settles a first config. It simulates each candidate, and so needs no table for any family.

use super::checks::caches_captions;
use super::memory::Workload;
use super::tag_frequency::shareable_prompt;
use crate::cache::Cache;
use crate::config::{Backend, Draft, Given, Need, PartOption, Plan, Precision, Purpose, Quantize};
use crate::data::{Dataset, word_places};
use crate::device::{self, DType, Device};
use crate::error::Result;
use crate::families::Checkpoint;
use crate::networks::Size;
use crate::progress::{Progress, Silent};

/// Bucket sides are multiples of this.
const STEP: usize = 64;
/// From the best to the last resort, each with the bytes of the model that may stay on the device. Dense weights
/// come again at the end, since offloading them takes none of the host's memory.
const PLACEMENTS: [(Quantize, u64); 5] = [
    (Quantize::None, u64::MAX),
    (Quantize::Int8, u64::MAX),
    (Quantize::Nf4, u64::MAX),
    (Quantize::Nf4, 0),
    (Quantize::None, 0),
];

fn plan_of(draft: &Draft) -> Result<Plan> {
    let mut given = Given::default();
    given.add_toml(&draft.to_string(), "the new config")?;
    Plan::new(&given, &Silent)
}

/// The best config that fits what is `given`. If none does it is the smallest, and its dry run says what is short.
pub fn suggest(mut given: Vec<(&'static str, String)>, purpose: Purpose, progress: &dyn Progress) -> Result<Draft> {
    let typed_prompt = given.extract_if(.., |(name, _)| *name == "validation_prompt").last();
    let precision = Precision::Fp16;
    let quantize = Quantize::None;
    let mut draft = Draft {
        purpose,
        given,
        images: 0,
        prompt: String::new(),
        control: None,
        side: STEP,
        precision,
        quantize,
        is_distilled: None,
        advice: Vec::new(),
    };
    let plan = plan_of(&draft)?;
    let gpu = match device::open(plan.devices.first()) {
        // As in a dry run, which says so.
        Err(_) if plan.devices.backend == Backend::Auto && plan.devices.first().index == 0 => None,
        opened => Some(opened?),
    };
    // The images come first, since the model may be a long download.
    let cache = Cache::open(&plan.output.folder, progress)?;
    let dataset = Dataset::check(&plan.data, &cache, progress)?;
    let checkpoint = Checkpoint::outline(&plan.model, progress)?;
    for (option, file) in &checkpoint.taken {
        let name = PartOption::NAMES.iter().find(|name| **name == option.to_string());
        draft.given.extend(name.map(|&name| (name, file.to_string_lossy().into_owned())));
    }
    let spec = checkpoint.family.spec();
    draft.given.retain(|(name, _)| *name != "distilled");
    draft.is_distilled = spec.is_distilled.filter(|_| spec.meets.contains(&Need::Distillable));
    let is_quantised =
        checkpoint.family.identifying_weights().quantisations().iter().any(|name| !name.starts_with("f8"));
    progress.begin("Finding what fits", None);

    let typed = draft.given.iter().find(|(name, _)| *name == "instance_prompt");
    draft.prompt = typed.map_or_else(|| shareable_prompt(&dataset), |(_, prompt)| prompt.clone());
    if let Some((_, word)) = draft.given.iter().find(|(name, _)| *name == "trigger_word")
        && word_places(&draft.prompt, word.trim()).next().is_none()
    {
        draft.prompt = format!("{} {}", word.trim(), draft.prompt).trim().to_owned();
    }
    draft.prompt = typed_prompt.map_or_else(|| with_plain_brackets(&draft.prompt), |(_, prompt)| prompt);
    draft.control = dataset.first_control().map(|control| control.to_string_lossy().into_owned());
    if draft.prompt.is_empty() {
        progress.warn(match dataset.images.iter().all(|image| image.caption.is_empty()) {
            true => "No image has a caption. Run `lorakiln caption`, put each one's in a .txt file of its name, or set instance_prompt to one for all.",
            false => "The run makes no samples, since the captions share no tag. Give --validation_prompt or --trigger_word.",
        });
    }
    draft.images = dataset.images.len();
    if gpu.as_ref().is_some_and(|device| device.has_matrix_cores(DType::BF16)) {
        draft.precision = Precision::Bf16;
    }
    let meets = checkpoint.family.spec().meets;
    draft.advice = Draft::ADVICE.into_iter().filter(|(need, _)| meets.contains(need)).map(|(_, line)| line).collect();

    let native = checkpoint.family.spec().native_side;
    let usual = dataset.median_area().isqrt();
    let largest = native.min(usual + STEP / 2);
    if largest < native / 2 {
        progress.warn(&format!(
            "The images measure about {usual}x{usual}, so the run trains at that size. The model was made for {native}x{native}."
        ));
    }
    let device = gpu.unwrap_or_else(Device::cpu);
    let caches_captions = caches_captions(&dataset, &checkpoint)?;
    for quarters in [4, 3, 2] {
        draft.side = (largest * quarters / 4 / STEP).max(1) * STEP;
        for (quantize, resident_bytes) in
            PLACEMENTS.into_iter().filter(|(quantize, _)| !is_quantised || *quantize == Quantize::None)
        {
            draft.quantize = quantize;
            if fits(&draft, resident_bytes, caches_captions, &checkpoint, &device)? {
                return Ok(draft);
            }
        }
    }
    Ok(draft)
}

/// In a prompt, a bare bracket is a weight.
fn with_plain_brackets(text: &str) -> String {
    ["(", ")"].iter().fold(text.to_owned(), |text, bracket| {
        let escaped = format!("\\{bracket}");
        text.replace(&escaped, bracket).replace(bracket, &escaped)
    })
}

/// No bucket has a larger area than the square that this tries.
fn fits(
    draft: &Draft,
    resident_bytes: u64,
    caches_captions: bool,
    checkpoint: &Checkpoint,
    device: &Device,
) -> Result<bool> {
    let plan = plan_of(draft)?;
    let size = Size { width: draft.side, height: draft.side };
    let step = Workload { caches_captions, ..Workload::of_one(checkpoint, device, plan.step, size) };
    let footprint = step.simulate(usize::MAX, resident_bytes)?.footprint;
    Ok(device.budget(plan.memory.limit).admit("", footprint, String::new).is_ok() && step.encoding(plan.memory).is_ok())
}
