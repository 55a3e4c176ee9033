//! How a run shows its progress: samples, the validation loss and logs. None of it changes the adapter.

use std::path::PathBuf;
use std::time::Duration;

use super::output::interval;
use super::{OutputPlan, with_marks_replaced};
use crate::config::options::{Options, Tracker};
use crate::config::prompts::{SamplePrompt, adapter_tag};
use crate::config::reader::Reader;
use crate::config::setting::Count;
use crate::config::tracked::{Need, Tracked, When};
use crate::error::Problems;

/// Every so many steps, and every so many epochs.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Cadence {
    steps: Option<usize>,
    epochs: Option<usize>,
}

impl Cadence {
    fn read(steps: &Tracked<Option<Count>>, epochs: &Tracked<Option<Count>>, when: &When) -> Self {
        let read = |every: &Tracked<Option<Count>>, need: fn(usize) -> Need| {
            every.read_if(when.and(need(every.map_or(1, |every| every.0)))).map(|every| every.0)
        };
        Self { steps: read(steps, Need::Steps), epochs: read(epochs, Need::Epochs) }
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
    /// Each prompt is sampled with the adapter at each of these.
    pub strengths: &'static [f32],
    pub prompts: Vec<SamplePrompt>,
    pub samples: Cadence,
    pub sample_interval: Option<Duration>,
    pub samples_at_first: bool,
    pub validations: Cadence,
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
            sampler: self.watching.sample_sampler.read().nearest(problems),
            schedule: self.watching.sample_schedule.read(),
            controls: Vec::new(),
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
        let own = &self.watching;
        let sampled = When::holds(!prompts.is_empty(), "since neither sample_prompts nor validation_prompt is set");
        own.sample_sampler.read_if(&sampled);
        own.sample_schedule.read_if(&sampled);
        let reads_controls = is_paired || self.control().is_some();
        match (self.control(), prompts.iter().find(|prompt| prompt.controls.is_empty() == reads_controls)) {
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
        let validated = When::from(Need::ValidationSet);
        let validations = Cadence::read(&own.validate_every_n_steps, &own.validate_every_n_epochs, &validated);
        WatchPlan {
            prompts,
            strengths: if self.is_slider() { &[-1.0, 0.0, 1.0] } else { &[1.0] },
            samples: Cadence::read(&own.sample_every_n_steps, &own.sample_every_n_epochs, &sampled),
            sample_interval: interval(own.sample_every_n_minutes.read_if(&sampled)),
            samples_at_first: own.sample_at_first.read_if(&sampled),
            validations: if validations == Cadence::default() {
                Cadence { epochs: Some(1), ..validations }
            } else {
                validations
            },
            most_validated: own.max_validation_steps.read_if(validated).map(|most| most.0),
            events: self.events(output),
        }
    }

    fn prompts(&self, size: (usize, usize), problems: &mut Problems) -> Vec<SamplePrompt> {
        let texts = self.watching.validation_prompt.read();
        let images = self.watching.validation_image.read();
        let copies =
            self.watching.num_validation_images.read_if(When::holds(!texts.is_empty(), "without validation_prompt"));
        let file = self.watching.sample_prompts.read();
        if !images.is_empty() && (texts.is_empty() || texts.len() != images.len() && texts.len().min(images.len()) > 1)
        {
            problems.refuse("validation_image", format!(
                "validation_image gives {} images for the {} prompts of validation_prompt. Give one for each prompt, one for all, or several for one prompt.",
                images.len(),
                texts.len()
            ));
        }
        if file.is_none() && texts.is_empty() {
            return Vec::new();
        }
        let usual = self.usual_prompt(size, problems);
        let listed = file.iter().flat_map(|prompts| prompts.load(&usual, &mut Reader::new(problems)));
        let plain = (0..texts.len().max(images.len())).zip(texts.iter().cycle()).flat_map(|(index, text)| {
            let controls = Vec::from_iter(images.get(index).or(images.first()).cloned());
            let prompt =
                SamplePrompt { text: text.clone(), controls, place: "validation_prompt".into(), ..usual.clone() };
            std::iter::repeat_n(prompt, copies.0)
        });
        let mut prompts = Vec::from_iter(listed.chain(plain));
        for prompt in &mut prompts {
            prompt.text = with_marks_replaced(&prompt.text, self.trigger_word().as_deref());
            while let Some(tag) = adapter_tag(&prompt.text) {
                let tag = String::from_iter(prompt.text.drain(tag));
                problems.warn(format!(
                    "In {}, {tag} is A1111's tag, and is left out. A sample shows the adapter that trains.",
                    prompt.place
                ));
            }
        }
        prompts
    }

    fn events(&self, output: &OutputPlan) -> Option<Events> {
        let own = &self.watching;
        let tracker = own.log_with.read().or(own.logging_dir.as_ref().map(|_| Tracker::TensorBoard));
        let tracker = tracker.filter(|&tracker| tracker != Tracker::None);
        let logged = When::holds(tracker.is_some(), "unless log_with is tensorboard or wandb");
        let root = own.logging_dir.read_if(&logged).unwrap_or_else(|| output.folder.join("logs"));
        let project = own.log_tracker_name.read_if(&logged);
        let run = format!("{}{}", own.log_prefix.read_if(&logged).unwrap_or_default(), output.name);
        tracker.map(|tracker| Events {
            folder: root.join(project.as_deref().unwrap_or_default()).join(run),
            wandb_project: (tracker == Tracker::Wandb).then(|| project.unwrap_or_else(|| "lorakiln".into())),
        })
    }
}
