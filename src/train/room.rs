//! Refuses a run whose saves could not be written.

use indicatif::BinaryBytes;

use super::Run;
use crate::config::Series;
use crate::device::DType;
use crate::error::{Error, Problem, Result};

fn refusal(message: String) -> Error {
    Error::input(Problem { message, option: Some("output_dir".into()), place: None })
}

impl Run {
    /// It makes no folder.
    pub(super) fn check_room(&self) -> Result<()> {
        let folder = std::path::absolute(&self.plan.output.folder).unwrap_or_default();
        let nearest = folder.ancestors().find(|folder| folder.is_dir()).unwrap_or(&folder);
        let shown = self.plan.output.folder.display();
        if let Err(cause) = tempfile::tempfile_in(nearest) {
            return Err(refusal(format!("output_dir ({shown}) cannot be written: {cause}. Choose another folder.")));
        }
        let needed = self.bytes_to_save();
        let mapped = match self.memory.maps_values {
            true => format!(
                ", with {} of values for which the host has no memory,",
                BinaryBytes(self.memory.step.host_bytes)
            ),
            false => String::new(),
        };
        // Some network file systems say that they have no size.
        match fs4::statvfs(nearest).ok().filter(|disk| disk.total_space() > 0).map(|disk| disk.available_space()) {
            Some(free) if free < needed => Err(refusal(format!(
                "The run's saves{mapped} take about {}, and the disk of output_dir ({shown}) has {} free. Make room, save less often, or keep fewer with save_last_n_steps or save_last_n_epochs.",
                BinaryBytes(needed),
                BinaryBytes(free)
            ))),
            _ => Ok(()),
        }
    }

    /// Of one adapter or model, and of one state.
    pub(super) fn bytes_of_a_save(&self) -> [u64; 2] {
        let values = self.memory.step.trainable_values as f64;
        let adapter = values * DType::from(self.plan.output.precision).size() as f64;
        let state = values * 4.0 * self.plan.step.optimizer.state_values();
        [self.tuned.as_ref().map_or(adapter as u64, |model| model.bytes), state as u64]
    }

    /// Of all the adapters and states that are still to come and that are kept, and of any values that are mapped.
    fn bytes_to_save(&self) -> u64 {
        let output = &self.plan.output;
        let [adapter, state] = self.bytes_of_a_save().map(|bytes| bytes as f64);
        let mapped = u64::from(self.memory.maps_values) * self.memory.step.host_bytes * self.plan.data.replicas as u64;
        // A whole model is too large to overlook: the best is one more, and a file is replaced only once its successor is whole.
        let has_best = self.dataset.validation_set().next().is_some();
        let spare = if self.tuned.is_some() { f64::from(has_best) * adapter + state.max(adapter) } else { 0.0 };
        let of_series = |series: Series, count: usize| {
            let saves = series.every.map_or(0, |every| count / every);
            let kept = |most: Option<usize>| saves.min(most.unwrap_or(usize::MAX)) as f64;
            kept(series.adapters_kept) * adapter
                + f64::from(output.state_with_each_save) * kept(series.states_kept) * state
        };
        let steps = self.order.steps.saturating_sub(self.steps_done());
        let by_epochs = of_series(self.saves_by_epochs(), steps.saturating_sub(1) / self.order.steps_per_epoch);
        (adapter + state + of_series(output.by_steps, steps) + by_epochs + spare) as u64 + mapped
    }
}
