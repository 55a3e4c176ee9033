//! Which images train, at what size, and in what batches.

use std::path::PathBuf;

use toml::Table;

use super::subsets::{Controls, SubsetPlan, listed_subsets};
use crate::config::dataset_config::{self, Level};
use crate::config::import::{Translation, musubi};
use crate::config::options::{DatasetConfig, Options};
use crate::config::prompts::SamplePrompt;
use crate::config::reader::Reader;
use crate::config::setting::Resolution;
use crate::config::tracked::{Need, Tracked, When};
use crate::error::Problems;

const MOST_RESOLUTIONS: usize = 16;

pub struct DataPlan {
    /// `masked_loss` is set, and there are no mask files.
    pub needs_transparency: bool,
    /// It takes one control, of its image's shape. A model that edits takes any.
    pub has_control_network: bool,
    /// Never empty. A batch holds the images of one.
    pub datasets: Vec<DatasetPlan>,
    pub batches_per_step: usize,
    /// A batch is this many times as large as each dataset says, and each replica takes its part.
    pub replicas: usize,
    /// Only this many images are taken, beside those for regularisation.
    pub most_images: usize,
    /// The run's, which draws them.
    pub seed: u64,
    pub generated: Option<GeneratedPlan>,
}

/// Images that the base model generates, where they are missing.
pub struct GeneratedPlan {
    pub folder: PathBuf,
    pub count: usize,
    /// They take turns.
    pub prompts: Vec<SamplePrompt>,
    /// DreamBooth's, which are the regularisation subset of the only dataset. Others are all that a slider has.
    pub are_class_images: bool,
}

impl GeneratedPlan {
    pub fn path(&self, seed: u64) -> PathBuf {
        let kind = if self.are_class_images { "class" } else { "image" };
        self.folder.join(format!("{kind}-{seed:05}.png"))
    }
}

#[derive(Clone)]
pub struct DatasetPlan {
    /// Width and height.
    pub resolution: (usize, usize),
    /// Each side that trains is a multiple of this, once the model is known.
    pub patch: usize,
    pub buckets: Option<Buckets>,
    pub batch_size: usize,
    pub subsets: Vec<SubsetPlan>,
}

impl DataPlan {
    /// Its class images.
    pub fn prior(&self) -> Option<&GeneratedPlan> {
        self.generated.as_ref().filter(|generated| generated.are_class_images)
    }

    /// Whether the images have controls. All do, or none.
    pub fn is_paired(&self) -> bool {
        self.datasets.iter().flat_map(|dataset| &dataset.subsets).any(|subset| subset.controls.is_some())
    }
}

#[derive(Clone, Copy)]
pub struct Buckets {
    pub shortest: usize,
    pub longest: usize,
    pub step: usize,
    pub upscale: bool,
    /// No option asks for them, so they are used only if the images need them.
    pub if_needed: bool,
}

impl DatasetPlan {
    /// The size of images that are in no bucket: rounded down, as kohya's VAE does.
    pub fn cropped_size(&self) -> (usize, usize) {
        let round = |side: usize| (side / self.patch).max(1) * self.patch;
        (round(self.resolution.0), round(self.resolution.1))
    }

    pub fn rounded_buckets(&self) -> Option<Buckets> {
        self.buckets.map(|buckets| Buckets { step: buckets.step.next_multiple_of(self.patch), ..buckets })
    }
}

impl Options {
    pub fn resolution(&self, problems: &mut Problems) -> (usize, usize) {
        let Resolution(width, height) = self.data.resolution.read().unwrap_or_else(|| {
            problems.refuse("resolution", "resolution is not set. SDXL's own is \"1024,1024\".");
            Resolution(1024, 1024)
        });
        (width, height)
    }

    /// A dataset config's content takes the place of its path, for the resolved config.
    pub(super) fn data(&mut self, problems: &mut Problems) -> DataPlan {
        let of_slider = self.slider_images(problems);
        let mut datasets = match self.data.dataset_config.read().map(|config| problems.keep(config.load())) {
            None => self.datasets(&self.own_subsets(of_slider.as_ref(), problems), problems),
            Some(None) => Vec::new(),
            Some(Some((table, origin))) => self.listed_datasets(table, &origin, problems),
        };
        self.fit_to_slider(&mut datasets, of_slider.is_some(), problems);

        let subsets = || datasets.iter().flat_map(|dataset| &dataset.subsets);
        let has_mask_files = subsets().any(|subset| subset.mask_folder.is_some() || subset.has_masks_beside);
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
        let needs_transparency = self.augmentation.masked_loss.read() && !has_mask_files;
        if needs_transparency && !datasets.is_empty() && !subsets().any(|subset| subset.handling.alpha_mask) {
            let why =
                "masked_loss is set, and there are no masks. Set conditioning_data_dir or alpha_mask, or remove it.";
            problems.refuse("masked_loss", why);
        }
        if subsets().any(|subset| subset.handling.captions.variants.is_some() && subset.handling.captions.warm_up > 0.0)
        {
            problems.refuse(
                "caption_variants",
                "caption_variants does not go with token_warmup_step, whose captions grow. Remove one of them.",
            );
        }
        let is_limited = *self.data.with_prior_preservation || self.data.max_train_samples.is_some();
        if self.data.resolutions.len() > 1 && is_limited {
            let why =
                "resolutions goes with neither with_prior_preservation nor max_train_samples. Give one resolution.";
            problems.refuse("resolutions", why);
        }
        let prior = datasets.first().and_then(|dataset| self.prior(dataset.resolution, problems));
        DataPlan {
            needs_transparency,
            has_control_network: self.control().is_some(),
            seed: self.length.seed.unwrap_or(0),
            datasets,
            most_images: self.data.max_train_samples.read_if(Need::SpareImages).map_or(usize::MAX, |count| count.0),
            batches_per_step: self.length.gradient_accumulation_steps.read().0,
            replicas: 1,
            generated: prior.or(of_slider),
        }
    }

