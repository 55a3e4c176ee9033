//! Everything that can be known about a run before a weight is read.

use std::collections::BTreeSet;
use std::path::Path;

use super::memory::{Choice, Workload};
use super::state::{self, Identity, State};
use super::team::{self, Team};
use super::{pivotal, previews, saver};
use crate::adapters::{Target, TokenNames, Tokens, check_layout};
use crate::config::{Backend, ControlPlan, DatasetPlan, NetworkPlan, Part, Plan, names_layer};
use crate::data::{Dataset, Order};
use crate::device::Device;
use crate::error::{Problems, Result};
use crate::models::{Checkpoint, Facts, Family, Size};
use crate::ops::check::calibrate;
use crate::precision::{Policy, Role};
use crate::progress::Progress;
use crate::replicas::Replicas;
use crate::sample::Request;
use crate::weights::{self, CONFIG};

/// A run whose config, dataset, model header, device and memory have all been checked.
pub struct Run {
    pub(super) plan: Plan,
    pub(super) checkpoint: Checkpoint,
    pub(super) dataset: Dataset,
    pub(super) token_names: TokenNames,
    pub(super) order: Order,
    pub(super) device: Device,
    pub(super) team: Team,
    pub(super) policy: Policy,
    pub(super) memory: Choice,
    pub(super) bands: usize,
    pub(super) state: Option<State>,
    pub(super) previews: Vec<Request>,
    pub(super) preview_bands: usize,
    model_fingerprint: String,
    pub(super) peak_bytes: u64,
    pub(super) warnings: Vec<String>,
}

