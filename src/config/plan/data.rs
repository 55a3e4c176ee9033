//! Which pictures train, at what size, and in what batches.

use std::path::{self, PathBuf};

use serde::Serialize;

use super::{CaptionPlan, Length, SamplePrompt};
use crate::config::dataset_config::{self, DatasetConfig, Level};
use crate::config::options::Interpolation;
use crate::config::read::Reader;
use crate::config::setting::Resolution;
use crate::config::{Given, Options};
use crate::error::{Problems, Result};
use crate::progress::Progress;

pub const IMAGE_COLUMN: &str = "image";

pub struct DataPlan {
    /// Never empty. A batch holds the pictures of one.
    pub datasets: Vec<DatasetPlan>,
    pub store: LatentStore,
    pub batches_per_step: usize,
    /// A batch is this many times as large as each dataset says, and each replica takes its part.
    pub replicas: usize,
    /// Only the first this many pictures are taken, beside those for regularisation.
    pub most_pictures: usize,
    pub prior: Option<PriorPlan>,
}

/// DreamBooth's class pictures. They are the regularisation subset of the only dataset.
pub struct PriorPlan {
    pub folder: PathBuf,
    pub count: usize,
    /// What draws those that are missing.
    pub prompt: SamplePrompt,
}

pub struct DatasetPlan {
    /// Width and height.
    pub resolution: (usize, usize),
    pub buckets: Option<Buckets>,
    pub batch_size: usize,
    pub subsets: Vec<SubsetPlan>,
}

/// Pictures from one place that are treated alike.
pub struct SubsetPlan {
    pub source: Source,
    /// The option that gave the source, for messages.
    pub origin: String,
    pub repeats: usize,
    /// The caption of a picture that has none.
    pub class_tokens: Option<String>,
    /// If not, `class_tokens` is the caption of every picture.
    pub reads_captions: bool,
    pub caption_extension: Option<String>,
    pub caption_column: Option<String>,
    pub image_column: String,
    pub mask_folder: Option<PathBuf>,
    pub controls: Option<Controls>,
    pub handling: Handling,
    /// The share of its pictures that is held back for validation, and the seed that chooses them.
    pub held_back: (f64, u64),
}

#[derive(PartialEq)]
pub enum Source {
    /// `REPEATS_name` folders, or pictures.
    Tree(PathBuf),
    /// Pictures, whatever the folder's name.
    Folder(PathBuf),
    /// A file that lists pictures and their captions, and the folder that its paths start from.
    Manifest { file: PathBuf, folder: PathBuf },
    /// A dataset as the `datasets` library knows it, by its path or its Hub id.
    Named { name: PathBuf, config: Option<String> },
}

/// Where the control of each picture is.
pub enum Controls {
    /// Under the picture's stem.
    Folder(PathBuf),
    Column(String),
}

impl DataPlan {
    /// Whether the pictures have controls. All do, or none.
    pub fn is_paired(&self) -> bool {
        self.datasets.iter().flat_map(|dataset| &dataset.subsets).any(|subset| subset.controls.is_some())
    }
}

/// What happens to a picture on its way into a step.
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
    /// For a picture that must look the same each time.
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LatentStore {
    Memory,
    Disk,
    Temporary,
}

/// The part of a run that decides what its steps see. It needs no model.
pub struct PreviewPlan {
    pub data: DataPlan,
    pub length: Length,
    pub seed: u64,
    pub warnings: Vec<String>,
}

impl PreviewPlan {
    pub fn new(given: &Given, progress: &dyn Progress) -> Result<Self> {
        let mut problems = Problems::default();
        let (mut options, mut warnings) = given.options(&mut problems);
        let data = options.data(&mut problems, &mut warnings);
        warnings.iter().for_each(|warning| progress.warn(warning));
        problems.finish().map(|()| Self { data, length: options.length(), seed: options.seed.unwrap_or(0), warnings })
    }
}

impl Options {
    pub fn resolution(&self, problems: &mut Problems) -> (usize, usize) {
        let Resolution(width, height) = self.resolution.unwrap_or_else(|| {
            problems.add("resolution is not set. SDXL's own is \"1024,1024\".");
            Resolution(1024, 1024)
        });
        (width, height)
    }

