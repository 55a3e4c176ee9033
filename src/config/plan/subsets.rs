//! Where each subset's images are, and what happens to them on their way into a step.

use std::path::PathBuf;

use serde::Serialize;

use super::{CaptionPlan, GeneratedPlan};
use crate::config::dataset_config::Level;
use crate::config::options::{IMAGE_COLUMN, Interpolation, Options};
use crate::config::tracked::{Need, When};
use crate::error::Problems;

/// Images from one place that are treated alike.
#[derive(Clone)]
pub struct SubsetPlan {
    pub source: Source,
    /// The option that gave the source, for messages.
    pub origin: String,
    pub repeats: f64,
    /// It beats all repeats.
    pub images_per_epoch: Option<f64>,
    pub has_subfolders: bool,
    pub dates_are_repeats: bool,
    /// The caption of an image that has none.
    pub class_tokens: Option<String>,
    /// If not, `class_tokens` is the caption of every image.
    pub reads_captions: bool,
    pub captions_are_names: bool,
    pub shared_caption: Option<PathBuf>,
    pub skips_uncaptioned: bool,
    pub caption_extension: Option<String>,
    pub caption_column: Option<String>,
    pub image_column: String,
    pub mask_folder: Option<PathBuf>,
    pub has_masks_beside: bool,
    pub controls: Option<Controls>,
    /// Those with further controls.
    pub reference_folders: Vec<PathBuf>,
    pub handling: Handling,
    /// The share of its images in the validation set, and the seed that chooses them.
    pub validation_set: (f64, u64),
}

impl SubsetPlan {
    /// Those that hold its controls, in their order, each with its option.
    pub fn control_folders(&self) -> impl Iterator<Item = (&PathBuf, &'static str)> {
        let first = if let Some(Controls::Folder(folder)) = &self.controls { Some(folder) } else { None };
        let others = self.reference_folders.iter().filter(|_| self.controls.is_some());
        first
            .map(|folder| (folder, "conditioning_data_dir"))
            .into_iter()
            .chain(others.map(|folder| (folder, "reference_data_dirs")))
    }
}

#[derive(Clone, PartialEq)]
pub enum Source {
    /// `REPEATS_name` folders, or images.
    Tree(PathBuf),
    /// Images, whatever the folder's name.
    Folder(PathBuf),
    /// A file that lists images and their captions, and the folder that its paths start from.
    Manifest { file: PathBuf, folder: PathBuf },
    /// A dataset as the `datasets` library knows it, by its path or its Hub id.
    Named { name: PathBuf, config: Option<String> },
}

/// Where the control of each image is.
#[derive(Clone)]
pub enum Controls {
    /// Under OneTrainer's name.
    Beside,
    /// Under the image's stem.
    Folder(PathBuf),
    Column(String),
}

/// What happens to an image on its way into a step. Its fields' names are hashed into a resume state.
#[derive(Clone, Serialize)]
pub struct Handling {
    pub captions: CaptionPlan,
    pub flip: bool,
    pub random_crop: bool,
    pub vary_colour: bool,
    /// The most, in degrees.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotation: Option<f32>,
    pub interpolation: Interpolation,
    pub alpha_mask: bool,
    pub is_regularisation: bool,
    pub loss_weight: f32,
    /// Its target is the base model's own prediction.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_preserved: bool,
    #[serde(skip)]
    pub ignores_profile: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_mask_weight: Option<f32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub normalizes_mask: bool,
    /// The adapter's, unless it is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strength: Option<f32>,
}

impl Handling {
    /// For an image that must look the same each time.
    pub fn steadied(&self) -> Self {
        Self {
            captions: self.captions.steadied(),
            flip: false,
            random_crop: false,
            vary_colour: false,
            rotation: None,
            ..*self
        }
    }
}

impl Options {
    /// The subsets of a run that has no dataset config.
    pub(super) fn own_subsets(&self, generated: Option<&GeneratedPlan>, problems: &mut Problems) -> Vec<SubsetPlan> {
        let name = self.data.dataset_name.read();
        let config = self.data.dataset_config_name.read_if(When::holds(name.is_some(), "without dataset_name"));
        let sources = [
            (name.map(|name| Source::Named { name, config }), "dataset_name"),
            (self.manifest(), "in_json"),
            (
                self.data.train_data_dir.read().filter(|_| self.data.in_json.is_none()).map(Source::Tree),
                "train_data_dir",
            ),
            (self.data.instance_data_dir.read().map(Source::Tree), "instance_data_dir"),
            (generated.map(|own| Source::Folder(own.folder.clone())), "slider_target"),
        ];
        let mut sources = sources.into_iter().filter_map(|(source, origin)| Some((source?, origin)));
        let images = sources.next().map(|(source, origin)| self.subset(source, origin.into(), false));
        match (&images, sources.next()) {
            (None, _) => problems.refuse("train_data_dir", "train_data_dir is not set. Set it in the config, or pass --train_data_dir, --dataset_name or --dataset_config."),
            (Some(first), Some((_, second))) => {
                problems.add(format!("{} and {second} both give the images. Remove one of them.", first.origin));
            }
            _ => {}
        }
        let regularisation = self.data.reg_data_dir.read().map(|folder| SubsetPlan {
            repeats: 1.0,
            images_per_epoch: None,
            mask_folder: None,
            controls: None,
            ..self.subset(Source::Tree(folder), "reg_data_dir".into(), true)
        });
        self.with_dreambooth(images).chain(regularisation).collect()
    }