impl Run {
    /// A `dry` run may be planned on a machine with no GPU.
    pub fn check(mut plan: Plan, dry: bool, replicas: &Replicas, progress: &dyn Progress) -> Result<Self> {
        let mut shared = plan.shared_options();
        shared.extend(
            [("dry_run", dry.to_string()), ("lorakiln's version", env!("CARGO_PKG_VERSION").into())]
                .map(|(what, value)| (what.into(), value)),
        );
        team::agree(&shared, replicas)?;
        (plan.data.replicas, plan.step.seed) = (replicas.place.count, replicas.leaders(&plan.step.seed)?);

        let (mut problems, mut warnings) = (Problems::default(), Vec::new());
        let device = problems.keep(team::open_device(&plan.devices, replicas)?.or_else(|error| {
            if !dry || plan.devices.backend != Backend::Auto || plan.devices.listed.iter().any(|&index| index > 0) {
                return Err(error);
            }
            warnings.push(format!("{error} This plan is for the CPU."));
            Ok(Device::cpu())
        }));
        let found = plan.resume.as_deref().and_then(|resume| problems.keep(State::find(resume, &plan.output)));
        if matches!(found, Some(None)) {
            warnings.push(format!("{} holds no state of this run, so it starts anew.", plan.output.folder.display()));
        }
        let state = found.flatten();
        state.iter().for_each(|state| plan.go_on_with_seed(state.seed()));
        let (dataset, checkpoint) = replicas
            .leader_first(|| Ok((Dataset::check(&plan.data, progress), Checkpoint::open(&plan.model, progress))))?;
        let (dataset, checkpoint) = (problems.keep(dataset), problems.keep(checkpoint));
        let found_start = problems.keep(replicas.leader_first(|| Ok(find_start(&mut plan.step.network, progress)))?);
        let mut previews = Vec::new();
        if let Some(checkpoint) = &checkpoint {
            previews = previews::requests(&plan, checkpoint.family.facts(), &mut problems);
            checkpoint.fit(&mut plan.step.network, &mut problems);
            check_layer_names(&plan.step.network.layer_names, &checkpoint.targets, &mut problems);
            problems.keep(plan.data.datasets.iter().try_for_each(|dataset| check_sides(dataset, &*checkpoint.family)));
            found_start.and_then(|()| problems.keep(checkpoint.control(&plan.step.network, 0)));
            checkpoint.family.review(&plan.step, &mut problems);
            let usual_layout = checkpoint.family.facts().usual_layout;
            if check_layout(usual_layout, &checkpoint.targets, &plan.step.network).is_ok() {
                plan.prefer_layout(usual_layout);
            }
            problems.keep(check_layout(plan.output.layout, &checkpoint.targets, &plan.step.network));
            warnings.extend(checkpoint.family.warnings().iter().cloned().chain(problems.take_warnings()));
        }
        check_output(&plan, &mut problems);
        let (Some(device), Some(mut dataset), Some(checkpoint)) = (device, dataset, checkpoint) else {
            return Err(problems.into_error());
        };
        let introduced = pivotal::introduce(&checkpoint, &plan.step, &mut dataset, &mut previews);
        let token_names = problems.keep(introduced).unwrap_or_default();
        problems.finish()?;

        warnings.extend(dataset.warnings.iter().cloned().chain(long_captions(&dataset, &*checkpoint.family)));
        if dataset.held_back().next().is_none() && plan.watch.asks_to_validate {
            warnings.push("Nothing is validated, since no validation_split holds pictures back.".into());
        }
        let order = Order::new(&dataset, &plan.data, plan.length, plan.step.seed);
        warnings.extend(settle_text_cache(&mut plan, &dataset, checkpoint.family.facts()));
        if plan.schedule.warmup.steps(order.steps) >= order.steps {
            warnings.push(format!(
                "lr_warmup_steps is not less than the run's {} steps, so the rate never reaches its height.",
                order.steps
            ));
        }
        let (team, (policy, other_precision)) =
            (Team::form(&device, replicas)?, Policy::choose(plan.step.precision, &device));
        let of_kernels =
            replicas.leader_first(|| if dry { Ok(Vec::new()) } else { calibrate(&device, policy, progress) })?;
        let of_devices = replicas.gather(&Vec::from_iter(other_precision.into_iter().chain(of_kernels)))?;
        warnings.extend(of_devices.into_iter().flatten().collect::<BTreeSet<_>>());

        warnings.iter().for_each(|warning| progress.warn(warning));
        let mut warnings = [plan.warnings.clone(), warnings].concat();

        let (mut batches, encoded) = (dataset.fullest_batches(), dataset.largest_encoded_in_training());
        if dataset.missing_class_pictures > 0 {
            let DatasetPlan { resolution: (width, height), .. } = plan.data.datasets[0];
            batches.push((Size { width, height }, dataset.batch_sizes[0]));
        }
        let heaviest = |weight: fn(&(Size, usize)) -> usize| {
            let (size, batch_size) =
                batches.iter().copied().max_by_key(weight).unwrap_or((Size { width: 0, height: 0 }, 0));
            Workload {
                checkpoint: &checkpoint,
                device: &device,
                plan: plan.step.clone(),
                size,
                batch_size: batch_size.div_ceil(plan.data.replicas),
                encoded,
                state: None,
            }
        };
        progress.begin("Planning memory", None);
        let step = heaviest(|(size, count)| size.area() * count);
        let mut memory = step.choose(plan.memory)?;
        let (preview_bands, drawing) = step.drawing(&previews, plan.memory, &mut memory)?;
        step.instead_of_offload(plan.memory, &memory).iter().for_each(|hint| progress.note(hint));
        let model_fingerprint = checkpoint.family.fingerprint();
        let mut identity = identity(&plan, &model_fingerprint, &dataset, &memory);
        if let Some(state) = &state {
            warnings.extend(state.check(&identity)?.inspect(|warning| progress.warn(warning)));
            Workload { state: Some(state), ..step }.rehearse(memory.recomputed, memory.holding.resident_bytes)?;
        }
        identity.insert("the step to resume after".into(), state.as_ref().map_or(0, State::step).to_string());
        identity.insert("the dtype that mixed_precision gives".into(), policy.activations(Role::Ordinary).to_string());
        team::agree(&identity, replicas)?;
        let (bands, encoding) = heaviest(|(size, _)| size.area()).encoding(plan.memory)?;
        let peak_bytes = encoding.needed_bytes.max(memory.footprint.needed_bytes).max(drawing.needed_bytes);
        let run = Self {
            plan,
            checkpoint,
            dataset,
            token_names,
            order,
            device,
            team,
            policy,
            memory,
            bands,
            state,
            previews,
            preview_bands,
            model_fingerprint,
            peak_bytes,
            warnings,
        };
        run.check_class_pictures().map(|_| run)
    }

    /// By the run that this one resumes.
    pub(super) fn steps_done(&self) -> usize {
        self.state.as_ref().map_or(0, State::step)
    }

    /// What must be the same in a run that resumes this one.
    pub(super) fn identity(&self) -> Identity {
        identity(&self.plan, &self.model_fingerprint, &self.dataset, &self.memory)
    }
}

/// A ControlNet to go on from may be on the Hub.
fn find_start(plan: &mut NetworkPlan, progress: &dyn Progress) -> Result<()> {
    if let (Some(ControlPlan::ControlNet), Some((path, _))) = (plan.control, &mut plan.start) {
        *path = weights::find(path, progress)?;
    }
    Ok(())
}

