//! Opens what a plan names, and gives all that is wrong with it at once.

use super::state::State;
use super::{files, full, pivotal, previews, process_group};
use crate::adapters::{AdapterFile, Target, TokenNames, Tokens, check_layout, unmapped_in_diffusers_layout};
use crate::cache::Cache;
use crate::components::Component;
use crate::config::{
    AdapterLayout, Assistant, Backend, CHUNK_TOKENS, ControlPlan, DataPlan, Need, NetworkPlan, Part, Plan, StepPlan,
    names_layer,
};
use crate::data::{Dataset, DatasetImage};
use crate::device::Device;
use crate::error::{Problems, Remarks, Result};
use crate::families::{Checkpoint, FamilySpec};
use crate::paths::is_same;
use crate::progress::{Progress, Silent, as_argument};
use crate::replicas::Replicas;
use crate::sample::Request;
use crate::weights::{self, CONFIG, Location, TunedModel};

const MOST_FITTED_CHUNKS: usize = 3;

pub struct Inputs {
    /// With what the state and the model decide.
    pub plan: Plan,
    pub device: Device,
    pub state: Option<State>,
    pub dataset: Dataset,
    pub checkpoint: Checkpoint,
    pub tuned: Option<TunedModel>,
    pub previews: Vec<Request>,
    pub token_names: TokenNames,
    /// They have not been shown.
    pub remarks: Remarks,
}

impl Inputs {
    pub fn open(plan: Plan, dry: bool, cache: &Cache, replicas: &Replicas, progress: &dyn Progress) -> Result<Self> {
        let mut problems = Problems::default();
        let device = open_device(&plan, dry, replicas, &mut problems)?;
        let state = find_state(&plan, &mut problems);
        let plan = plan.resuming(state.as_ref().map(State::seed));
        let (checkpoint, network) = replicas.rank_zero_first(|| {
            Ok((Checkpoint::outline(&plan.model, progress), with_start_found(&plan.step.network, progress)))
        })?;
        let plan = plan.in_patches(checkpoint.as_ref().map_or(1, |own| own.family.spec().patch_side));
        let dataset = replicas.rank_zero_first(|| Ok(Dataset::check(&plan.data, cache, progress)))?;
        let dataset = problems.keep(dataset);
        let checkpoint = problems.keep(checkpoint);
        let plan = match checkpoint.as_ref().zip(problems.keep(network)) {
            Some((checkpoint, network)) => fit(plan.with_parts(&checkpoint.taken), &network, checkpoint, &mut problems),
            None => plan,
        };
        dataset.iter().for_each(|dataset| name_rounding(&plan.data, dataset, &mut problems));
        let previews = checkpoint.as_ref().map(|own| previews::requests(&plan, own.family.spec(), &mut problems));
        check_output(&plan, &mut problems);

        let (Some(device), Some(mut dataset), Some(checkpoint), Some(mut previews)) =
            (device, dataset, checkpoint, previews)
        else {
            return Err(problems.into_error());
        };
        let introduced = pivotal::introduce(&checkpoint, &plan.step, &mut dataset, &mut previews);
        let token_names = problems.keep(introduced).unwrap_or_default();
        let (plan, checkpoint) = fit_text_length(plan, checkpoint, &dataset, &mut problems)?;
        check_buckets(&dataset, checkpoint.family.spec(), &mut problems);
        checkpoint.warnings().into_iter().for_each(|warning| problems.warn(warning));
        name_distillation(&plan, &checkpoint, &mut problems);
        problems.keep(full::saves(&plan, &checkpoint));
        let remarks = [&problems.take_remarks(), &dataset.remarks].into_iter().collect();
        problems.finish()?;
        let checkpoint = if dry { checkpoint } else { checkpoint.downloaded(&plan.model, progress)? };
        // Only now are all of the model's files at hand.
        let tuned = full::saves(&plan, &checkpoint)?;
        let plan = match tuned.as_ref().and_then(TunedModel::files_in_folder) {
            Some(files) => plan.saving_folders_of(files),
            None => plan,
        };
        Ok(Self { plan, device, state, dataset, checkpoint, tuned, previews, token_names, remarks })
    }
}

/// The images whose captions are longer than the text encoders read.
pub fn truncated<'a>(dataset: &'a Dataset, checkpoint: &Checkpoint) -> impl Iterator<Item = &'a DatasetImage> {
    dataset.images.iter().filter(|image| image.caption.lines().any(|line| checkpoint.truncates(line)))
}

/// Unless an option sets their number, CLIP reads as many chunks as the longest caption needs.
fn fit_text_length(
    mut plan: Plan,
    mut checkpoint: Checkpoint,
    dataset: &Dataset,
    problems: &mut Problems,
) -> Result<(Plan, Checkpoint)> {
    if !plan.model.fits_chunks || !checkpoint.family.spec().meets.contains(&Need::ClipChunks) {
        return Ok((plan, checkpoint));
    }
    let mut chunks = 1;
    while chunks < MOST_FITTED_CHUNKS && truncated(dataset, &checkpoint).next().is_some() {
        chunks += 1;
        plan = plan.with_chunks(chunks);
        checkpoint = Checkpoint::outline(&plan.model, &Silent)?;
    }
    if chunks > 1 {
        problems.note(format!(
            "max_token_length is {}, to fit the captions. To cut them as kohya does, set it to {CHUNK_TOKENS}.",
            chunks * CHUNK_TOKENS
        ));
    }
    Ok((plan, checkpoint))
}

