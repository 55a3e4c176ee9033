//! Decodes every image, mask and control and reads every caption, so that all bad files are named before a run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;

use super::buckets::Bucketer;
use super::decode::Inspected;
use super::found::Found;
use super::listing::Listing;
use super::scan;
use super::validation_set::hold_back;
use super::{Dataset, DatasetImage, caption, conditioning, record};
use crate::cache::Cache;
use crate::config::{DataPlan, Handling, PriorPlan};
use crate::error::{Error, Problems, Result};
use crate::progress::Progress;

/// Images in an epoch, with their repeats, whose order still fits in memory.
const MOST_PER_EPOCH: usize = 20_000_000;

struct Candidate {
    file: Found,
    dataset: usize,
    handling: Arc<Handling>,
}

impl Dataset {
    pub fn check(plan: &DataPlan, cache: &Cache, progress: &dyn Progress) -> Result<Self> {
        let mut problems = Problems::default();
        let mut warnings = Vec::new();
        let mut candidates = Vec::new();
        let mut room = plan.most_images;
        for index in 0..plan.datasets.len() {
            candidates.extend(find(index, plan, &mut room, &mut problems, &mut warnings, cache, progress));
        }
        let class_images = candidates.iter().filter(|found| found.handling.is_regularisation).count();
        if candidates.iter().all(|found| found.handling.is_regularisation || found.file.repeats == 0) {
            if candidates.len() > class_images {
                problems.add("validation_split takes every image. Lower it, or add images.");
            }
            // Why each folder was left out is then the cause.
            warnings.into_iter().for_each(|warning| problems.add(warning));
            return Err(problems.into_error());
        }
        warnings.extend(uncaptioned(&candidates));

        let files = candidates
            .iter()
            .flat_map(|Candidate { file, .. }| [Some(&*file.path), file.mask.as_deref(), file.control.as_deref()]);
        let inspected = record::inspect_all(files.flatten(), &mut problems, progress);
        let bucketers: Vec<_> = plan.datasets.iter().map(Bucketer::new).collect();
        let checked: Vec<_> =
            candidates.par_iter().map(|found| found.check(&bucketers[found.dataset], &inspected)).collect();
        let dataset = Self {
            images: checked.into_iter().filter_map(|image| problems.keep(image)?).collect(),
            warnings,
            batch_sizes: plan.datasets.iter().map(|dataset| dataset.batch_size * plan.replicas).collect(),
            missing_class_images: plan.prior.as_ref().map_or(0, |prior| prior.count - class_images),
            has_prior: plan.prior.is_some(),
        };
        if dataset.with_repeats() > MOST_PER_EPOCH {
            problems.add(format!("With their repeats there are over {MOST_PER_EPOCH} images. Lower the number that starts a folder's name, num_repeats or dataset_repeats."));
        }
        problems.finish().map(|()| dataset)
    }
}

/// The images of one dataset. If there are none, `problems` or `warnings` say why.
/// `room` is how many more images `max_train_samples` allows.
fn find(
    index: usize,
    plan: &DataPlan,
    room: &mut usize,
    problems: &mut Problems,
    warnings: &mut Vec<String>,
    cache: &Cache,
    progress: &dyn Progress,
) -> Vec<Candidate> {
    let mut own = Vec::new();
    let mut regularisation = Vec::new();
    let mut held = Vec::new();
    for subset in &plan.datasets[index].subsets {
        let mut handling = subset.handling.clone();
        let steady = Arc::new(handling.steadied());
        if let Some(prior) = &plan.prior {
            // A step's loss is a mean over both halves, where DreamBooth's is the sum of their means.
            handling.loss_weight *= 2.0;
            if handling.is_regularisation && !prior.has_images() {
                continue;
            }
        }
        let most = if handling.is_regularisation { usize::MAX } else { *room };
        if most == 0 {
            continue;
        }
        let handling = Arc::new(handling);
        let mut files = scan::scan(subset, most, problems, warnings, cache, progress);
        *room -= if handling.is_regularisation { 0 } else { files.len() };
        hold_back(&mut files, subset.validation_set);
        for file in files {
            let (list, handling) = match file.repeats {
                0 => (&mut held, &steady),
                _ if handling.is_regularisation => (&mut regularisation, &handling),
                _ => (&mut own, &handling),
            };
            list.push(Candidate { file, dataset: index, handling: handling.clone() });
        }
    }
    let found = regularisation.len();
    let wanted = own.iter().fold(0, |sum: usize, own| sum.saturating_add(own.file.repeats));
    if let Some(prior) = &plan.prior {
        // As in diffusers, an epoch is as long as the longer of the two lists.
        regularisation.truncate(prior.count);
        [&mut own, &mut regularisation].into_iter().for_each(|list| balance(list, wanted.max(prior.count)));
    } else {
        balance(&mut regularisation, wanted);
        if regularisation.len() < found {
            warnings.push(format!(
                "{} of {found} regularisation images are left out: an epoch takes only as many as the {wanted} training images of their dataset. Raise the repeats of those to use more.",
                found - regularisation.len()
            ));
        }
    }
    own.into_iter().chain(regularisation).chain(held).collect()
}

impl PriorPlan {
    /// A folder that cannot be read counts as having some, so that the scan says why.
    fn has_images(&self) -> bool {
        self.folder.exists()
            && Listing::read(&self.folder, "").map_or(true, |listing| listing.images().next().is_some())
    }
}

/// As kohya does: takes images with their own repeats until there are `wanted`, and then repeats each in turn.
fn balance(images: &mut Vec<Candidate>, wanted: usize) {
    let mut missing = wanted;
    images.retain(|image| {
        let is_needed = missing > 0;
        missing = missing.saturating_sub(image.file.repeats);
        is_needed
    });
    let count = images.len();
    for (index, image) in images.iter_mut().enumerate() {
        image.file.repeats += missing / count + usize::from(index < missing % count);
    }
}

fn uncaptioned(candidates: &[Candidate]) -> Option<String> {
    let mut bare = candidates.iter().filter(|candidate| matches!(candidate.file.caption, caption::Source::Missing(_)));
    let example = bare.next()?.file.path.display();
    Some(format!(
        "{} images have no caption, such as {example}. Their caption is the name in their REPEATS_name folder, if any.",
        1 + bare.count()
    ))
}

impl Candidate {
    /// `None` if it does not decode. That has been said already, of its mask and control too.
    fn check(&self, bucketer: &Bucketer, inspected: &HashMap<&Path, Inspected>) -> Result<Option<DatasetImage>> {
        let Self { file, dataset, handling } = self;
        let caption = caption::read(&file.caption, &handling.captions)?;
        let Some(own) = inspected.get(&*file.path) else { return Ok(None) };
        let path = file.path.display();
        let size = own.size();
        let fit = bucketer.fit(size).ok_or_else(|| {
            Error::input(format!("{path} is {size}, too small for any bucket. Remove it, or lower bucket_reso_steps."))
        })?;
        let check = |role: &str, path: &Option<PathBuf>| {
            let found = path.as_deref().and_then(|path| Some((path, inspected.get(path)?)));
            found.map(|found| conditioning::check(role, found, (&file.path, own))).transpose()
        };
        let mask = check("mask", &file.mask)?;
        let control = check("control", &file.control)?;
        Ok(Some(DatasetImage {
            path: file.path.clone(),
            folder: file.folder.clone(),
            caption,
            repeats: file.repeats,
            dataset: *dataset,
            handling: handling.clone(),
            fit,
            hash: own.hash,
            mask,
            control,
        }))
    }
}