    pub(super) fn controls(&self) -> Option<Controls> {
        let folder = self.augmentation.conditioning_data_dir.read().filter(|_| !self.augmentation.masked_loss.read());
        let column = self.data.conditioning_image_column.read();
        let is_open = When::holds(folder.is_none() && column.is_none(), "where another option gives the controls");
        let beside = self.augmentation.controls_beside_images.read_if(is_open).then_some(Controls::Beside);
        folder.map(Controls::Folder).or(column.map(Controls::Column)).or(beside)
    }

    fn manifest(&self) -> Option<Source> {
        let file = self.data.in_json.read()?;
        Some(Source::Manifest {
            folder: self.data.train_data_dir.read().unwrap_or_else(|| file.with_file_name(".")),
            file,
        })
    }

    pub(super) fn subset(&self, source: Source, origin: String, is_regularisation: bool) -> SubsetPlan {
        let split =
            self.watching.validation_split.read_if(When::holds(!is_regularisation, "for regularisation images")).0;
        let split_seed = self.watching.validation_seed.read_if(When::holds(split > 0.0, "without validation_split"));
        let weight =
            self.data.prior_loss_weight.read_if(When::holds(is_regularisation, "without regularisation images"));
        let per_epoch = self.data.images_per_epoch.read().map(|count| count.0).filter(|&count| count > 0.0);
        let least_mask_weight = self.augmentation.min_mask_weight.read_if(Need::Masks).0 as f32;
        let strength = self.data.network_multiplier.read_if(self.with_modules()).0 as f32;
        let is_tree = matches!(source, Source::Tree(_));
        SubsetPlan {
            source,
            origin,
            dates_are_repeats: self
                .data
                .dates_are_repeats
                .read_if(When::holds(is_tree, "without REPEATS_name folders").and(Need::DatedFolder)),
            repeats: self.data.dataset_repeats.read_if(When::holds(per_epoch.is_none(), "beside images_per_epoch")).0,
            images_per_epoch: per_epoch,
            has_subfolders: self.data.include_subfolders.read_if(Need::Subfolders),
            captions_are_names: self.captions.caption_from_filename.read(),
            shared_caption: self
                .captions
                .shared_caption_file
                .read_if(When::holds(!*self.captions.caption_from_filename, "under caption_from_filename")),
            skips_uncaptioned: self.captions.skip_uncaptioned.read_if(Need::Uncaptioned),
            has_masks_beside: self.augmentation.masks_beside_images.read_if(Need::MaskFilesBeside),
            class_tokens: None,
            reads_captions: true,
            validation_set: (if is_regularisation { 0.0 } else { split }, split_seed),
            caption_extension: self
                .captions
                .caption_extension
                .read_if(Need::CaptionFiles)
                .map(|ending| ending.trim().trim_start_matches('.').to_owned()),
            caption_column: self.captions.caption_column.read_if(Need::CaptionTable),
            image_column: if is_regularisation {
                IMAGE_COLUMN.into()
            } else {
                self.data.image_column.read_if(Need::CaptionTable)
            },
            mask_folder: self
                .augmentation
                .conditioning_data_dir
                .read()
                .filter(|_| self.augmentation.masked_loss.read()),
            controls: self.controls(),
            reference_folders: self.augmentation.reference_data_dirs.read_if(When::holds(
                self.controls().is_some(),
                "where the images have no first control, as conditioning_data_dir gives",
            )),
            handling: Handling {
                captions: CaptionPlan { adds_trigger: !is_regularisation, ..self.captions() },
                flip: self.augmentation.flip_aug.read(),
                random_crop: self.augmentation.random_crop.read_if(Need::Cropping),
                rotation: Some(self.augmentation.random_rotation.read().min(180.0) as f32).filter(|&most| most > 0.0),
                vary_colour: self.augmentation.color_aug.read(),
                interpolation: self.data.resize_interpolation.read(),
                alpha_mask: self.augmentation.alpha_mask.read_if(Need::Transparency),
                is_regularisation,
                loss_weight: (self.data.loss_weight.read() * if is_regularisation { weight } else { 1.0 }) as f32,
                is_preserved: false,
                least_mask_weight: Some(least_mask_weight).filter(|&weight| weight > 0.0),
                normalizes_mask: self.augmentation.normalize_mask.read_if(Need::Masks),
                strength: Some(strength).filter(|&strength| strength != 1.0),
                ignores_profile: self.data.ignore_color_profile.read_if(Need::ColourProfile),
            },
        }
    }
}

pub(super) fn listed_subsets(levels: Vec<Level>, problems: &mut Problems) -> Vec<SubsetPlan> {
    let mut subsets = Vec::<SubsetPlan>::new();
    for Level { options, class_tokens, is_reg, is_preserved, place } in levels {
        match options.manifest().or(options.data.train_data_dir.read().map(Source::Folder)) {
            None => problems.add(format!("There is no image_dir in {place}. Add one.")),
            Some(source) if subsets.iter().any(|earlier| earlier.source == source) => {
                problems.warn(format!("The {place} is left out, as in kohya: an earlier one has the same images."));
            }
            Some(source) => {
                let origin = format!("image_dir in {place}");
                let mut subset = SubsetPlan { class_tokens, ..options.subset(source, origin, is_reg) };
                if is_preserved {
                    subset.handling.is_preserved = true;
                    subset.validation_set.0 = 0.0;
                }
                subsets.push(subset);
            }
        }
    }
    subsets
}