/// A `dry` run may be planned on a machine with no GPU.
fn open_device(plan: &Plan, dry: bool, replicas: &Replicas, problems: &mut Problems) -> Result<Option<Device>> {
    let takes_any = plan.devices.backend == Backend::Auto && plan.devices.listed.iter().all(|&index| index == 0);
    Ok(match process_group::open_device(&plan.devices, replicas)? {
        Err(error) if dry && takes_any => {
            problems.warn(format!("{error} This plan is for the CPU."));
            Some(Device::cpu())
        }
        opened => problems.keep(opened),
    })
}

fn find_state(plan: &Plan, problems: &mut Problems) -> Option<State> {
    let state = problems.keep(State::find(plan.resume.as_deref()?, &plan.output))?;
    if state.is_some() {
        return state;
    }
    let folder = plan.output.folder.display();
    let adapters = files::endings(&plan.output).into_iter().map(|ending| files::tensors_file(&plan.output, &ending));
    match adapters.filter(|file| file.is_file()).max_by_key(|file| file.metadata().and_then(|own| own.modified()).ok()) {
        Some(newest) => problems.refuse("resume", format!(
            "{folder} holds checkpoints of this run, but no state to resume. Remove resume; to go on from the newest checkpoint, add --network_weights {}",
            as_argument(newest)
        )),
        None => problems.warn(format!("{folder} holds no state of this run, so it starts anew.")),
    }
    None
}

/// A ControlNet to go on from may be on the Hub.
fn with_start_found(plan: &NetworkPlan, progress: &dyn Progress) -> Result<NetworkPlan> {
    let start = match &plan.start {
        Some((path, decides)) if plan.control == Some(ControlPlan::ControlNet) => {
            let location = Location::find(path, progress)?;
            location.config(progress)?;
            location.network(progress)?.download(progress)?;
            Some((location.on_disk(), *decides))
        }
        other => other.clone(),
    };
    Ok(plan.starting_from(start))
}

/// `plan`, with the layers and the layout that this model gives `network`.
fn fit(plan: Plan, network: &NetworkPlan, checkpoint: &Checkpoint, problems: &mut Problems) -> Plan {
    let network = checkpoint.fit(network, problems);
    let usual_layout = checkpoint.family.spec().usual_layout;
    let unmapped = unmapped_in_diffusers_layout(&checkpoint.targets, &network);
    let suits = |&layout: &_| unmapped.is_none() && check_layout(layout, &checkpoint.targets, &network).is_ok();
    let usual_layout = Some(usual_layout).filter(suits);
    let plan = plan.fitted(network, usual_layout);
    if let Some(what) = unmapped.filter(|_| plan.output.layout == AdapterLayout::Diffusers) {
        problems.warn(format!("In diffusers' layout, ComfyUI leaves out {what}. For ComfyUI, remove adapter_layout."));
    }
    check_layer_names(&plan.step.network, &checkpoint.targets, problems);
    check_family(&plan, checkpoint.family.spec(), problems);
    name_unused_of_start(&plan.step.network, checkpoint, problems);
    problems.keep(checkpoint.control(&plan.step.network, 0));
    checkpoint.family.review(&plan.step, problems);
    check_text_cache(&plan.step, checkpoint, problems);
    problems.keep(check_layout(plan.output.layout, &checkpoint.targets, &plan.step.network));
    plan
}

fn name_distillation(plan: &Plan, checkpoint: &Checkpoint, problems: &mut Problems) {
    let spec = checkpoint.family.spec();
    match &checkpoint.assistant {
        Some(file) => problems.note(format!("The assistant {} is in training, and in no sample or saved file.", file.weights.origin)),
        None if spec.is_distilled == Some(true) && plan.model.assistant == Some(Assistant::Usual) => problems.warn(format!(
            "This {} is distilled and has no published assistant, so a long run weakens its few-step sampling. An adapter that is trained on its base model works on it too.",
            spec.name
        )),
        None => {}
    }
}

/// The option is about the last text encoder, which is the large one.
fn check_text_cache(plan: &StepPlan, checkpoint: &Checkpoint, problems: &mut Problems) {
    let Some(source) = checkpoint.family.text().last().filter(|_| plan.caches_text) else { return };
    let is_t5 = source.components.iter().any(|found| found.component.options == Component::T5.options);
    let fix = match (plan.network.tokens.is_some(), is_t5) {
        (true, true) => "enable_t5_ti",
        (true, false) => "train_text_encoder_ti",
        (false, true) => "train_t5xxl",
        (false, false) => "set network_train_unet_only",
    };
    if checkpoint.trains(source, &plan.network).is_ok_and(|trains| trains) {
        let message = format!(
            "cache_text_encoder_outputs needs a text encoder that does not train. Remove it and cache_text_encoder_outputs_to_disk, or {fix}."
        );
        problems.refuse("cache_text_encoder_outputs", message);
    }
}

