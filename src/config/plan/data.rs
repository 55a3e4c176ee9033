//! Which images train, at what size, and in what batches.

use std::path::PathBuf;

use serde::Serialize;

use super::CaptionPlan;
use crate::config::dataset_config::{self, Level};
use crate::config::options::{DatasetConfig, IMAGE_COLUMN, Interpolation, Options};
use crate::config::prompts::SamplePrompt;
use crate::config::reader::Reader;
use crate::config::setting::Resolution;
use crate::error::Problems;

pub struct DataPlan {
    /// Never empty. A batch holds the images of one.
    pub datasets: Vec<DatasetPlan>,
    pub batches_per_step: usize,
    /// A batch is this many times as large as each dataset says, and each replica takes its part.
    pub replicas: usize,
    /// Only the first this many images are taken, beside those for regularisation.
    pub most_images: usize,
    pub prior: Option<PriorPlan>,
}

/// DreamBooth's class images. They are the regularisation subset of the only dataset.
pub struct PriorPlan {
    pub folder: PathBuf,
    pub count: usize,
    /// What generates those that are missing.
    pub prompt: SamplePrompt,
}

pub struct DatasetPlan {
    /// Width and height.
    pub resolution: (usize, usize),
    pub buckets: Option<Buckets>,
    pub batch_size: usize,
    pub subsets: Vec<SubsetPlan>,
}

/// Images from one place that are treated alike.
pub struct SubsetPlan {
    pub source: Source,
    /// The option that gave the source, for messages.
    pub origin: String,
    pub repeats: usize,
    /// The caption of an image that has none.
    pub class_tokens: Option<String>,
    /// If not, `class_tokens` is the caption of every image.
    pub reads_captions: bool,
    pub caption_extension: Option<String>,
    pub caption_column: Option<String>,
    pub image_column: String,
    pub mask_folder: Option<PathBuf>,
    pub controls: Option<Controls>,
    pub handling: Handling,
    /// The share of its images in the validation set, and the seed that chooses them.
    pub validation_set: (f64, u64),
}

#[derive(PartialEq)]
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
pub enum Controls {
    /// Under the image's stem.
    Folder(PathBuf),
    Column(String),
}

impl DataPlan {
    /// Whether the images have controls. All do, or none.
    pub fn is_paired(&self) -> bool {
        self.datasets.iter().flat_map(|dataset| &dataset.subsets).any(|subset| subset.controls.is_some())
    }
}

/// What happens to an image on its way into a step. Its fields' names are hashed into a resume state.
#[derive(Clone, Serialize)]
pub struct Handling {
    pub captions: CaptionPlan,
    pub flip: bool,
    pub random_crop: bool,
    pub vary_colour: bool,
    pub interpolation: Interpolation,
    pub alpha_mask: bool,
    pub is_regularisation: bool,
    pub loss_weight: f32,
}

impl Handling {
    /// For an image that must look the same each time.
    pub fn steadied(&self) -> Self {
        Self { captions: self.captions.steadied(), flip: false, random_crop: false, vary_colour: false, ..*self }
    }
}

#[derive(Clone, Copy)]
pub struct Buckets {
    pub shortest: usize,
    pub longest: usize,
    pub step: usize,
    pub upscale: bool,
}

impl Options {
    pub fn resolution(&self, problems: &mut Problems) -> (usize, usize) {
        let Resolution(width, height) = self.data.resolution.unwrap_or_else(|| {
            problems.refuse("resolution", "resolution is not set. SDXL's own is \"1024,1024\".");
            Resolution(1024, 1024)
        });
        (width, height)
    }