    /// A dataset config's content takes the place of its path, for the resolved config.
    pub(super) fn data(&mut self, problems: &mut Problems, warnings: &mut Vec<String>) -> DataPlan {
        let datasets = match self.dataset_config.as_ref().map(|config| problems.keep(config.load())) {
            None => vec![self.dataset(self.own_subsets(problems), problems)],
            Some(None) => Vec::new(),
            Some(Some((table, origin))) => {
                let mut reader = Reader::new(problems);
                let levels = dataset_config::levels(&table, &origin, self, &mut reader);
                warnings.extend(reader.warnings(&format!("These keys of {origin}")));
                for (name, path) in [
                    ("train_data_dir", &mut self.train_data_dir),
                    ("reg_data_dir", &mut self.reg_data_dir),
                    ("in_json", &mut self.in_json),
                    ("dataset_name", &mut self.dataset_name),
                    ("instance_data_dir", &mut self.instance_data_dir),
                ] {
                    warnings.extend(path.take().map(|_| format!("{name} does nothing: {origin} lists the pictures.")));
                }
                if self.instance_prompt.is_some() || self.with_prior_preservation {
                    problems.add(format!("instance_prompt and with_prior_preservation do not apply to {origin}. Remove them, and use class_tokens and is_reg there."));
                }
                self.dataset_config = Some(DatasetConfig::Inline(table));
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
                "The pictures of {} have no controls, and others do. Give each subset of a dataset config its conditioning_data_dir, or remove those pictures.",
                bare.origin
            ));
        }
        if self.conditioning_image_column.is_some() && matches!(self.controls(), Some(Controls::Folder(_))) {
            problems
                .add("conditioning_data_dir and conditioning_image_column both give the controls. Remove one of them.");
        }
        if self.dataset_config_name.is_some() && self.dataset_name.is_none() {
            warnings.push("dataset_config_name does nothing without dataset_name.".into());
        }
        if self.masked_loss && !has_mask_files && !subsets().any(|subset| subset.handling.alpha_mask) {
            warnings.push("masked_loss does nothing without conditioning_data_dir or alpha_mask.".into());
        }
        let store = match (self.cache_latents_to_disk, self.cache_latents) {
            (true, _) => LatentStore::Disk,
            (false, true) => LatentStore::Memory,
            (false, false) => LatentStore::Temporary,
        };
        let prior = datasets.first().and_then(|dataset| self.prior(dataset.resolution, problems, warnings));
        DataPlan {
            datasets,
            store,
            most_pictures: self.max_train_samples.map_or(usize::MAX, |count| count.0),
            batches_per_step: self.gradient_accumulation_steps.0,
            replicas: 1,
            prior,
        }
    }

    pub(super) fn with_absolute_data_paths(&self) -> Self {
        let mut options = self.clone();
        let Self {
            train_data_dir,
            reg_data_dir,
            in_json,
            conditioning_data_dir,
            instance_data_dir,
            class_data_dir,
            ..
        } = &mut options;
        for path in [train_data_dir, reg_data_dir, in_json, conditioning_data_dir, instance_data_dir, class_data_dir]
            .into_iter()
            .flatten()
        {
            *path = path::absolute(&*path).unwrap_or_else(|_| path.clone());
        }
        // A name that is no path is a Hub id.
        options.dataset_name =
            options.dataset_name.map(|name| path::absolute(&name).ok().filter(|path| path.exists()).unwrap_or(name));
        options
    }

    fn dataset(&self, subsets: Vec<SubsetPlan>, problems: &mut Problems) -> DatasetPlan {
        let (width, height) = self.resolution(problems);
        let buckets = self.enable_bucket.then(|| Buckets {
            shortest: self.min_bucket_reso.map_or(width.min(height).min(256), |side| side.0),
            longest: self.max_bucket_reso.map_or(width.max(height).max(1024), |side| side.0),
            step: self.bucket_reso_steps.0,
            upscale: !self.bucket_no_upscale,
        });
        if let Some(Buckets { shortest, longest, step, upscale }) = buckets {
            if upscale
                && (shortest / step * step > width.min(height) || longest.next_multiple_of(step) < width.max(height))
            {
                problems.add(format!("min_bucket_reso ({shortest}) and max_bucket_reso ({longest}) must enclose the resolution ({width},{height})."));
            }
            if step * step > width * height {
                problems.add(format!(
                    "bucket_reso_steps ({step}) is larger than the resolution ({width},{height}). Lower it."
                ));
            }
        }
        DatasetPlan { resolution: (width, height), buckets, batch_size: self.train_batch_size.0, subsets }
    }

    /// The subsets of a run that has no dataset config.
    fn own_subsets(&self, problems: &mut Problems) -> Vec<SubsetPlan> {
        let sources = [
            (
                self.dataset_name.clone().map(|name| Source::Named { name, config: self.dataset_config_name.clone() }),
                "dataset_name",
            ),
            (self.manifest(), "in_json"),
            (self.train_data_dir.clone().filter(|_| self.in_json.is_none()).map(Source::Tree), "train_data_dir"),
            (self.instance_data_dir.clone().map(Source::Tree), "instance_data_dir"),
        ];
        let mut sources = sources.into_iter().filter_map(|(source, origin)| Some((source?, origin)));
        let pictures = sources.next().map(|(source, origin)| self.subset(source, origin.into(), false));
        match (&pictures, sources.next()) {
            (None, _) => problems
                .add("train_data_dir is not set. Set it in the config, or pass --train_data_dir, --dataset_name or --dataset_config."),
            (Some(first), Some((_, second))) => {
                problems.add(format!("{} and {second} both give the pictures. Remove one of them.", first.origin));
            }
            _ => {}
        }
        let regularisation = self.reg_data_dir.clone().map(|folder| SubsetPlan {
            repeats: 1,
            mask_folder: None,
            controls: None,
            ..self.subset(Source::Tree(folder), "reg_data_dir".into(), true)
        });
        self.with_dreambooth(pictures).chain(regularisation).collect()
    }

    fn controls(&self) -> Option<Controls> {
        let folder = self.conditioning_data_dir.clone().filter(|_| !self.masked_loss);
        folder.map(Controls::Folder).or(self.conditioning_image_column.clone().map(Controls::Column))
    }

    fn manifest(&self) -> Option<Source> {
        let file = self.in_json.clone()?;
        Some(Source::Manifest { folder: self.train_data_dir.clone().unwrap_or_else(|| file.with_file_name(".")), file })
    }

    pub(super) fn subset(&self, source: Source, origin: String, is_regularisation: bool) -> SubsetPlan {
        SubsetPlan {
            source,
            origin,
            repeats: self.dataset_repeats as usize,
            class_tokens: None,
            reads_captions: true,
            held_back: (if is_regularisation { 0.0 } else { self.validation_split.0 }, self.validation_seed),
            caption_extension: self
                .caption_extension
                .as_ref()
                .map(|ending| ending.trim().trim_start_matches('.').to_owned()),
            caption_column: self.caption_column.clone(),
            image_column: if is_regularisation { IMAGE_COLUMN.into() } else { self.image_column.clone() },
            mask_folder: self.conditioning_data_dir.clone().filter(|_| self.masked_loss),
            controls: self.controls(),
            handling: Handling {
                captions: self.captions(),
                flip: self.flip_aug,
                random_crop: self.random_crop,
                vary_colour: self.color_aug,
                interpolation: self.resize_interpolation,
                alpha_mask: self.alpha_mask,
                is_regularisation,
                loss_weight: if is_regularisation { self.prior_loss_weight as f32 } else { 1.0 },
            },
        }
    }
}

fn listed_subsets(levels: Vec<Level>, problems: &mut Problems, warnings: &mut Vec<String>) -> Vec<SubsetPlan> {
    let mut subsets = Vec::<SubsetPlan>::new();
    for Level { options, class_tokens, is_reg, place } in levels {
        match options.manifest().or(options.train_data_dir.clone().map(Source::Folder)) {
            None => problems.add(format!("There is no image_dir in {place}. Add one.")),
            Some(source) if subsets.iter().any(|earlier| earlier.source == source) => {
                warnings.push(format!("The {place} is left out, as in kohya: an earlier one has the same pictures."));
            }
            Some(source) => {
                let origin = format!("image_dir in {place}");
                subsets.push(SubsetPlan { class_tokens, ..options.subset(source, origin, is_reg) });
            }
        }
    }
    subsets
}
