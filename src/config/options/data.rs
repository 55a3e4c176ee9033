//! Where the images are, and their size.

use std::path::{self, PathBuf};

use toml::{Table, Value};

use super::definition::options;
use crate::config::setting::{Count, Kind, Resolution, Setting, Side, Signed, choices, is_blank, usual_name};

choices!(Interpolation { Lanczos = "lanczos", Nearest = "nearest", Bilinear = "bilinear" | "linear", Bicubic = "bicubic" | "cubic", Area = "area" | "box", });

pub const IMAGE_COLUMN: &str = "image";

/// Keys that stand for an option of another name.
pub const RENAMED: [(&str, &str); 4] = [
    ("image_dir", "train_data_dir"),
    ("metadata_file", "in_json"),
    ("num_repeats", "dataset_repeats"),
    ("batch_size", "train_batch_size"),
];
const PATHS: [&str; 5] =
    ["train_data_dir", "in_json", "conditioning_data_dir", "reference_data_dirs", "shared_caption_file"];

/// A count that may be a fraction.
#[derive(Clone, Copy, Debug)]
pub struct Repeats(pub f64);

impl Setting for Repeats {
    const KIND: Kind = f64::KIND;

    fn read(value: &Value) -> Option<Self> {
        f64::read(value).map(Self)
    }

    fn write(&self) -> Option<Value> {
        if self.0.fract() == 0.0 && self.0 < 1e15 { (self.0 as u64).write() } else { self.0.write() }
    }
}

/// A resolved config holds the dataset config itself, since the paths in the file may be relative.
#[derive(Clone, Debug)]
pub enum DatasetConfig {
    File(PathBuf),
    Inline(Table),
}

impl Setting for DatasetConfig {
    const KIND: Kind = PathBuf::KIND;

    fn read(value: &Value) -> Option<Self> {
        value.as_table().cloned().map(Self::Inline).or_else(|| PathBuf::read(value).map(Self::File))
    }

    fn write(&self) -> Option<Value> {
        match self {
            Self::File(path) => path.write(),
            Self::Inline(table) => Some(with_absolute_paths(table).into()),
        }
    }
}

pub fn option_name(key: &str) -> String {
    let key = usual_name(key);
    RENAMED.iter().find(|(own, _)| *own == key).map_or(key, |(_, option)| (*option).to_owned())
}

fn with_absolute_paths(table: &Table) -> Table {
    fn convert(key: &str, value: &Value) -> Value {
        match value {
            Value::Table(table) => with_absolute_paths(table).into(),
            Value::Array(items) => Value::Array(items.iter().map(|item| convert(key, item)).collect()),
            _ => PathBuf::read(value)
                .filter(|_| PATHS.contains(&option_name(key).as_str()) && !is_blank(value))
                .and_then(|path| path::absolute(path).ok()?.write())
                .unwrap_or_else(|| value.clone()),
        }
    }
    table.iter().map(|(key, value)| (key.clone(), convert(key, value))).collect()
}

options! {
    DataOptions;
    "Data" {
        /// A folder of folders named `REPEATS_name`, or one folder of images.
        train_data_dir: Option<PathBuf> = None;
        /// kohya's file of datasets and subsets, in TOML or JSON. It takes the place of `train_data_dir`.
        dataset_config: Option<DatasetConfig> = None;
        /// A .json or .jsonl file that lists the images in `train_data_dir` with their captions.
        in_json: Option<PathBuf> = None;
        /// A Hub dataset in Parquet, a folder of Parquet files or one of them, or a folder with metadata.jsonl.
        dataset_name: Option<PathBuf> = None;
        /// Which of that dataset's configs to take. Its train split is read.
        dataset_config_name: Option<String> = None;
        /// The column of the images, in Parquet or metadata.jsonl.
        image_column: String = IMAGE_COLUMN.into();
        /// The column of their control images.
        conditioning_image_column: Option<String> = None;
        /// Take only this many images, drawn by the seed.
        max_train_samples: Option<Count> = None;
        /// Also take the images in the folders inside a folder of images.
        include_subfolders: bool = false;
        /// How often an epoch shows each image whose folder or subset does not say. It may be a fraction, such as 0.5.
        dataset_repeats: Repeats = Repeats(1.0);
        /// How many images an epoch shows of each subset, whatever it holds. It beats all repeats.
        images_per_epoch: Option<Repeats> = None;
        /// Read a folder such as `2023_summer` as 2023 repeats, as kohya does.
        dates_are_repeats: bool = false;
        /// Regularisation images, laid out as `train_data_dir` is. They repeat until they match the others in number.
        reg_data_dir: Option<PathBuf> = None;
        /// What the loss of a regularisation image is multiplied by.
        prior_loss_weight: f64 = 1.0;
        /// The same for any image; most useful in a subset.
        loss_weight: f64 = 1.0;
        /// The adapter's strength while it trains; most useful in a dataset, where -1 teaches the opposite.
        network_multiplier: Signed = Signed(1.0);
        /// The training size; with buckets, its area is the limit.
        resolution: Option<Resolution> = None;
        /// Several training sizes. Each image trains at each.
        resolutions: Vec<Resolution> = Vec::new();
        /// Train each image at the size nearest to its shape, instead of cropping all to one. Unset, it is on if that crop would cut over a tenth from an image.
        enable_bucket: Option<bool> = None;
        /// The shortest side of a bucket. Unset, 256 or half the resolution if that is less.
        min_bucket_reso: Option<Side> = None;
        /// The longest side of a bucket. Unset, 1024 or the resolution if that is more; twice the resolution if `enable_bucket` is unset too.
        max_bucket_reso: Option<Side> = None;
        /// Bucket sides are multiples of this.
        bucket_reso_steps: Side = Count(64);
        /// Make a bucket for each image's own size, and never enlarge one.
        bucket_no_upscale: bool = false;
        /// The filter that resizes images.
        resize_interpolation: Interpolation = Interpolation::Lanczos;
        /// Take an image's values as sRGB whatever its colour profile says, as kohya does.
        ignore_color_profile: bool = false;
    }
    "DreamBooth" {
        /// A folder of images of the subject. It takes the place of `train_data_dir`.
        instance_data_dir: Option<PathBuf> = None;
        /// The caption of every image. Their own captions count only if `caption_extension` or `caption_column` is set.
        instance_prompt: Option<String> = None;
        /// Train on a batch of class images beside each batch of the subject, weighted by `prior_loss_weight`.
        with_prior_preservation: bool = false;
        /// The folder of class images. The base model generates those that are missing.
        class_data_dir: Option<PathBuf> = None;
        /// The prompt that generates class images, and their caption.
        class_prompt: Option<String> = None;
        /// How many class images train.
        num_class_images: Count<100_000> = Count(100);
    }
}