/// Where the run writes must be a folder, and must not be where the model is.
fn check_output(plan: &Plan, problems: &mut Problems) {
    let events = plan.watch.events.as_ref().map(|events| ("logging_dir", &events.folder));
    let class_pictures = plan.data.prior.as_ref().map(|prior| ("class_data_dir", &prior.folder));
    for (option, folder) in [Some(("output_dir", &plan.output.folder)), events, class_pictures].into_iter().flatten() {
        if folder.ancestors().any(|folder| folder.is_file()) {
            problems.add(format!("{option} ({}) is a file, or inside one. Give a folder.", folder.display()));
        }
    }
    let is_same = |a: &Path, b: &Path| a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b));
    if plan.output.saves_folders {
        let (folder, start) = (&plan.output.folder, plan.step.network.start.as_ref().map(|(path, _)| path));
        let is_controlnet = |config: serde_json::Value| config["_class_name"] == "ControlNetModel";
        if folder.join(CONFIG).exists() && !weights::read_json(&folder.join(CONFIG)).is_ok_and(is_controlnet) {
            problems.add(format!("The ControlNet would replace {}. Change output_dir.", folder.join(CONFIG).display()));
        }
        let own = [folder.clone(), saver::tensors_file(&plan.output, "")];
        if let Some(start) = start.filter(|start| own.iter().any(|own| is_same(own, start))) {
            problems.add(format!("The ControlNet would replace its start, {}. Change output_dir.", start.display()));
        }
    }
    for adapter in ["", saver::BEST].map(|ending| saver::tensors_file(&plan.output, ending)) {
        let tokens = plan.step.network.tokens.as_ref().map(|_| Tokens::beside(&adapter));
        if let Some(adapter) = tokens.into_iter().chain([adapter]).find(|file| is_same(file, &plan.model.path)) {
            problems.add(format!("The adapter would replace the model, {}. Change output_name.", adapter.display()));
        }
    }
}

fn check_layer_names(names: &[String], targets: &[Target], problems: &mut Problems) {
    let paths = || {
        let own = targets.iter().filter(|target| matches!(target.part, Part::Denoiser) && target.layer.is_some());
        own.map(|target| target.site.path.as_str())
    };
    for name in names.iter().filter(|name| !paths().any(|path| names_layer(name, path))) {
        problems.add(format!(
            "lora_layers holds {name}, which ends the name of no layer that can be adapted. Use names such as to_q, attn2.to_k, to_out.0, ff.net.2 or conv1."
        ));
    }
}

/// Every training size must be a whole number of latents.
fn check_sides(plan: &DatasetPlan, family: &dyn Family) -> Result<()> {
    match plan.buckets {
        Some(buckets) => family.facts().check_sides("bucket_reso_steps", &[buckets.step]),
        None => family.facts().check_sides("resolution", &[plan.resolution.0, plan.resolution.1]),
    }
}

fn long_captions(dataset: &Dataset, family: &dyn Family) -> Option<String> {
    let mut long = dataset.pictures.iter().filter(|picture| picture.caption.lines().any(|line| family.truncates(line)));
    let example = long.next()?.path.display();
    Some(format!(
        "{} captions are longer than the text encoders read, and lose their ends; one is that of {example}.",
        1 + long.count()
    ))
}

/// Caching text never changes a result, so where it cannot be done the encoders just stay.
fn settle_text_cache(plan: &mut Plan, dataset: &Dataset, facts: Facts) -> Option<String> {
    const MOST_BYTES: usize = 3 << 30;
    let Some(text_values) = facts.text_values else {
        plan.step.caches_text = true;
        return dataset.fixed_captions().is_none().then(|| {
            "The captions change from step to step, so each step loads the text encoders again, which is slow.".into()
        });
    };
    let why = match dataset.fixed_captions() {
        _ if !plan.step.caches_text => return None,
        None => "the captions change from step to step",
        Some(captions) if captions.len() * text_values * size_of::<f32>() > MOST_BYTES => {
            "their outputs would take over 3 GB"
        }
        Some(_) => return None,
    };
    plan.step.caches_text = false;
    Some(format!("The text encoders stay loaded in spite of cache_text_encoder_outputs, because {why}."))
}

fn identity(plan: &Plan, model: &str, dataset: &Dataset, memory: &Choice) -> Identity {
    let (network, batch_sizes) = (&plan.step.network, dataset.batch_sizes.iter().map(usize::to_string));
    let entries = [
        ("the model", model.to_owned()),
        ("the dataset (its pictures, captions, repeats, buckets or split)", dataset.fingerprint()),
        ("the adapter's layers, shapes or scales", memory.fingerprints[0].clone()),
        ("the grouping of layers by their rates", memory.fingerprints[1].clone()),
        ("network_dim", network.rank.to_string()),
        ("the DyLoRA's unit", network.dynamic_unit.map_or("none".into(), |unit| unit.to_string())),
        ("optimizer_type", plan.step.optimizer.kind.to_string()),
        (state::REPLICAS, plan.data.replicas.to_string()),
        (state::BATCH, batch_sizes.collect::<Vec<_>>().join(",")),
        (state::ACCUMULATION, plan.data.batches_per_step.to_string()),
        (state::QUANTIZE, plan.step.quantize.to_string()),
        ("use_ema", plan.step.optimizer.average_decay.is_some().to_string()),
        ("seed", plan.step.seed.to_string()),
    ];
    entries.map(|(what, value)| (what.to_owned(), value)).into()
}
