//! Layers for adapters whose model is not at hand. They have names and sizes, and no real weights.

use std::collections::{BTreeMap, HashMap};

use super::contents::{Contents, SavedModule};
use super::design::EXTRAS;
use super::joined::Group;
use super::names::{KOHYA_PAIR, plain_name, plain_names};
use super::{Naming, Target};
use crate::config::Part;
use crate::nn::Site;
use crate::weights::{Stored, Weights};

pub struct Fitted {
    pub targets: Vec<Target>,
    /// No layer had to be given another size.
    pub is_exact: bool,
}

/// By their plain names. That of the first file counts.
fn modules_of<'a>(files: &[&'a Weights]) -> BTreeMap<String, SavedModule<'a>> {
    let is_extra = |name: &str| EXTRAS.iter().flat_map(|(marks, _)| *marks).any(|mark| name.contains(mark));
    let modules = files.iter().rev().flat_map(|weights| Contents::of(weights).modules);
    let adapting = modules.filter(|module| !module.tensors.values().all(|(name, _)| is_extra(name)));
    adapting.map(|module| (plain_name(module.name), module)).collect()
}

fn resized(target: &Target, [outputs, inputs]: [usize; 2], first: usize) -> Target {
    let within = target.site.within.clone().map(|(whole, _)| (whole, first));
    Target { site: Site { outputs, inputs, within, ..target.site.clone() }, ..target.clone() }
}

/// Those of a model's `targets` that `files` change, at the sizes that the files have. `None` if a module has no target.
pub fn fit_targets(targets: &[Target], files: &[&Weights]) -> Option<Fitted> {
    let mut modules = HashMap::<_, _>::from_iter(modules_of(files));
    let mut fitted = Fitted { targets: Vec::new(), is_exact: true };
    let (norms, matrices): (Vec<_>, Vec<_>) = targets.iter().cloned().partition(|target| target.site.is_norm);
    for group in Group::all(&matrices) {
        let members = Vec::from_iter(group.members());
        let mut found = Vec::new();
        for (target, _) in &members {
            found.extend(plain_names(target).iter().filter_map(|name| Some((&target.site, modules.remove(name)?))));
        }
        let Some((site, module)) = found.first() else { continue };
        let [outputs, inputs] = module.sides(site.taps()).unwrap_or([site.outputs, site.inputs]);
        fitted.is_exact &= [outputs, inputs] == [site.outputs, site.inputs];
        // The parts of a joined layer keep their proportions.
        let scaled = |count: usize| count.saturating_mul(outputs) / site.outputs;
        let kernel =
            module.shape(KOHYA_PAIR[0]).filter(|_| site.taps() == 1).map_or(site.kernel, |down| down.get(2).map(|_| 1));
        for (target, rows) in members {
            let mut target = resized(target, [scaled(rows.end) - scaled(rows.start), inputs], scaled(rows.start));
            target.site.kernel = kernel;
            fitted.targets.push(target);
        }
    }
    let of_files = files.iter().flat_map(|weights| Contents::of(weights).modules);
    let widths = HashMap::<_, _>::from_iter(
        of_files.filter_map(|own| Some((plain_name(own.name), *own.shape("w_norm")?.first()?))),
    );
    for norm in norms {
        let width = plain_names(&norm).iter().find_map(|name| widths.get(name));
        fitted.targets.extend(width.map(|&width| resized(&norm, [width, norm.site.inputs], 0)));
    }
    modules.is_empty().then_some(fitted)
}

/// A layer for each plain LoRA module of `files`, which keeps that module's name.
pub fn targets_by_name(files: &[&Weights]) -> Vec<Target> {
    let target = |module: SavedModule| {
        let [outputs, inputs] = module.sides(1)?;
        let kernel = module.shape(KOHYA_PAIR[0])?.get(2).copied();
        let weight = Stored::uniform(0, vec![outputs, inputs], 0.0);
        Some(Target {
            site: Site { path: module.name.to_owned(), inputs, outputs, kernel, weight, within: None, is_norm: false },
            name: module.name.replace('.', "_"),
            part: Part::Denoiser,
            layer: None,
            block: None,
            naming: Naming::Usual,
            original: None,
        })
    };
    modules_of(files).into_values().filter_map(target).collect()
}
