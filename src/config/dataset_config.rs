//! kohya's dataset config. A subset inherits from its dataset, that from `[general]`, and that from the run.

use toml::{Table, Value};

use super::document;
use super::options::{DatasetConfig, Options, RENAMED, definitions, option_name};
use super::reader::{Reader, Writer};
use super::tracked::{Tracked, does_nothing};
use crate::error::{Error, Place, Problems, Result};

/// Batches mix the subsets of a dataset, so these cannot differ between them.
pub const OF_A_DATASET: &str = "train_batch_size resolution resolutions network_multiplier enable_bucket min_bucket_reso max_bucket_reso \
    bucket_reso_steps bucket_no_upscale";
const OF_A_SUBSET: &str = "train_data_dir in_json dataset_repeats conditioning_data_dir alpha_mask prior_loss_weight \
    flip_aug random_crop color_aug resize_interpolation caption_extension caption_column caption_prefix \
    caption_suffix shuffle_caption keep_tokens caption_separator keep_tokens_separator secondary_separator \
    enable_wildcard caption_dropout_rate caption_dropout_every_n_epochs caption_tag_dropout_rate token_warmup_min \
    image_column conditioning_image_column token_warmup_step caption_variants validation_split validation_seed \
    first_caption_line ignore_color_profile include_subfolders images_per_epoch loss_weight random_caption_line \
    caption_from_filename shared_caption_file skip_uncaptioned trigger_word masks_beside_images \
    controls_beside_images min_mask_weight normalize_mask masked_loss undropped_tags random_rotation reference_data_dirs";
/// Of `custom_attributes`.
const PRESERVATION: &str = "diff_output_preservation";

/// What holds at one place in the file.
#[derive(Clone)]
pub struct Level {
    pub options: Options,
    pub class_tokens: Option<String>,
    pub is_reg: bool,
    /// Its images' target is the base model's own prediction.
    pub is_preserved: bool,
    /// Such as "subset 2 of dataset 1 of data.toml".
    pub place: String,
}

impl DatasetConfig {
    /// Its content, and what messages call it.
    pub fn load(&self) -> Result<(Table, String)> {
        let (table, origin) = match self {
            Self::File(path) => (document::read(path)?.into_iter().collect(), path.display().to_string()),
            Self::Inline(table) => (table.clone(), "dataset_config".to_owned()),
        };
        if !table.contains_key("datasets") {
            return Err(Error::input(format!(
                "{origin} has no [[datasets]], so it is no dataset config. If it is a training config, give it as --config_file."
            )));
        }
        Ok((table, origin))
    }
}

/// Each dataset with its subsets.
pub fn levels(table: &Table, origin: &str, run: &Options, reader: &mut Reader) -> Vec<(Level, Vec<Level>)> {
    let mut options = run.clone();
    options.data.train_data_dir = Tracked::new(None, None);
    options.data.in_json = Tracked::new(None, None);
    options.data.dataset_config = Tracked::new(None, None);
    let mut general =
        Level { options, class_tokens: None, is_reg: false, is_preserved: false, place: origin.to_owned() };
    general = general.below(table, origin.to_owned(), &["general", "datasets"], reader);
    for section in sections(table, "general", origin, reader.problems) {
        general = general.below(section, format!("[general] of {origin}"), &[], reader);
    }
    let mut datasets = Vec::new();
    for (number, section) in (1..).zip(sections(table, "datasets", origin, reader.problems)) {
        let dataset = general.below(section, format!("dataset {number} of {origin}"), &["subsets"], reader);
        let mut subsets = Vec::new();
        for (number, section) in (1..).zip(sections(section, "subsets", &dataset.place, reader.problems)) {
            let place = format!("subset {number} of {}", dataset.place);
            for key in section.keys().filter(|key| OF_A_DATASET.split_whitespace().any(|name| name == option_name(key)))
            {
                reader
                    .problems
                    .add(format!("In {place}, {key} belongs to a whole dataset. Move it up, under [[datasets]]."));
            }
            subsets.push(dataset.below(section, place, &[], reader));
        }
        if subsets.is_empty() {
            reader
                .problems
                .add(format!("There are no subsets in {}. Add [[datasets.subsets]] with an image_dir.", dataset.place));
        }
        datasets.push((dataset, subsets));
    }
    if datasets.is_empty() {
        reader.problems.add(format!("{origin} lists no datasets. Add [[datasets]] and [[datasets.subsets]]."));
    }
    datasets
}

/// Takes out the keys that have no effect. One of them may be a token, and the resolved config is shared.
pub fn keep_own_keys(table: &mut Table) {
    let own =
        [OF_A_DATASET, OF_A_SUBSET, "general datasets subsets class_tokens is_reg custom_attributes", PRESERVATION];
    table.retain(|key, _| own.iter().flat_map(|names| names.split_whitespace()).any(|name| name == option_name(key)));
    for (_, value) in table.iter_mut() {
        match value {
            Value::Table(section) => keep_own_keys(section),
            Value::Array(items) => items.iter_mut().filter_map(Value::as_table_mut).for_each(keep_own_keys),
            _ => {}
        }
    }
}

/// The section, or the list of sections, under `key`.
fn sections<'a>(table: &'a Table, key: &str, place: &str, problems: &mut Problems) -> Vec<&'a Table> {
    let Some(value) = table.get(key) else { return Vec::new() };
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().map(Value::as_table).collect::<Option<_>>().unwrap_or_else(|| {
        problems.add(format!("In {place}, {key} is {value}, but must be a section."));
        Vec::new()
    })
}

impl Level {
    fn read_attributes(&mut self, value: &Value, place: &Place, reader: &mut Reader) {
        let Some(attributes) = value.as_table() else {
            return reader.problems.add(format!("{place} must be a table, such as {{ {PRESERVATION} = true }}."));
        };
        for (name, value) in attributes {
            if name == PRESERVATION {
                self.is_preserved = reader.value(value, place).unwrap_or(false);
            } else {
                let known = format!("here: the only attribute that lorakiln knows is {PRESERVATION}");
                reader.problems.warn(format!("In {}, {}", self.place, does_nothing(&[name], &known)));
            }
        }
    }

    /// This level with the keys of `section`, apart from its `children`, laid over it.
    fn below(&self, section: &Table, place: String, children: &[&str], reader: &mut Reader) -> Self {
        let mut level = Self { place, ..self.clone() };
        if section.contains_key("resolution") {
            level.options.data.resolutions = Tracked::new(Vec::new(), None);
        }
        let own_names = || OF_A_DATASET.split_whitespace().chain(OF_A_SUBSET.split_whitespace());
        for (key, value) in section.iter().filter(|(key, _)| !children.contains(&key.as_str())) {
            let name = option_name(key);
            let place = Place::in_file(&level.place, key);
            match name.as_str() {
                "class_tokens" => level.class_tokens = reader.value(value, &place),
                "is_reg" => level.is_reg = reader.value(value, &place).unwrap_or(false),
                "custom_attributes" => level.read_attributes(value, &place, reader),
                name if definitions().any(|option| option.name == name) && !own_names().any(|own| own == name) => {
                    reader.refuse(
                        name,
                        &place,
                        format!("{place} belongs to the whole run. Move it to the training config."),
                    );
                }
                name if reader.set(&mut level.options, name, value, &place, Writer::User) => {}
                _ => {
                    let only_here =
                        RENAMED.map(|(own, _)| own).into_iter().chain(["class_tokens", "is_reg", "subsets"]);
                    reader.unknown(key, value, &place, own_names().chain(only_here));
                }
            }
        }
        level
    }
}
