//! What a run needs to go on exactly where it stopped: one file, so that it is replaced whole.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Trainer, saver};
use crate::config::OutputPlan;
use crate::error::{Error, Result};
use crate::precision::LossScale;
use crate::weights::{Export, Weights};

const FORMAT: u32 = 1;
const FILE: &str = "state.safetensors";
pub const KEY: &str = "lorakiln.state";

/// What must not change between a run and its resumption, by what to call it.
pub type Identity = BTreeMap<String, String>;
pub const REPLICAS: &str = "the number of replicas";
/// Over all replicas.
pub const BATCH: &str = "the batch size";
pub const ACCUMULATION: &str = "gradient_accumulation_steps";
pub const QUANTIZE: &str = "quantize";

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    /// The steps done.
    step: usize,
    seed: u64,
    identity: Identity,
    loss_scale: LossScale,
    cohort_steps: Vec<u32>,
    /// As bits, since JSON may round.
    figures: Vec<u64>,
}

pub struct State {
    pub folder: PathBuf,
    header: Header,
}

pub fn save(folder: &Path, trainer: &mut Trainer, step: usize, identity: &Identity) -> Result<()> {
    let header = Header {
        format: FORMAT,
        step,
        seed: trainer.plan.seed,
        identity: identity.clone(),
        loss_scale: trainer.loss_scale,
        cohort_steps: trainer.optimizer.steps.clone(),
        figures: trainer.optimizer.figures().iter().map(|figure| figure.to_bits()).collect(),
    };
    let (tensors, chunks) = (trainer.optimizer.tensors(), trainer.network.parameters.chunks().len());
    let outline = tensors.iter().enumerate().map(|(index, own)| (index.to_string(), vec![own.rows() * own.columns()]));
    let words = tensors.iter().enumerate().map(|(index, tensor)| match tensor.to_vec()? {
        values if index < chunks && !values.iter().all(|value| value.is_finite()) => {
            Err(Error::Run("The adapter is not finite, so its state was not saved.".into()))
        }
        values => Ok(values),
    });
    let header = serde_json::to_string(&header).map_err(|cause| Error::unwritable(folder, cause))?;
    Export::of_bits(outline.collect(), words).write(&folder.join(FILE), HashMap::from([(KEY.into(), header)]))
}

/// Removes our file, and the folder if that was all of it.
pub fn remove(folder: &Path) {
    let _ = std::fs::remove_file(folder.join(FILE)).and_then(|()| std::fs::remove_dir(folder));
}

impl State {
    /// The state that `resume` names. `latest` gives none if the run has none yet.
    pub fn find(resume: &Path, output: &OutputPlan) -> Result<Option<Self>> {
        if resume == Path::new("latest") {
            let entries = std::fs::read_dir(&output.folder).into_iter().flatten().flatten().map(|entry| entry.path());
            let own = entries.filter(|folder| saver::names_state(output, folder) && folder.join(FILE).is_file());
            let states = own.map(|folder| Self::open(&folder)).collect::<Result<Vec<_>>>()?;
            return Ok(states.into_iter().max_by_key(Self::step));
        }
        // diffusers' name for the state of a step.
        let step = resume.file_name().and_then(|name| name.to_str()?.strip_prefix("checkpoint-")?.parse().ok());
        let ours = step.filter(|_| !resume.exists()).map(|step| output.file(&(saver::step_ending(step) + "-state")));
        Self::open(ours.as_deref().unwrap_or(resume)).map(Some)
    }

    fn open(folder: &Path) -> Result<Self> {
        let refusal = |what: &str| Error::input(format!("resume is {}, which {what}.", folder.display()));
        if !folder.join(FILE).is_file() {
            return Err(refusal(
                "is no state of lorakiln's. Give a NAME-state folder; to go on from an adapter or from another trainer's run, use network_weights",
            ));
        }
        let file = Weights::open(&folder.join(FILE))?;
        let header: serde_json::Value =
            file.metadata.get(KEY).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        if header["format"].as_u64() > Some(FORMAT.into()) {
            return Err(refusal("a later lorakiln wrote. Update lorakiln"));
        }
        let mut header: Header =
            serde_json::from_value(header).map_err(|_| refusal("is damaged. Give an earlier state"))?;
        header.identity.entry(QUANTIZE.into()).or_insert("none".into());
        Ok(Self { folder: folder.to_owned(), header })
    }

    pub fn step(&self) -> usize {
        self.header.step
    }

    pub fn seed(&self) -> u64 {
        self.header.seed
    }

    /// Says what has changed since the state was saved. With another number of replicas the batch may change too,
    /// which is worth a warning.
    pub fn check(&self, now: &Identity) -> Result<Option<String>> {
        let then = &self.header.identity;
        let differs = |what: &str| then.get(what).zip(now.get(what)).is_some_and(|(then, now)| then != now);
        let is_respread = then.get(REPLICAS).map_or("1", String::as_str) != now[REPLICAS];
        let may_change = |what: &str| is_respread && [REPLICAS, BATCH, ACCUMULATION].contains(&what);
        let changed = then.iter().filter(|(what, _)| differs(what) && !may_change(what)).map(|(what, then)| {
            // A hash tells a user nothing.
            let how = if then.len() < 64 { format!(" from {then} to {}", now[what]) } else { String::new() };
            format!(
                "Since {} was saved, {what} changed{how}. Change it back, or start a new run with network_weights.",
                self.folder.display()
            )
        });
        let changed: Vec<_> = changed.collect();
        let warning = (differs(BATCH) || differs(ACCUMULATION)).then(|| {
            format!(
                "The state has batches of {} over its replicas, and this run of {}. It goes on after step {}, in epochs of the new length.",
                then[BATCH], now[BATCH], self.header.step
            )
        });
        if changed.is_empty() { Ok(warning) } else { Err(Error::Input(changed)) }
    }

    pub fn restore(&self, trainer: &mut Trainer) -> Result<()> {
        // It is mapped only meanwhile: the run replaces this file, and Windows replaces none that is mapped.
        let file = Weights::open(&self.folder.join(FILE))?;
        let (Header { loss_scale, cohort_steps, figures, .. }, optimizer) = (&self.header, &mut trainer.optimizer);
        let misfit = || {
            Error::input(format!(
                "{} does not fit this run's optimizer_args or use_ema. Change them back.",
                self.folder.display()
            ))
        };
        if (cohort_steps.len(), figures.len(), file.tensors.len())
            != (optimizer.steps.len(), optimizer.figures().len(), optimizer.tensors().len())
        {
            return Err(misfit());
        }
        for (index, tensor) in optimizer.tensors().into_iter().enumerate() {
            let stored = Some(file.get(&index.to_string())?)
                .filter(|stored| stored.count() == tensor.rows() * tensor.columns())
                .ok_or_else(misfit)?;
            tensor.overwrite(|| stored.to_vec());
            stored.release();
        }
        optimizer.steps.clone_from(cohort_steps);
        optimizer.figures().iter_mut().zip(figures).for_each(|(figure, &bits)| *figure = f64::from_bits(bits));
        trainer.loss_scale.go_on_from(*loss_scale);
        Ok(())
    }
}
