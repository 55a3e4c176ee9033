//! How a run shows its progress: samples, the validation loss and logs. None of it changes the adapter.

use std::path::PathBuf;

use super::OutputPlan;
use crate::config::options::{Options, Tracker};
use crate::config::prompts::SamplePrompt;
use crate::config::reader::Reader;
use crate::config::setting::Count;
use crate::error::Problems;

/// Every so many steps, and every so many epochs.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Cadence {
    steps: Option<usize>,
    epochs: Option<usize>,
}

impl Cadence {
    fn new(steps: Option<Count>, epochs: Option<Count>) -> Self {
        Self { steps: steps.map(|steps| steps.0), epochs: epochs.map(|epochs| epochs.0) }
    }

    /// `ended_epoch` is the epoch that `step` ends, if it ends one.
    pub fn is_due(self, step: usize, ended_epoch: Option<usize>) -> bool {
        let divides = |every: Option<usize>, count: usize| every.is_some_and(|every| count.is_multiple_of(every));
        divides(self.steps, step) || ended_epoch.is_some_and(|epoch| divides(self.epochs, epoch))
    }
}

/// Where TensorBoard's events go.
pub struct Events {
    pub folder: PathBuf,
    /// The project to upload them to, if they are meant for Weights & Biases.
    pub wandb_project: Option<String>,
}

pub struct WatchPlan {
    pub prompts: Vec<SamplePrompt>,
    pub samples: Cadence,
    pub samples_at_first: bool,
    pub validations: Cadence,
    pub asks_to_validate: bool,
    pub most_validated: Option<usize>,
    pub events: Option<Events>,
}

impl Options {
    /// An empty prompt at `size`, with the run's sampler.
    pub fn usual_prompt(&self, size: (usize, usize), problems: &mut Problems) -> SamplePrompt {
        SamplePrompt {
            text: String::new(),
            negative: None,
            size,
            seed: None,
            guidance: None,
            steps: None,
            distilled_guidance: None,
            sampler: self.watching.sample_sampler.nearest(problems),
            schedule: self.watching.sample_schedule,
            control: None,
            place: String::new(),
        }
    }

    pub(super) fn watch(
        &self,
        size: (usize, usize),
        is_paired: bool,
        output: &OutputPlan,
        problems: &mut Problems,
    ) -> WatchPlan {
        let prompts = self.prompts(size, problems);
        let samples = Cadence::new(self.watching.sample_every_n_steps, self.watching.sample_every_n_epochs);
        if self.watching.sample_prompts.is_none() && prompts.is_empty() && samples != Cadence::default() {
            problems.warn("No samples are generated, since neither sample_prompts nor validation_prompt is set.");
        }
        let reads_controls = is_paired || self.control().is_some();
        match (self.control(), prompts.iter().find(|prompt| prompt.control.is_some() != reads_controls)) {
            (Some(_), Some(bare)) => problems.warn(format!(
                "No control image is given for {}, so it shows only the base model. Use validation_image, or --cn in sample_prompts.",
                bare.place
            )),
            (None, Some(paired)) if !is_paired => problems.add(format!(
                "A control image is given for {}, and only a control network or a run on pairs reads one. Remove validation_image or --cn.",
                paired.place
            )),
            _ => {}
        }
        let by_epochs = self.watching.validate_every_n_epochs.or(self
            .watching
            .validate_every_n_steps
            .is_none()
            .then_some(Count(1)));
        WatchPlan {
            prompts,
            samples,
            samples_at_first: self.watching.sample_at_first,
            validations: Cadence::new(self.watching.validate_every_n_steps, by_epochs),
            asks_to_validate: self.watching.validate_every_n_steps.or(self.watching.validate_every_n_epochs).is_some(),
            most_validated: self.watching.max_validation_steps.map(|most| most.0),
            events: self.events(output),
        }
    }

    fn prompts(&self, size: (usize, usize), problems: &mut Problems) -> Vec<SamplePrompt> {
        let texts = &self.watching.validation_prompt;
        let images = &self.watching.validation_image;
        if !images.is_empty() && (texts.is_empty() || texts.len() != images.len() && texts.len().min(images.len()) > 1)
        {
            problems.refuse("validation_image", format!(
                "validation_image gives {} images for the {} prompts of validation_prompt. Give one for each prompt, one for all, or several for one prompt.",
                images.len(),
                texts.len()
            ));
        }
        if self.watching.sample_prompts.is_none() && texts.is_empty() {
            return Vec::new();
        }
        let usual = self.usual_prompt(size, problems);
        let listed =
            self.watching.sample_prompts.iter().flat_map(|prompts| prompts.load(&usual, &mut Reader::new(problems)));
        let plain = (0..texts.len().max(images.len())).zip(texts.iter().cycle()).flat_map(|(index, text)| {
            let control = images.get(index).or(images.first()).cloned();
            let prompt =
                SamplePrompt { text: text.clone(), control, place: "validation_prompt".into(), ..usual.clone() };
            std::iter::repeat_n(prompt, self.watching.num_validation_images.0)
        });
        listed.chain(plain).collect()
    }

    fn events(&self, output: &OutputPlan) -> Option<Events> {
        let tracker = self.watching.log_with.or(self.watching.logging_dir.as_ref().map(|_| Tracker::TensorBoard))?;
        let root = self.watching.logging_dir.clone().unwrap_or_else(|| output.folder.join("logs"));
        let run = format!("{}{}", self.watching.log_prefix.as_deref().unwrap_or_default(), output.name);
        (tracker != Tracker::None).then(|| Events {
            folder: root.join(self.watching.log_tracker_name.as_deref().unwrap_or_default()).join(run),
            wandb_project: (tracker == Tracker::Wandb)
                .then(|| self.watching.log_tracker_name.clone().unwrap_or_else(|| "lorakiln".into())),
        })
    }
}
