//! Concept sliders, from pairs of prompts or from two sets of images.

use sha2::{Digest, Sha256};

use super::{DataPlan, DatasetPlan, GeneratedPlan, Source};
use crate::config::options::Options;
use crate::config::prompts::SamplePrompt;
use crate::config::tracked::When;
use crate::error::Problems;

/// For each target, in a run that is given no images.
const GENERATED_IMAGES: usize = 16;
const MOST_PAIRS: usize = 64;

#[derive(Clone)]
pub struct SliderPlan {
    /// Never empty.
    pub pairs: Vec<SliderPair>,
    pub guidance: f32,
    /// Each image was generated from a target, which is its caption.
    pub has_own_images: bool,
}

#[derive(Clone)]
pub struct SliderPair {
    pub target: String,
    pub positive: String,
    pub negative: String,
}

impl Options {
    pub(in crate::config) fn is_slider(&self) -> bool {
        self.has_slider_prompts() || self.adapter.slider_negative_dir.is_some()
    }

    fn has_slider_prompts(&self) -> bool {
        let own = &self.adapter;
        [&own.slider_positive, &own.slider_negative, &own.slider_target].iter().any(|prompts| !prompts.is_empty())
    }

    pub(super) fn slider(&self, data: &DataPlan, problems: &mut Problems) -> Option<SliderPlan> {
        let own = &self.adapter;
        let guidance = own.slider_guidance.read_if(When::holds(self.has_slider_prompts(), "without slider_positive"));
        if self.is_slider() && (self.is_full() || self.trains_control_network() || data.is_paired()) {
            problems.add("A slider is an adapter that trains on single images. Set network_module = \"networks.lora\" and give no control images, or remove the slider_ options.");
        }
        if self.is_slider() && (data.prior().is_some() || self.data.reg_data_dir.is_some()) {
            problems.add("A slider takes no regularisation images. Remove reg_data_dir and with_prior_preservation.");
        }
        if !self.has_slider_prompts() {
            return None;
        }
        let [positives, negatives, targets] =
            [&own.slider_positive, &own.slider_negative, &own.slider_target].map(|prompts| prompts.read());
        let count = positives.len();
        if !(1..=MOST_PAIRS).contains(&count) || negatives.len() != count || ![1, count].contains(&targets.len()) {
            problems.refuse("slider_positive", format!(
                "slider_positive has {count} prompts, slider_negative {} and slider_target {}. Give from 1 to {MOST_PAIRS} pairs, and one target for all or one for each.",
                negatives.len(),
                targets.len()
            ));
            return None;
        }
        if let Some((same, _)) = positives.iter().zip(&negatives).find(|(positive, negative)| positive == negative) {
            let why = format!(
                "slider_positive and slider_negative are both {same:?}, so there is nothing to learn. Change one."
            );
            problems.refuse("slider_negative", why);
        }
        if guidance <= 0.0 {
            problems.refuse("slider_guidance", "slider_guidance must be above 0.");
        }
        let pairs = positives.into_iter().zip(negatives).zip(targets.into_iter().cycle());
        Some(SliderPlan {
            pairs: pairs.map(|((positive, negative), target)| SliderPair { target, positive, negative }).collect(),
            guidance: guidance as f32,
            has_own_images: data.generated.is_some(),
        })
    }

    /// What a slider of prompts trains on, if it is given no images.
    pub(super) fn slider_images(&self, problems: &mut Problems) -> Option<GeneratedPlan> {
        let data = &self.data;
        let paths = [&data.train_data_dir, &data.instance_data_dir, &data.in_json, &data.dataset_name];
        if !self.has_slider_prompts() || data.dataset_config.is_some() || paths.iter().any(|path| path.is_some()) {
            return None;
        }
        let mut targets = self.adapter.slider_target.to_vec();
        targets.sort();
        targets.dedup();
        let size = data.resolution.map_or((1024, 1024), |size| (size.0, size.1));
        let usual = Self::default().usual_prompt(size, problems);
        // Images of another prompt or model must not be taken for these.
        let model = self.model.pretrained_model_name_or_path.as_ref().and_then(|path| path.file_name());
        let hash = format!("{:.8x}", Sha256::digest(format!("{targets:?} {size:?} {model:?}")));
        let prompt = |text| SamplePrompt { text, place: "slider_target".into(), ..usual.clone() };
        Some(GeneratedPlan {
            folder: self.output.output_dir.as_ref().cloned().unwrap_or_default().join(format!("slider-images-{hash}")),
            count: GENERATED_IMAGES * targets.len(),
            prompts: targets.into_iter().map(prompt).collect(),
            are_class_images: false,
        })
    }

    /// Prompts take the place of captions. Negative images are datasets of their own, at the opposite strength.
    pub(super) fn fit_to_slider(&self, datasets: &mut Vec<DatasetPlan>, are_generated: bool, problems: &mut Problems) {
        if self.has_slider_prompts() && !are_generated {
            problems.note("The slider's prompts take the place of the images' captions.");
            for subset in datasets.iter_mut().flat_map(|dataset| &mut dataset.subsets) {
                subset.reads_captions = false;
                subset.class_tokens = self.adapter.slider_target.first().cloned();
            }
        }
        let Some(folder) = self.adapter.slider_negative_dir.read() else { return };
        if self.has_slider_prompts() || self.data.train_data_dir.is_none() || self.data.in_json.is_some() {
            let why = "slider_negative_dir goes with a train_data_dir of the positive images, and with no slider prompts. In a dataset config, use network_multiplier.";
            return problems.refuse("slider_negative_dir", why);
        }
        if self.data.train_data_dir.as_ref() == Some(&folder) {
            problems.refuse("slider_negative_dir", "slider_negative_dir is train_data_dir. Give it images of its own.");
        }
        let mut negatives = datasets.clone();
        for subset in negatives.iter_mut().flat_map(|dataset| &mut dataset.subsets) {
            subset.source = Source::Tree(folder.clone());
            subset.origin = "slider_negative_dir".into();
            subset.handling.strength = Some(-subset.handling.strength.unwrap_or(1.0));
        }
        datasets.extend(negatives);
    }
}
