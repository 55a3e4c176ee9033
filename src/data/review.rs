//! What would spoil a run, though it can be trained: copies, small or badly cropped images, and poor captions.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::caption::Origin;
use super::decode::Inspected;
use super::file_kinds::list;
use super::{Dataset, DatasetImage, duplicates};

const MOST_ENLARGEMENT: f64 = 1.5;
/// Of an image's area.
const LEAST_KEPT: f64 = 2.0 / 3.0;
const GROUPS_SHOWN: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    Duplicate,
    TooSmall,
    Cropped,
    NoCaption,
    EmptyCaption,
    SameCaption,
    SmallBucket,
}

impl Flaw {
    pub fn label(self) -> &'static str {
        match self {
            Self::Duplicate => "duplicate",
            Self::TooSmall => "enlarged by more than half",
            Self::Cropped => "over a third is cropped",
            Self::NoCaption => "no caption",
            Self::EmptyCaption => "empty caption",
            Self::SameCaption => "same caption as another image",
            Self::SmallBucket => "bucket smaller than the batch",
        }
    }

    /// The start of a warning that lists the images.
    fn warning(self) -> Option<&'static str> {
        Some(match self {
            Self::TooSmall => {
                "are enlarged by more than half, which teaches blur. Use larger ones, lower resolution, or set bucket_no_upscale"
            }
            Self::Cropped => {
                "lose over a third to cropping. Crop them yourself, or set enable_bucket and widen the buckets' range"
            }
            Self::EmptyCaption => "have an empty caption file. Fill it, or remove it and run `lorakiln caption`",
            Self::SameCaption => {
                "have the same caption as another, so what differs between them is learnt as one thing. Describe each"
            }
            Self::SmallBucket => {
                "are in buckets smaller than the batch, where each weighs more. Lower train_batch_size, or raise their repeats"
            }
            // These have warnings of their own.
            Self::Duplicate | Self::NoCaption => return None,
        })
    }
}

#[derive(Default)]
pub struct Review {
    pub duplicates: Vec<Vec<PathBuf>>,
    flaws: BTreeMap<Flaw, BTreeSet<PathBuf>>,
}

impl Review {
    pub(super) fn of(dataset: &Dataset, inspected: &HashMap<&Path, Inspected>) -> Self {
        // An image may train at several resolutions.
        let files = Vec::from_iter(BTreeSet::from_iter(dataset.images.iter().map(|image| &image.path)));
        let thumbnails = files.iter().map(|file| &inspected[file.as_path()]).map(|own| (own.hash, &own.thumbnail));
        let groups = duplicates::find(&Vec::from_iter(thumbnails)).into_iter();
        let duplicates =
            Vec::from_iter(groups.map(|group| Vec::from_iter(group.iter().map(|&index| files[index].clone()))));

        let mut flaws = BTreeMap::<_, BTreeSet<_>>::new();
        let mut mark = |flaw, path: &PathBuf| flaws.entry(flaw).or_default().extend([path.clone()]);
        duplicates.iter().flatten().for_each(|path| mark(Flaw::Duplicate, path));
        let mut by_caption = HashMap::<_, HashSet<_>>::new();
        for image in dataset.images.iter() {
            own_flaws(image).for_each(|flaw| mark(flaw, &image.path));
            // Regularisation images share a caption by design, and a control says what differs.
            if image.origin == Origin::OwnFile && !image.handling.is_regularisation && image.controls.is_empty() {
                by_caption.entry(&image.caption).or_default().insert(&image.path);
            }
        }
        by_caption
            .into_values()
            .filter(|paths| paths.len() > 1)
            .flatten()
            .for_each(|path| mark(Flaw::SameCaption, path));
        for group in dataset.groups().iter().filter(|group| !group.is_prior && group.len() < group.batch_size) {
            group.images.iter().for_each(|&(index, _)| mark(Flaw::SmallBucket, &dataset.images[index].path));
        }
        Self { duplicates, flaws }
    }

    pub fn images_with(&self, flaw: Flaw) -> Vec<&PathBuf> {
        self.flaws.get(&flaw).into_iter().flatten().collect()
    }

    pub fn flaws_of(&self, image: &Path) -> impl Iterator<Item = Flaw> {
        self.flaws.iter().filter(move |(_, images)| images.contains(image)).map(|(&flaw, _)| flaw)
    }

    pub(super) fn warnings(&self, validation_set: &[&Path]) -> Vec<String> {
        let validation_set = HashSet::<&Path>::from_iter(validation_set.iter().copied());
        let (leaking, others) = self.duplicates.iter().partition::<Vec<_>, _>(|group| {
            (1..group.len()).contains(&group.iter().filter(|path| validation_set.contains(path.as_path())).count())
        });
        let of_groups = [
            (others, "are duplicates or near duplicates, which are learnt more than the rest"),
            (
                leaking,
                "have copies in both the training and the validation set, so the validation loss hides overfitting",
            ),
        ];
        let of_groups = of_groups.into_iter().filter(|(groups, _)| !groups.is_empty()).map(|(groups, what)| {
            let shown = Vec::from_iter(groups.iter().take(GROUPS_SHOWN).filter_map(|group| list(group)));
            let more = if groups.len() > GROUPS_SHOWN { "; and more, which `lorakiln dataset` shows" } else { "" };
            format!("These groups of images {what}. Keep one of each: {}{more}.", shown.join("; "))
        });
        let of_images = self.flaws.iter().filter_map(|(flaw, images)| {
            Some(format!("These images {}: {}.", flaw.warning()?, list(&Vec::from_iter(images))?))
        });
        of_groups.chain(of_images).collect()
    }
}

fn own_flaws(image: &DatasetImage) -> impl Iterator<Item = Flaw> {
    let resized = image.fit.resized.area() as f64;
    let enlargement = (resized / image.fit.framing.original.area() as f64).sqrt();
    let kept = image.fit.framing.target.area() as f64 / resized;
    let flaws = [
        (Flaw::TooSmall, enlargement > MOST_ENLARGEMENT),
        (Flaw::Cropped, kept < LEAST_KEPT),
        (Flaw::NoCaption, image.origin == Origin::Missing),
        (Flaw::EmptyCaption, image.origin == Origin::EmptyFile && !image.handling.is_regularisation),
    ];
    flaws.into_iter().filter_map(|(flaw, applies)| applies.then_some(flaw))
}