/// Where the run writes must be a folder, and must not be where the model is.
fn check_output(plan: &Plan, problems: &mut Problems) {
    let events = plan.watch.events.as_ref().map(|events| ("logging_dir", &events.folder));
    let class_images = plan.data.prior().map(|prior| ("class_data_dir", &prior.folder));
    for (option, folder) in [Some(("output_dir", &plan.output.folder)), events, class_images].into_iter().flatten() {
        if folder.ancestors().any(|folder| folder.is_file()) {
            problems
                .refuse(option, format!("{option} ({}) is a file, or inside one. Give a folder.", folder.display()));
        }
    }
    if plan.output.saves_folders() {
        let folder = plan.output.adapter("");
        let is_controlnet = |config: serde_json::Value| config["_class_name"] == "ControlNetModel";
        if folder.join(CONFIG).exists() && !weights::read_json(&folder.join(CONFIG)).is_ok_and(is_controlnet) {
            problems.add(format!("The ControlNet would replace {}. Change output_dir.", folder.join(CONFIG).display()));
        }
    }
    for adapter in ["", files::BEST].map(|ending| files::tensors_file(&plan.output, ending)) {
        let tokens = plan.step.network.tokens.as_ref().map(|_| Tokens::beside(&adapter));
        if let Some(adapter) = tokens.into_iter().chain([adapter]).find(|file| is_same(file, &plan.model.path)) {
            problems.add(format!("The adapter would replace the model, {}. Change output_name.", adapter.display()));
        }
    }
    let assistant = if let Some(Assistant::File(file)) = &plan.model.assistant { Some(file) } else { None };
    let frozen = plan.model.base_weights.iter().map(|(file, _)| ("base_weights", file));
    let saves =
        Vec::from_iter(files::endings(&plan.output).iter().map(|ending| files::tensors_file(&plan.output, ending)));
    for (option, file) in frozen.chain(assistant.map(|file| ("assistant_lora", file))) {
        if saves.iter().any(|save| is_same(save, file)) {
            problems.refuse(
                option,
                format!("This run would replace {}, which is its {option}. Change output_name.", file.display()),
            );
        }
    }
}

fn check_layer_names(plan: &NetworkPlan, targets: &[Target], problems: &mut Problems) {
    let paths = || {
        let own = targets.iter().filter(|target| matches!(target.part, Part::Denoiser) && target.layer.is_some());
        own.filter(|target| !target.site.is_norm || plan.is_full || plan.adapts_norms)
            .map(|target| target.site.path.as_str())
    };
    plan.filter.check(&Vec::from_iter(paths()), problems);
    for name in plan.layer_names.iter().filter(|name| !paths().any(|path| names_layer(name, path))) {
        problems.refuse("lora_layers", format!(
            "lora_layers holds {name}, which ends the name of no layer that can be adapted. Use names such as to_q, attn2.to_k, to_out.0, ff.net.2 or conv1."
        ));
    }
}

fn check_buckets(dataset: &Dataset, spec: FamilySpec, problems: &mut Problems) {
    let FamilySpec { name, longest_side, .. } = spec;
    if let Some(size) = dataset.buckets().into_keys().find(|size| size.width.max(size.height) > longest_side) {
        problems.refuse("resolution", format!(
            "Some images would train at {size}, and this {name} takes sides of at most {longest_side}. Lower resolution or max_bucket_reso."
        ));
    }
}

fn check_family(plan: &Plan, spec: FamilySpec, problems: &mut Problems) {
    if let Some((place, _)) = plan.claimed_family.as_ref().filter(|(_, family)| *family != spec.kohya_version) {
        problems.add(format!(
            "{place} is on, but the model is {}. Use a config for that family, or another model.",
            spec.name
        ));
    }
}

/// A file that does not fit is refused by the memory plan.
fn name_unused_of_start(plan: &NetworkPlan, checkpoint: &Checkpoint, problems: &mut Problems) {
    let start = plan.start.as_ref().filter(|_| plan.has_modules());
    if let Some(file) = start.and_then(|(path, _)| AdapterFile::open(path, &checkpoint.targets).ok()) {
        file.warnings.into_iter().for_each(|warning| problems.warn(warning));
    }
}

/// Every training size is a whole number of the model's patches.
fn name_rounding(plan: &DataPlan, dataset: &Dataset, problems: &mut Problems) {
    for (own, &is_bucketed) in plan.datasets.iter().zip(&dataset.is_bucketed) {
        let why = format!("since this model takes multiples of {}", own.patch);
        let steps = own.buckets.zip(own.rounded_buckets()).map(|(asked, taken)| (asked.step, taken.step));
        let (width, height) = own.cropped_size();
        match steps.filter(|_| is_bucketed) {
            Some((asked, taken)) if asked != taken => {
                problems.note(format!("bucket_reso_steps is rounded from {asked} to {taken}, {why}."));
            }
            None if (width, height) != own.resolution => {
                problems.note(format!("resolution is rounded to {width}x{height}, {why}."));
            }
            _ => {}
        }
    }
}