    /// A dataset config's content takes the place of its path, for the resolved config.
    pub(super) fn data(&mut self, problems: &mut Problems, warnings: &mut Vec<String>) -> DataPlan {
        let datasets = match self.data.dataset_config.as_ref().map(|config| problems.keep(config.load())) {
            None => vec![self.dataset(self.own_subsets(problems), problems)],
            Some(None) => Vec::new(),
            Some(Some((mut table, origin))) => {
                let mut reader = Reader::new(problems);
                let levels = dataset_config::levels(&table, &origin, self, &mut reader);
                warnings.extend(reader.warnings(&format!("These keys of {origin}")));
                for (name, path) in [
                    ("train_data_dir", &mut self.data.train_data_dir),
                    ("reg_data_dir", &mut self.data.reg_data_dir),
                    ("in_json", &mut self.data.in_json),
                    ("dataset_name", &mut self.data.dataset_name),
                    ("instance_data_dir", &mut self.data.instance_data_dir),
                ] {
                    warnings.extend(path.take().map(|_| format!("{name} does nothing: {origin} lists the images.")));
                }
                if self.data.instance_prompt.is_some() || self.data.with_prior_preservation {
                    problems.refuse("instance_prompt", format!("instance_prompt and with_prior_preservation do not apply to {origin}. Remove them, and use class_tokens and is_reg there."));
                }
                dataset_config::keep_own_keys(&mut table);
                self.data.dataset_config = Some(DatasetConfig::Inline(table));
                let dataset = |(dataset, subsets): (Level, Vec<Level>)| {
                    dataset.options.dataset(listed_subsets(subsets, problems, warnings), problems)
                };
                levels.into_iter().map(dataset).collect()
            }
        };

        let subsets = || datasets.iter().flat_map(|dataset| &dataset.subsets);
        let has_mask_files = subsets().any(|subset| subset.mask_folder.is_some());
        if let Some(bare) = subsets().find(|subset| subset.controls.is_none())
            && subsets().any(|subset| subset.controls.is_some())
        {
            problems.add(format!(
                "The images of {} have no controls, and others do. Give each subset of a dataset config its conditioning_data_dir, or remove those images.",
                bare.origin
            ));
        }
        if self.data.conditioning_image_column.is_some() && matches!(self.controls(), Some(Controls::Folder(_))) {
            problems.refuse(
                "conditioning_data_dir",
                "conditioning_data_dir and conditioning_image_column both give the controls. Remove one of them.",
            );
        }
        if self.data.dataset_config_name.is_some() && self.data.dataset_name.is_none() {
            warnings.push("dataset_config_name does nothing without dataset_name.".into());
        }
        if self.augmentation.masked_loss && !has_mask_files && !subsets().any(|subset| subset.handling.alpha_mask) {
            warnings.push("masked_loss does nothing without conditioning_data_dir or alpha_mask.".into());
        }
        if subsets().any(|subset| subset.handling.captions.variants.is_some() && subset.handling.captions.warm_up > 0.0)
        {
            problems.refuse(
                "caption_variants",
                "caption_variants does not go with token_warmup_step, whose captions grow. Remove one of them.",
            );
        }
        let prior = datasets.first().and_then(|dataset| self.prior(dataset.resolution, problems, warnings));
        DataPlan {
            datasets,
            most_images: self.data.max_train_samples.map_or(usize::MAX, |count| count.0),
            batches_per_step: self.length.gradient_accumulation_steps.0,
            replicas: 1,
            prior,
        }
    }

    /// A control network needs images that have controls.
    pub(super) fn check_pairs(&self, data: &DataPlan, problems: &mut Problems) {
        match (self.control(), data.is_paired()) {
            (Some(_), false) if self.augmentation.masked_loss && self.augmentation.conditioning_data_dir.is_some() => problems.add("Under masked_loss, conditioning_data_dir holds masks, and a control network needs it for control images. Remove masked_loss."),
            (Some(_), false) => problems.add("A control network needs a control image for each image. Set conditioning_data_dir or conditioning_image_column."),
            _ => {}
        }
    }

    fn dataset(&self, subsets: Vec<SubsetPlan>, problems: &mut Problems) -> DatasetPlan {
        let (width, height) = self.resolution(problems);
        let buckets = self.data.enable_bucket.then(|| Buckets {
            shortest: self.data.min_bucket_reso.map_or(width.min(height).min(256), |side| side.0),
            longest: self.data.max_bucket_reso.map_or(width.max(height).max(1024), |side| side.0),
            step: self.data.bucket_reso_steps.0,
            upscale: !self.data.bucket_no_upscale,
        });
        if let Some(Buckets { shortest, longest, step, upscale }) = buckets {
            if upscale
                && (shortest / step * step > width.min(height) || longest.next_multiple_of(step) < width.max(height))
            {
                problems.refuse("min_bucket_reso", format!("min_bucket_reso ({shortest}) and max_bucket_reso ({longest}) must enclose the resolution ({width},{height})."));
            }
            if step * step > width * height {
                problems.refuse(
                    "bucket_reso_steps",
                    format!("bucket_reso_steps ({step}) is larger than the resolution ({width},{height}). Lower it."),
                );
            }
        }
        DatasetPlan { resolution: (width, height), buckets, batch_size: self.length.train_batch_size.0, subsets }
    }

