//! Decodes every image, mask and control and reads every caption, so that all bad files are named before a run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;

use super::buckets::Bucketer;
use super::caption::Caption;
use super::decode::{Inspected, Opacity};
use super::file_kinds::list;
use super::found::{self, Found, Subset};
use super::listing::Listing;
use super::{ControlFile, Dataset, DatasetImage, Review, caption, conditioning, record, scan, validation_set};
use crate::cache::Cache;
use crate::config::{DataPlan, GeneratedPlan, Handling, Need};
use crate::demo;
use crate::error::{Error, Problems, Result};
use crate::progress::Progress;

/// Images in an epoch, with their repeats. More are a slip in a number.
const MOST_PER_EPOCH: usize = 20_000_000;

struct Candidate {
    file: Found,
    /// In a cycle of epochs.
    repeats: usize,
    dataset: usize,
    handling: Arc<Handling>,
}

type Inspections<'a> = HashMap<&'a Path, Inspected>;

impl Dataset {
    pub fn check(plan: &DataPlan, cache: &Cache, progress: &dyn Progress) -> Result<Self> {
        if let Some(awaited) = Self::awaited(plan) {
            return Ok(awaited);
        }
        let mut problems = Problems::default();
        let mut met = Vec::new();
        let subsets = find(plan, &mut problems, &mut met, cache, progress);
        let cycle = found::cycle(&subsets);
        let mut subsets = subsets.into_iter().peekable();
        let mut candidates = Vec::new();
        for index in 0..plan.datasets.len() {
            let own = std::iter::from_fn(|| subsets.next_if(|subset| subset.dataset == index));
            candidates.extend(balanced(own, plan, cycle, &mut problems));
        }
        let class_images = candidates.iter().filter(|found| found.handling.is_regularisation).count();
        if candidates.iter().all(|found| found.handling.is_regularisation || found.repeats == 0) {
            if candidates.len() > class_images {
                problems.add("validation_split takes every image, with its copies. Lower it, or add images.");
            }
            // Why each folder was left out is then the cause.
            problems.take_remarks().warnings.into_iter().for_each(|warning| problems.add(warning));
            return Err(problems.into_error());
        }
        name_uncaptioned(&candidates, &mut problems);

        let files = candidates
            .iter()
            .flat_map(|Candidate { file, .. }| [&file.path].into_iter().chain(&file.mask).chain(&file.controls));
        let inspected = record::inspect_all(files.map(PathBuf::as_path), &mut problems, progress);
        met.extend(check_masks(&candidates, &inspected, plan, &mut problems));
        let (bucketers, is_bucketed) = bucketers(&candidates, &inspected, plan, &mut problems);
        let checked: Vec<_> =
            candidates.par_iter().map(|found| found.check(&bucketers[found.dataset], &inspected, plan)).collect();
        let checked = Vec::from_iter(checked.into_iter().filter_map(|image| problems.keep(image)?));
        met.extend(checked.iter().flat_map(|(_, caption)| caption.met.iter().copied()));
        let has_mask = |(image, _): &(DatasetImage, _)| image.mask.is_some() || image.handling.alpha_mask;
        met.extend(checked.iter().any(has_mask).then_some(Need::Masks));
        met.extend(inspected.values().any(|image| image.has_profile).then_some(Need::ColourProfile));
        let joined =
            Vec::from_iter(checked.iter().filter(|(_, caption)| caption.is_joined).map(|(image, _)| &image.path));
        if let Some(example) = joined.first() {
            problems.note(format!(
                "{} captions have several lines, such as that of {}. Each trains whole; for kohya's first line only, set first_caption_line.",
                joined.len(),
                example.display()
            ));
        }
        let controls = checked.iter().flat_map(|(image, _)| &image.controls);
        let unaligned = Vec::from_iter(controls.filter(|own| own.own_size.is_some()).map(|own| &own.file.path));
        if let Some(files) = list(&unaligned) {
            problems.note(format!("These controls have another shape than their images, and keep it: {files}."));
        }
        let mut dataset = Self {
            review: Review::default(),
            images: checked.into_iter().map(|(image, _)| image).collect(),
            remarks: problems.take_remarks(),
            met,
            cycle,
            is_bucketed,
            batch_sizes: plan.datasets.iter().map(|dataset| dataset.batch_size * plan.replicas).collect(),
            missing_images: plan.prior().map_or(0, |prior| prior.count - class_images),
            has_prior: plan.prior().is_some(),
        };
        if dataset.in_cycle() > MOST_PER_EPOCH {
            problems.add(format!("With their repeats there are over {MOST_PER_EPOCH} images. Lower the number that starts a folder's name, num_repeats or dataset_repeats."));
        }
        problems.finish()?;
        // The demo's images are alike by design, and so are those of one prompt.
        let is_generated = plan.generated.is_some() && plan.prior().is_none();
        if !is_generated && !dataset.images.iter().all(|image| demo::has_image(&image.hash)) {
            dataset.review = Review::of(&dataset, &inspected);
        }
        let warnings = dataset.review.warnings(&dataset.validation_files());
        dataset.remarks.warnings.extend(warnings);
        Ok(dataset)
    }