    fn listed_datasets(&mut self, mut table: Table, origin: &str, problems: &mut Problems) -> Vec<DatasetPlan> {
        if musubi::is_dataset_file(&table) {
            let out = Translation::new(origin.to_owned());
            table = musubi::translate_datasets(table, &out);
            let (_, refusals, remarks) = out.finish();
            refusals.into_iter().for_each(|refusal| problems.add(refusal));
            remarks.notes.into_iter().for_each(|note| problems.note(note));
            remarks.warnings.into_iter().for_each(|warning| problems.warn(warning));
        }
        let mut reader = Reader::new(problems);
        let levels = dataset_config::levels(&table, origin, self, &mut reader);
        reader.finish(&format!("These keys of {origin}"));
        let data = &mut self.data;
        for path in [
            &mut data.train_data_dir,
            &mut data.reg_data_dir,
            &mut data.in_json,
            &mut data.dataset_name,
            &mut data.instance_data_dir,
        ] {
            path.read_if(When::holds(false, format!("since {origin} lists the images")));
            *path = Tracked::new(None, None);
        }
        if data.instance_prompt.is_some() || *data.with_prior_preservation {
            problems.refuse("instance_prompt", format!("instance_prompt and with_prior_preservation do not apply to {origin}. Remove them, and use class_tokens and is_reg there."));
        }
        dataset_config::keep_own_keys(&mut table);
        *data.dataset_config.value_mut() = Some(DatasetConfig::Inline(table));
        let dataset = |(dataset, subsets): (Level, Vec<Level>)| {
            dataset.options.datasets(&listed_subsets(subsets, problems), problems)
        };
        levels.into_iter().flat_map(dataset).collect()
    }

    /// A control network needs images that have controls.
    pub(super) fn check_pairs(&self, data: &DataPlan, problems: &mut Problems) {
        match (self.control(), data.is_paired()) {
            (Some(_), false) if *self.augmentation.masked_loss && self.augmentation.conditioning_data_dir.is_some() => problems.add("Under masked_loss, conditioning_data_dir holds masks, and a control network needs it for control images. Remove masked_loss."),
            (Some(_), false) => problems.add(format!("A control network ({}) needs a control image for each image. Set conditioning_data_dir or conditioning_image_column.", self.control_option())),
            _ => {}
        }
    }

    /// One for each resolution.
    fn datasets(&self, subsets: &[SubsetPlan], problems: &mut Problems) -> Vec<DatasetPlan> {
        let listed =
            Vec::from_iter(self.data.resolutions.read().into_iter().map(|Resolution(width, height)| (width, height)));
        if listed.len() > MOST_RESOLUTIONS {
            problems
                .refuse("resolutions", format!("resolutions lists more than {MOST_RESOLUTIONS} sizes. Give fewer."));
        }
        self.data.resolution.read_if(When::holds(listed.is_empty(), "beside resolutions"));
        let resolutions = if listed.is_empty() { vec![self.resolution(problems)] } else { listed };
        let dataset = |resolution| DatasetPlan {
            resolution,
            patch: 1,
            buckets: self.buckets(resolution, problems),
            batch_size: self.length.train_batch_size.read().0,
            subsets: subsets.to_vec(),
        };
        resolutions.into_iter().take(MOST_RESOLUTIONS).map(dataset).collect()
    }

    fn buckets(&self, (width, height): (usize, usize), problems: &mut Problems) -> Option<Buckets> {
        let own = &self.data;
        let bucketed = When::from(Need::Buckets);
        let upscale = !own.bucket_no_upscale.read_if(&bucketed);
        let bounded = bucketed.and(When::holds(upscale, "under bucket_no_upscale"));
        let step = own.bucket_reso_steps.read_if(bucketed).0;
        let fits_a_step = step * step <= width * height;
        let asked = own.enable_bucket.read_if(match (*own.enable_bucket, fits_a_step) {
            (Some(false), false) => When::moot("at a resolution under bucket_reso_steps, which has no buckets"),
            _ => When::default(),
        });
        let short_side = width.min(height);
        let long_side = width.max(height);
        let usual_longest = if asked.is_some() { long_side.max(1024) } else { 2 * long_side };
        let shortest = own.min_bucket_reso.read_if(&bounded).map_or((short_side / 2).min(256), |side| side.0);
        let longest = own.max_bucket_reso.read_if(&bounded).map_or(usual_longest, |side| side.0);
        if !asked.unwrap_or(fits_a_step) {
            return None;
        }
        if !fits_a_step {
            let why = format!("bucket_reso_steps ({step}) is larger than the resolution ({width},{height}). Lower it.");
            problems.refuse("bucket_reso_steps", why);
        }
        let mut buckets = Buckets { shortest, longest, step, upscale, if_needed: asked.is_none() };
        if upscale && (shortest / step * step > short_side || longest.next_multiple_of(step) < long_side) {
            let bounds = format!("min_bucket_reso ({shortest}) and max_bucket_reso ({longest})");
            if own.min_bucket_reso.is_flag() || own.max_bucket_reso.is_flag() {
                problems.refuse("min_bucket_reso", format!("{bounds} must enclose the resolution ({width},{height})."));
            } else if own.min_bucket_reso.is_set() || own.max_bucket_reso.is_set() {
                problems.note(format!("{bounds} are widened to enclose the resolution ({width},{height})."));
            }
            buckets.shortest = shortest.min(short_side);
            buckets.longest = longest.max(long_side);
        }
        Some(buckets)
    }
}
