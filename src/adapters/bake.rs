//! Adds adapters' changes to the weights in a copy of their model.

use std::collections::BTreeMap;

use super::Target;
use super::blocks::network_of;
use super::dense::Dense;
use super::design::AdapterFile;
use super::joined::Group;
use super::merge::changed_groups;
use super::sum::Sum;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::weights::{ModelCopy, Weights};

pub struct Baked {
    pub layers: usize,
    /// The norm of what rounding to the model's dtypes added, over that of the change.
    pub rounding: f64,
}

fn check(target: &Target, copy: &ModelCopy) -> Result<()> {
    let path = &target.site.path;
    let network = network_of(path);
    let what = match target.site.weight.quantisation() {
        _ if copy.holds(&target.site.weight) => return Ok(()),
        Some(format) => format!(
            "is stored as {format}, and rounding to that again would lose most of the change. Give the fp16 or bf16 model"
        ),
        None => format!(
            "lies outside the file or folder that --model names. Give a model that holds it, or leave it out with FILE:1:{network}=0"
        ),
    };
    Err(Error::input(format!("The adapters change {path}, which {what}.")))
}

/// What `files` add to the gains and the biases of norms, by those tensors' names.
fn changes_to_norms(files: &[(AdapterFile, f32)]) -> BTreeMap<String, Dense> {
    let mut sums = BTreeMap::new();
    for (file, strength) in files {
        for design in file.norms().filter(|design| strength * design.weight != 0.0) {
            for (factor, ending) in design.factors.iter().zip(["weight", "bias"]) {
                let sum = sums.entry(format!("{}.{ending}", design.target.site.path));
                let sum = sum.or_insert_with(|| Dense::zeros(1, factor.columns()));
                sum.add(0, &Dense::new(1, factor.given()), strength * design.weight);
            }
        }
    }
    sums
}

/// `model` are the weights that `targets` read.
pub fn bake(
    files: &[(AdapterFile, f32)],
    targets: &[Target],
    model: &Weights,
    copy: &ModelCopy,
    progress: &dyn Progress,
) -> Result<Baked> {
    let sum = Sum::of(files.iter().map(|(file, strength)| (file, *strength)));
    let groups = changed_groups(&sum, targets)?;
    groups.iter().flat_map(Group::apart).try_for_each(|(target, _)| check(target, copy))?;
    files.iter().flat_map(|(file, _)| file.norms()).try_for_each(|design| check(&design.target, copy))?;
    let copy = copy.start(progress)?;
    for (name, mut changed) in changes_to_norms(files) {
        let stored = model.get(&name)?;
        changed.add(0, &Dense::read(stored), 1.0);
        copy.replace(stored, &mut changed.values)?;
    }
    progress.begin("Baking", Some(groups.len()));
    let mut layers = 0;
    let mut change_square = 0.0;
    let mut error_square = 0.0;
    for group in groups {
        let terms = sum.terms(&group)?;
        for (Target { site, .. }, rows) in group.apart() {
            let Some(change) = terms.within(rows) else { continue };
            let mut exact = Dense::read(&site.weight);
            exact.add(0, &change.whole(), 1.0);
            let mut error = exact.clone();
            copy.replace(&site.weight, &mut error.values)?;
            error.add(0, &exact, -1.0);
            layers += 1;
            change_square += change.dot(&change);
            error_square += error.dot(&error);
            if !error_square.is_finite() {
                let dtype = site.weight.dtype();
                return Err(Error::Run(format!("{} is not finite in {dtype}. Lower the strength.", site.path)));
            }
        }
        progress.advance("");
        progress.check_not_stopped()?;
    }
    files.iter().map(|(file, _)| &file.weights).chain([model]).try_for_each(Weights::check_unchanged)?;
    copy.finish()?;
    Ok(Baked { layers, rounding: if change_square > 0.0 { (error_square / change_square).sqrt() } else { 0.0 } })
}