    /// One with no images, if they are all generated and some are missing.
    fn awaited(plan: &DataPlan) -> Option<Self> {
        let generated = plan.generated.as_ref().filter(|own| !own.are_class_images)?;
        let missing_images = (0..generated.count as u64).filter(|&seed| !generated.path(seed).exists()).count();
        (missing_images > 0).then(|| Self {
            review: Review::default(),
            images: Arc::default(),
            remarks: Default::default(),
            met: Vec::new(),
            cycle: 1,
            is_bucketed: vec![false; plan.datasets.len()],
            batch_sizes: plan.datasets.iter().map(|dataset| dataset.batch_size * plan.replicas).collect(),
            missing_images,
            has_prior: false,
        })
    }
}

/// The images of each subset. If there are none, `problems` says why.
fn find<'a>(
    plan: &'a DataPlan,
    problems: &mut Problems,
    met: &mut Vec<Need>,
    cache: &Cache,
    progress: &dyn Progress,
) -> Vec<Subset<'a>> {
    let awaits_class_images = plan.prior().is_some_and(|prior| !prior.has_images());
    let mut subsets = Vec::new();
    for (dataset, own) in plan.datasets.iter().enumerate() {
        for subset in own.subsets.iter().filter(|subset| !(awaits_class_images && subset.handling.is_regularisation)) {
            subsets.push(Subset {
                dataset,
                plan: subset,
                files: scan::scan(subset, plan, problems, met, cache, progress),
            });
        }
    }
    let mut own = Vec::from_iter(subsets.iter_mut().filter(|subset| !subset.plan.handling.is_regularisation));
    let count = own.iter().map(|subset| subset.files.len()).sum();
    met.extend((count > plan.most_images).then_some(Need::SpareImages));
    let mut is_drawn = found::drawn(count, plan).into_iter();
    own.iter_mut().for_each(|subset| subset.files.retain(|_| is_drawn.next() == Some(true)));
    subsets.iter_mut().for_each(|subset| scan::pair(&mut subset.files, subset.plan, problems));
    validation_set::choose(&mut subsets);
    subsets.iter_mut().for_each(Subset::fill_epoch);
    subsets
}

/// The images of one dataset's `subsets`, with its regularisation images repeated to match the others.
fn balanced<'a>(
    subsets: impl Iterator<Item = Subset<'a>>,
    plan: &DataPlan,
    cycle: usize,
    problems: &mut Problems,
) -> Vec<Candidate> {
    let mut own = Vec::new();
    let mut regularisation = Vec::new();
    let mut held = Vec::new();
    for Subset { dataset, plan: subset, files } in subsets {
        let mut handling = subset.handling.clone();
        let steady = Arc::new(handling.steadied());
        if plan.prior().is_some() {
            // A step's loss is a mean over both halves, where DreamBooth's is the sum of their means.
            handling.loss_weight *= 2.0;
        }
        let handling = Arc::new(handling);
        for file in files {
            let repeats = ((file.repeats * cycle as f64).round() as usize).max(usize::from(file.repeats > 0.0));
            let (list, handling) = match repeats {
                0 => (&mut held, &steady),
                _ if handling.is_regularisation => (&mut regularisation, &handling),
                _ => (&mut own, &handling),
            };
            list.push(Candidate { file, repeats, dataset, handling: handling.clone() });
        }
    }
    let found = regularisation.len();
    let wanted = own.iter().fold(0, |sum: usize, own| sum.saturating_add(own.repeats));
    if let Some(prior) = plan.prior() {
        // As in diffusers, an epoch is as long as the longer of the two lists.
        regularisation.truncate(prior.count);
        [&mut own, &mut regularisation].into_iter().for_each(|list| balance(list, wanted.max(prior.count * cycle)));
    } else {
        balance(&mut regularisation, wanted);
        if regularisation.is_empty() && found > 0 {
            problems.add("A dataset has regularisation images and no others, so none of them would train. Move that subset into the dataset of the subject.");
        } else if regularisation.len() < found {
            problems.warn(format!(
                "{} of {found} regularisation images are left out: an epoch takes only as many as the {} training images of their dataset. Raise the repeats of those to use more.",
                found - regularisation.len(),
                wanted / cycle
            ));
        }
    }
    own.into_iter().chain(regularisation).chain(held).collect()
}

/// For each dataset, and whether it has buckets.
fn bucketers(
    candidates: &[Candidate],
    inspected: &Inspections,
    plan: &DataPlan,
    problems: &mut Problems,
) -> (Vec<Bucketer>, Vec<bool>) {
    let choose = |(index, dataset)| {
        let own = candidates.iter().filter(|found| found.dataset == index);
        let chosen =
            Bucketer::choose(dataset, own.filter_map(|found| inspected.get(&*found.file.path)).map(Inspected::size));
        if chosen.1 && dataset.buckets.is_some_and(|buckets| buckets.if_needed) {
            problems.note("The images keep their shapes, in buckets. To crop all to the resolution, as kohya does, set enable_bucket = false.");
        }
        chosen
    };
    plan.datasets.iter().enumerate().map(choose).unzip()
}

