//! What a run needs to go on exactly where it stopped: one file, so that it is replaced whole.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::identity::Identity;
use super::{Trainer, files, format_1};
use crate::config::{OutputPlan, StoredOptions};
use crate::error::{Error, Result};
use crate::precision::LossScale;
use crate::weights::{Export, Weights};

const FORMAT: u32 = 2;
pub const FILE: &str = "state.safetensors";
pub const KEY: &str = "lorakiln.state";

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// That of its file.
    pub format: u32,
    /// The steps done.
    pub step: usize,
    pub seed: u64,
    pub identity: Identity,
    /// Version 1 has none.
    #[serde(default)]
    options: Option<StoredOptions>,
    loss_scale: LossScale,
    group_steps: Vec<u32>,
    /// As bits, since JSON may round.
    optimizer_scalars: Vec<u64>,
}

impl Header {
    /// Of any version up to this one.
    pub fn read(file: &Weights) -> Result<Self> {
        let refusal = |what: &str| Error::input(format!("The resume state {} {what}.", file.origin));
        let header: serde_json::Value =
            file.metadata.get(KEY).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let header = match header["format"].as_u64() {
            Some(1) => format_1::migrate(&header),
            Some(later) if later > FORMAT.into() => return Err(refusal("is from a later lorakiln. Update lorakiln")),
            _ => Some(header),
        };
        header
            .and_then(|header| serde_json::from_value(header).ok())
            .ok_or_else(|| refusal("is damaged. Give an earlier state"))
    }
}

pub struct State {
    pub folder: PathBuf,
    pub header: Header,
}

pub fn save(
    folder: &Path,
    trainer: &mut Trainer,
    step: usize,
    identity: Identity,
    options: StoredOptions,
) -> Result<()> {
    let header = Header {
        format: FORMAT,
        step,
        seed: trainer.plan.seed,
        identity,
        options: Some(options),
        loss_scale: trainer.loss_scale,
        group_steps: trainer.optimizer.steps.clone(),
        optimizer_scalars: trainer.optimizer.scalars().iter().map(|scalar| scalar.to_bits()).collect(),
    };
    let on_host = trainer.optimizer.host_state().to_vec();
    let tensors = trainer.optimizer.tensors();
    let chunks = trainer.network.parameters.chunks().len();
    let lengths = tensors.iter().map(|own| own.rows() * own.columns()).chain(on_host.iter().map(Vec::len));
    let outline = Vec::from_iter(lengths.enumerate().map(|(index, length)| (index.to_string(), vec![length])));
    let words = tensors.iter().enumerate().map(|(index, tensor)| match tensor.to_vec()? {
        values if index < chunks && !values.iter().all(|value| value.is_finite()) => {
            Err(Error::Run("The adapter is not finite, so its state was not saved.".into()))
        }
        values => Ok(values),
    });
    let header = serde_json::to_string(&header).map_err(|cause| Error::unwritable(folder, cause))?;
    Export::of_bits(outline, words.chain(on_host.into_iter().map(Ok)))
        .write(&folder.join(FILE), HashMap::from([(KEY.into(), header)]))
}

/// `None` if `folder` holds no state that can be read.
pub fn step_of(folder: &Path) -> Option<usize> {
    State::open(folder).ok().map(|state| state.step())
}

/// Removes our file, and the folder if that was all of it.
pub fn remove(folder: &Path) {
    let _ = std::fs::remove_file(folder.join(FILE)).and_then(|()| std::fs::remove_dir(folder));
}

impl State {
    /// The state that `resume` names. `latest` gives none if the run has none yet.
    pub fn find(resume: &Path, output: &OutputPlan) -> Result<Option<Self>> {
        if resume == Path::new("latest") {
            let folders = files::endings(output).into_iter().map(|ending| files::state_folder(output, &ending));
            let own = folders.filter(|folder| folder.join(FILE).is_file());
            let states = own.map(|folder| Self::open(&folder)).collect::<Result<Vec<_>>>()?;
            return Ok(states.into_iter().max_by_key(Self::step));
        }
        // diffusers' name for the state of a step.
        let step = resume.file_name().and_then(|name| name.to_str()?.strip_prefix("checkpoint-")?.parse().ok());
        let ours = step.filter(|_| !resume.exists()).map(|step| files::state_folder(output, &files::step_ending(step)));
        Self::open(ours.as_deref().unwrap_or(resume)).map(Some)
    }

    pub fn open(folder: &Path) -> Result<Self> {
        if !folder.join(FILE).is_file() {
            return Err(Error::input(format!(
                "resume is {}, which is no state of lorakiln's. Give a NAME-state folder; to go on from an adapter or from another trainer's run, use network_weights.",
                folder.display()
            )));
        }
        Ok(Self { header: Header::read(&Weights::open(&folder.join(FILE))?)?, folder: folder.to_owned() })
    }

    pub fn step(&self) -> usize {
        self.header.step
    }

    pub fn seed(&self) -> u64 {
        self.header.seed
    }

    pub fn options(&self) -> Option<&StoredOptions> {
        self.header.options.as_ref()
    }

    pub fn restore(&self, trainer: &mut Trainer) -> Result<()> {
        // It is mapped only meanwhile: the run replaces this file, and Windows replaces none that is mapped.
        let file = Weights::open(&self.folder.join(FILE))?;
        let Header { loss_scale, group_steps, optimizer_scalars: scalars, .. } = &self.header;
        let optimizer = &mut trainer.optimizer;
        let on_device = optimizer.tensors().len();
        let misfit = || {
            Error::input(format!(
                "{} does not fit this run's optimizer_args or use_ema. Change them back.",
                self.folder.display()
            ))
        };
        if (group_steps.len(), scalars.len(), file.tensors.len())
            != (optimizer.steps.len(), optimizer.scalars().len(), on_device + optimizer.host_state().len())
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
        // On the meta device it is empty.
        for (index, own) in (on_device..).zip(optimizer.host_state()).filter(|(_, own)| !own.is_empty()) {
            let stored = file.get(&index.to_string())?;
            *own = Some(stored).filter(|stored| stored.count() == own.len()).ok_or_else(misfit)?.to_vec();
        }
        optimizer.steps.clone_from(group_steps);
        optimizer.scalars().iter_mut().zip(scalars).for_each(|(scalar, &bits)| *scalar = f64::from_bits(bits));
        trainer.network.whole.refresh();
        trainer.loss_scale.go_on_from(*loss_scale);
        Ok(())
    }
}
