//! What a full fine-tune will save, and whether it can.

use super::files;
use crate::config::Plan;
use crate::error::{Error, Problem, Result};
use crate::families::Checkpoint;
use crate::paths::resolved;
use crate::progress::Silent;
use crate::weights::{Location, TunedModel};

/// `None` for a run of another kind.
pub fn saves(plan: &Plan, checkpoint: &Checkpoint) -> Result<Option<TunedModel>> {
    let network = &plan.step.network;
    if !network.is_full {
        return Ok(None);
    }
    let source = Location::find(&plan.model.path, &Silent)?.on_disk();
    let model = resolved(&source);
    let output = &plan.output;
    let is_replaced = |ending: &String| {
        [output.file(ending), output.file(&format!("{ending}.safetensors"))]
            .iter()
            .any(|save| model.starts_with(resolved(save)))
    };
    let refusal =
        |option: &str, message: String| Error::input(Problem { message, option: Some(option.into()), place: None });
    if resolved(&output.folder).starts_with(&model) {
        let why = format!("output_dir lies in the model's own folder, {}. Give one outside it.", source.display());
        return Err(refusal("output_dir", why));
    }
    if files::endings(output).iter().any(is_replaced) {
        let why = format!("This run would replace its model, {}. Change output_name.", source.display());
        return Err(refusal("output_name", why));
    }
    let trained = checkpoint.tuned_weights(&checkpoint.tuned_rates(network))?;
    TunedModel::plan(&source, &checkpoint.weights(), &trained, output.precision.into()).map(Some)
}
