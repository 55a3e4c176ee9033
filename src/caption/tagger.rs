//! The WD v3 taggers that are timm's `VisionTransformer` or `Eva`.

use std::num::NonZeroU8;
use std::path::Path;

use image::{Rgb, RgbImage, imageops};
use serde::Deserialize;

use super::captioner::{Caption, Captioner, Rating, Settings};
use super::files::ModelFiles;
use super::vision::activation;
use crate::error::{Error, Result};
use crate::networks::resize::{Filter, resize};
use crate::networks::vit::{self, Classifier};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::Tape;
use crate::precision::Role;

pub const TABLE: &str = "selected_tags.csv";
const CHARACTERS: u8 = 4;
const RATINGS: u8 = 9;
/// Faces whose underscores are no spaces. Those of three letters are told by their length.
const LONG_KAOMOJI: [&str; 4] = ["(o)_(o)", "<o>_<o>", "<|>_<|>", "||_||"];
/// A larger image is shrunk before it is made square.
const MOST_SIDE: u32 = 8192;

#[derive(Deserialize)]
pub struct Tag {
    name: String,
    category: u8,
}

/// A tag for each logit.
pub fn read_table(path: &Path) -> Result<Vec<Tag>> {
    let tags = csv::Reader::from_path(path).and_then(|mut table| table.deserialize().collect());
    tags.map_err(|cause| Error::input(format!("{} is damaged: {cause}. Download it again.", path.display())))
}

pub fn with_spaces(name: &str) -> String {
    let is_face = name.chars().count() <= 3 || LONG_KAOMOJI.contains(&name);
    if is_face { name.to_owned() } else { name.replace('_', " ") }
}

#[derive(Default, Deserialize)]
struct Arguments {
    num_heads: Option<NonZeroU8>,
    act_layer: Option<String>,
    global_pool: Option<String>,
    ref_feat_shape: Option<[usize; 2]>,
}

pub struct Tagger<'a> {
    classifier: Classifier,
    tags: &'a [Tag],
    settings: &'a Settings,
}

impl<'a> Tagger<'a> {
    pub fn new(files: &ModelFiles, tags: &'a [Tag], loader: &Loader, settings: &'a Settings) -> Result<Self> {
        let arguments = files.settings::<Option<Arguments>>(&files.config["model_args"])?.unwrap_or_default();
        let is_eva = files.config["architecture"].as_str().is_some_and(|name| name.starts_with("eva"));
        let &[width, 3, patch_side, _] = &files.weights.get("patch_embed.proj.weight")?.shape[..] else {
            return Err(files.problem("has no patch embedding for images"));
        };
        let config = vit::Config {
            heads: arguments.num_heads.map_or(width.div_ceil(64), |heads| heads.get().into()),
            patch_side,
            epsilon: 1e-6,
            activation: activation(files, arguments.act_layer.as_deref().unwrap_or("gelu"))?,
            normalisation: files.settings(&files.config["pretrained_cfg"])?,
        };
        let pooling = arguments.global_pool.as_deref().or(files.config["global_pool"].as_str());
        let takes_mean = pooling.map_or(is_eva, |pooling| pooling == "avg");
        let rotary_side = is_eva.then(|| arguments.ref_feat_shape.map_or(16, |[side, _]| side));
        let weights = vit::ours(files.weights.clone());
        let classifier =
            Classifier::new(&loader.builder(&weights, "", Role::Ordinary), config, takes_mean, rotary_side)?;
        if files.weights.get("head.weight")?.shape[0] != tags.len() {
            return Err(
                files.problem(&format!("has another number of logits than the {} tags of its {TABLE}", tags.len()))
            );
        }
        Ok(Self { classifier, tags, settings })
    }

    /// In the middle of a white square, with blue first.
    fn prepare(&self, image: &RgbImage) -> Result<RgbImage> {
        let long = image.width().max(image.height());
        if long > MOST_SIDE {
            let shrunk = |side: u32| (side as usize * MOST_SIDE as usize).div_ceil(long as usize);
            return self.prepare(&resize(image, shrunk(image.width()), shrunk(image.height()), Filter::BICUBIC)?);
        }
        let mut square = RgbImage::from_pixel(long, long, Rgb([255; 3]));
        let margin = |side: u32| i64::from((long - side) / 2);
        imageops::replace(&mut square, image, margin(image.width()), margin(image.height()));
        let side = self.classifier.tower.native_side();
        let mut resized = resize(&square, side, side, Filter::BICUBIC)?;
        resized.pixels_mut().for_each(|pixel| pixel.0.reverse());
        Ok(resized)
    }

    /// Characters, and then general tags, each from the likeliest down.
    fn choose(&self, logits: &[f32]) -> Vec<String> {
        let Settings { threshold, character_threshold, rating, ref dropped_tags, .. } = *self.settings;
        let mut ranked =
            Vec::from_iter(self.tags.iter().zip(logits.iter().map(|logit| (1.0 + (-logit).exp()).recip())));
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let over = |least: f32, is_kind: fn(u8) -> bool| {
            ranked.iter().filter(move |(tag, chance)| is_kind(tag.category) && *chance >= least).map(|(tag, _)| *tag)
        };
        let likeliest_rating = |place| over(0.0, |kind| kind == RATINGS).next().filter(|_| rating == place);
        let chosen = (likeliest_rating(Rating::First).into_iter())
            .chain(over(character_threshold, |kind| kind == CHARACTERS))
            .chain(over(threshold, |kind| kind != CHARACTERS && kind != RATINGS))
            .chain(likeliest_rating(Rating::Last));
        let dropped = Vec::from_iter(dropped_tags.iter().map(|tag| with_spaces(tag)));
        chosen.map(|tag| with_spaces(&tag.name)).filter(|tag| !dropped.contains(tag)).collect()
    }
}

/// Those of `names` that are no tag of `tags`.
pub fn unknown<'a>(names: &'a [String], tags: &[Tag]) -> Vec<&'a String> {
    names.iter().filter(|name| !tags.iter().any(|tag| with_spaces(&tag.name) == with_spaces(name))).collect()
}

impl Captioner for Tagger<'_> {
    fn caption(&self, images: &[RgbImage]) -> Result<Vec<Caption>> {
        let adapters = Adapters::default();
        let tag = |image| {
            let mut logits = self.classifier.logits(&Step::plain(&Tape::off(), &adapters), &self.prepare(image)?)?;
            logits.truncate(self.tags.len());
            if logits.iter().any(|logit| !logit.is_finite()) {
                return Err(Error::Run("The model's logits are not finite. Pass --mixed_precision fp32.".into()));
            }
            Ok(Caption { text: self.choose(&logits).join(", "), is_truncated: false, logits })
        };
        images.iter().map(tag).collect()
    }
}