/// Refuses masks that leave nothing to learn. Returns the need for transparency, if an image meets it.
fn check_masks(
    candidates: &[Candidate],
    inspected: &Inspections,
    plan: &DataPlan,
    problems: &mut Problems,
) -> Option<Need> {
    let mut empty = Vec::new();
    let mut trained = 0;
    let mut has_transparency = false;
    for Candidate { file, handling, .. } in candidates.iter().filter(|found| found.repeats > 0) {
        let path = file.mask.as_ref().unwrap_or(&file.path);
        let Some(own) = inspected.get(path.as_path()) else { continue };
        let is_masked_by_opacity = handling.alpha_mask && file.mask.is_none();
        has_transparency |=
            handling.alpha_mask && inspected.get(&*file.path).is_some_and(|own| own.opacity != Opacity::Full);
        if !handling.is_regularisation {
            trained += 1;
            empty.extend(
                (file.mask.is_some() && own.has_no_red || is_masked_by_opacity && own.opacity == Opacity::None)
                    .then_some(path),
            );
        }
    }
    match list(&empty) {
        Some(files) if empty.len() == trained => problems.add(format!(
            "Every mask is all zero, so nothing would be learnt: {files}. A mask must be white, or red, where the subject is; under alpha_mask, opaque."
        )),
        Some(files) => problems.warn(format!("These masks are all zero, so their images teach nothing: {files}.")),
        None => {}
    }
    if plan.needs_transparency && !has_transparency && trained > 0 {
        problems.refuse(
            "masked_loss",
            "masked_loss is set, and no image has a mask or transparency. Set conditioning_data_dir, or remove it.",
        );
    }
    has_transparency.then_some(Need::Transparency)
}

impl GeneratedPlan {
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
        missing = missing.saturating_sub(image.repeats);
        is_needed
    });
    let count = images.len();
    for (index, image) in images.iter_mut().enumerate() {
        image.repeats += missing / count + usize::from(index < missing % count);
    }
}

fn name_uncaptioned(candidates: &[Candidate], problems: &mut Problems) {
    let mut bare = candidates.iter().filter(|candidate| matches!(candidate.file.caption, caption::Source::Missing(_)));
    if let Some(example) = bare.next() {
        let example = example.file.path.display();
        let which = match bare.count() {
            0 => format!("{example} has no caption"),
            others => format!("{} images have no caption, such as {example}", others + 1),
        };
        problems.warn(format!(
            "{which}. The name in a REPEATS_name folder, if any, stands in. `lorakiln caption` writes captions."
        ));
    }
}

impl Candidate {
    /// `None` if it does not decode. That has been said already, of its mask and control too.
    /// It also says whether the lines of its caption were joined.
    fn check(
        &self,
        bucketer: &Bucketer,
        inspected: &Inspections,
        plan: &DataPlan,
    ) -> Result<Option<(DatasetImage, Caption)>> {
        let Self { file, repeats, dataset, handling } = self;
        let caption = caption::read(&file.caption, &handling.captions)?;
        let Some(own) = inspected.get(&*file.path) else { return Ok(None) };
        let path = file.path.display();
        let size = own.size();
        let fit = bucketer.fit(size).ok_or_else(|| {
            Error::input(format!("{path} is {size}, too small for any bucket. Remove it, or lower bucket_reso_steps."))
        })?;
        let decoded = |path| Some((path, inspected.get(path)?));
        let mask = file.mask.as_deref().and_then(decoded);
        let mask = mask.map(|found| conditioning::check("mask", found, (&file.path, own))).transpose()?;
        if plan.has_control_network && file.controls.len() > 1 {
            return Err(Error::input(format!(
                "{path} has several controls, and a control network reads one. Keep one."
            )));
        }
        let control = |found @ (path, control): (&Path, &Inspected)| match conditioning::check(
            "control",
            found,
            (&file.path, own),
        ) {
            Ok(file) => Ok(ControlFile { file, own_size: None }),
            Err(error) if plan.has_control_network => Err(error),
            Err(_) => {
                let size = control.size().at_area_of(fit.framing.target, plan.datasets[*dataset].patch);
                Ok(ControlFile { file: control.at(path), own_size: Some(size) })
            }
        };
        let controls =
            file.controls.iter().map(PathBuf::as_path).filter_map(decoded).map(control).collect::<Result<_>>()?;
        let image = DatasetImage {
            path: file.path.clone(),
            folder: file.folder.clone(),
            caption: caption.text.clone(),
            origin: caption.origin,
            repeats: *repeats,
            dataset: *dataset,
            handling: handling.clone(),
            fit,
            hash: own.hash,
            mask,
            controls,
        };
        Ok(Some((image, caption)))
    }
}