    /// The subsets of a run that has no dataset config.
    fn own_subsets(&self, problems: &mut Problems) -> Vec<SubsetPlan> {
        let sources = [
            (
                self.data
                    .dataset_name
                    .clone()
                    .map(|name| Source::Named { name, config: self.data.dataset_config_name.clone() }),
                "dataset_name",
            ),
            (self.manifest(), "in_json"),
            (
                self.data.train_data_dir.clone().filter(|_| self.data.in_json.is_none()).map(Source::Tree),
                "train_data_dir",
            ),
            (self.data.instance_data_dir.clone().map(Source::Tree), "instance_data_dir"),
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
        let regularisation = self.data.reg_data_dir.clone().map(|folder| SubsetPlan {
            repeats: 1,
            mask_folder: None,
            controls: None,
            ..self.subset(Source::Tree(folder), "reg_data_dir".into(), true)
        });
        self.with_dreambooth(images).chain(regularisation).collect()
    }

    fn controls(&self) -> Option<Controls> {
        let folder = self.augmentation.conditioning_data_dir.clone().filter(|_| !self.augmentation.masked_loss);
        folder.map(Controls::Folder).or(self.data.conditioning_image_column.clone().map(Controls::Column))
    }

    fn manifest(&self) -> Option<Source> {
        let file = self.data.in_json.clone()?;
        Some(Source::Manifest {
            folder: self.data.train_data_dir.clone().unwrap_or_else(|| file.with_file_name(".")),
            file,
        })
    }

    pub(super) fn subset(&self, source: Source, origin: String, is_regularisation: bool) -> SubsetPlan {
        SubsetPlan {
            source,
            origin,
            repeats: self.data.dataset_repeats as usize,
            class_tokens: None,
            reads_captions: true,
            validation_set: (
                if is_regularisation { 0.0 } else { self.watching.validation_split.0 },
                self.watching.validation_seed,
            ),
            caption_extension: self
                .captions
                .caption_extension
                .as_ref()
                .map(|ending| ending.trim().trim_start_matches('.').to_owned()),
            caption_column: self.captions.caption_column.clone(),
            image_column: if is_regularisation { IMAGE_COLUMN.into() } else { self.data.image_column.clone() },
            mask_folder: self.augmentation.conditioning_data_dir.clone().filter(|_| self.augmentation.masked_loss),
            controls: self.controls(),
            handling: Handling {
                captions: self.captions(),
                flip: self.augmentation.flip_aug,
                random_crop: self.augmentation.random_crop,
                vary_colour: self.augmentation.color_aug,
                interpolation: self.data.resize_interpolation,
                alpha_mask: self.augmentation.alpha_mask,
                is_regularisation,
                loss_weight: if is_regularisation { self.data.prior_loss_weight as f32 } else { 1.0 },
            },
        }
    }
}

fn listed_subsets(levels: Vec<Level>, problems: &mut Problems, warnings: &mut Vec<String>) -> Vec<SubsetPlan> {
    let mut subsets = Vec::<SubsetPlan>::new();
    for Level { options, class_tokens, is_reg, place } in levels {
        match options.manifest().or(options.data.train_data_dir.clone().map(Source::Folder)) {
            None => problems.add(format!("There is no image_dir in {place}. Add one.")),
            Some(source) if subsets.iter().any(|earlier| earlier.source == source) => {
                warnings.push(format!("The {place} is left out, as in kohya: an earlier one has the same images."));
            }
            Some(source) => {
                let origin = format!("image_dir in {place}");
                subsets.push(SubsetPlan { class_tokens, ..options.subset(source, origin, is_reg) });
            }
        }
    }
    subsets
}
