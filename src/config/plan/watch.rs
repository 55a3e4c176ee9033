//! How a run shows its progress: samples, the validation loss and logs. None of it changes the adapter.

use std::path::PathBuf;

use super::OutputPlan;
use crate::config::options::Options;
use crate::config::read::Reader;
use crate::config::setting::{Count, Setting, choices};
use crate::error::Problems;

choices!(Sampler {
    Euler = "euler" | "k_euler",
    EulerAncestral = "euler_a" | "euler_ancestral" | "k_euler_a",
    Ddim = "ddim",
    DpmPlusPlus2M = "dpmpp_2m" | "dpmsolver++",
});
choices!(Schedule { Normal = "normal", Simple = "simple", Karras = "karras", });
choices!(Tracker { TensorBoard = "tensorboard", Wandb = "wandb" | "all", None = "none", });

/// The other samplers of kohya and ComfyUI, by the nearest of ours.
const STAND_INS: [(Sampler, &str); 3] = [
    (Sampler::Euler, "euler_cfg_pp gradient_estimation"),
    (
        Sampler::EulerAncestral,
        "dpm_2_a k_dpm_2_a dpm_2_ancestral dpmpp_2s_ancestral euler_ancestral_cfg_pp dpmpp_sde dpmpp_sde_gpu \
        dpmpp_2m_sde dpmpp_2m_sde_gpu dpmpp_3m_sde dpmpp_3m_sde_gpu er_sde sa_solver ddpm lcm",
    ),
    (
        Sampler::DpmPlusPlus2M,
        "pndm plms lms k_lms heun heunpp2 dpm_2 k_dpm_2 dpmsolver dpmsingle dpm_fast dpm_adaptive uni_pc uni_pc_bh2 \
        deis ipndm res_multistep",
    ),
];

/// A sampler, with the name of the one that it stands in for.
#[derive(Clone, Copy, Debug)]
pub struct SamplerName(pub Sampler, pub Option<&'static str>);

impl Setting for SamplerName {
    fn expected() -> String {
        Sampler::expected()
    }

    fn read(value: &toml::Value) -> Option<Self> {
        let (written, mut others) = (value.as_str()?.trim(), STAND_INS.iter());
        Sampler::read(value).map(|own| Self(own, None)).or_else(|| {
            others.find_map(|&(own, names)| {
                Some(Self(own, Some(names.split_whitespace().find(|name| name.eq_ignore_ascii_case(written))?)))
            })
        })
    }

    fn write(&self) -> Option<toml::Value> {
        self.1.map(Into::into).or_else(|| self.0.write())
    }
}

impl SamplerName {
    pub fn nearest(self, problems: &mut Problems) -> Sampler {
        let Self(sampler, asked) = self;
        asked
            .into_iter()
            .for_each(|asked| problems.warn(format!("The sampler {asked} runs as {sampler}, the nearest.")));
        sampler
    }
}

#[derive(Clone)]
pub struct SamplePrompt {
    pub text: String,
    pub negative: Option<String>,
    /// Width and height.
    pub size: (usize, usize),
    /// Unset, it follows from the run's.
    pub seed: Option<u64>,
    /// Unset, these two are the family's.
    pub guidance: Option<f32>,
    pub steps: Option<usize>,
    /// For a distilled model, it beats `guidance`.
    pub distilled_guidance: Option<f32>,
    pub sampler: Sampler,
    pub schedule: Option<Schedule>,
    /// Its control picture.
    pub control: Option<PathBuf>,
    /// Such as "line 2 of prompts.txt".
    pub place: String,
}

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
            sampler: self.sample_sampler.nearest(problems),
            schedule: self.sample_schedule,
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
        let (prompts, samples) =
            (self.prompts(size, problems), Cadence::new(self.sample_every_n_steps, self.sample_every_n_epochs));
        if self.sample_prompts.is_none() && prompts.is_empty() && samples != Cadence::default() {
            problems.warn("No samples are drawn, since neither sample_prompts nor validation_prompt is set.");
        }
        let reads_controls = is_paired || self.control().is_some();
        match (self.control(), prompts.iter().find(|prompt| prompt.control.is_some() != reads_controls)) {
            (Some(_), Some(bare)) => problems.warn(format!(
                "No control picture is given for {}, so it shows only the base model. Use validation_image, or --cn in sample_prompts.",
                bare.place
            )),
            (None, Some(paired)) if !is_paired => problems.add(format!(
                "A control picture is given for {}, and only a control network or a run on pairs reads one. Remove validation_image or --cn.",
                paired.place
            )),
            _ => {}
        }
        let by_epochs = self.validate_every_n_epochs.or(self.validate_every_n_steps.is_none().then_some(Count(1)));
        WatchPlan {
            prompts,
            samples,
            samples_at_first: self.sample_at_first,
            validations: Cadence::new(self.validate_every_n_steps, by_epochs),
            asks_to_validate: self.validate_every_n_steps.or(self.validate_every_n_epochs).is_some(),
            most_validated: self.max_validation_steps.map(|most| most.0),
            events: self.events(output),
        }
    }

    fn prompts(&self, size: (usize, usize), problems: &mut Problems) -> Vec<SamplePrompt> {
        let (texts, pictures) = (&self.validation_prompt, &self.validation_image);
        if !pictures.is_empty()
            && (texts.is_empty() || texts.len() != pictures.len() && texts.len().min(pictures.len()) > 1)
        {
            problems.add(format!(
                "validation_image gives {} pictures for the {} prompts of validation_prompt. Give one for each prompt, one for all, or several for one prompt.",
                pictures.len(),
                texts.len()
            ));
        }
        if self.sample_prompts.is_none() && texts.is_empty() {
            return Vec::new();
        }
        let usual = self.usual_prompt(size, problems);
        let listed = self.sample_prompts.iter().flat_map(|prompts| prompts.load(&usual, &mut Reader::new(problems)));
        let plain = (0..texts.len().max(pictures.len())).zip(texts.iter().cycle()).flat_map(|(index, text)| {
            let control = pictures.get(index).or(pictures.first()).cloned();
            let prompt =
                SamplePrompt { text: text.clone(), control, place: "validation_prompt".into(), ..usual.clone() };
            std::iter::repeat_n(prompt, self.num_validation_images.0)
        });
        listed.chain(plain).collect()
    }

    fn events(&self, output: &OutputPlan) -> Option<Events> {
        let tracker = self.log_with.or(self.logging_dir.as_ref().map(|_| Tracker::TensorBoard))?;
        let root = self.logging_dir.clone().unwrap_or_else(|| output.folder.join("logs"));
        let run = format!("{}{}", self.log_prefix.as_deref().unwrap_or_default(), output.name);
        (tracker != Tracker::None).then(|| Events {
            folder: root.join(self.log_tracker_name.as_deref().unwrap_or_default()).join(run),
            wandb_project: (tracker == Tracker::Wandb)
                .then(|| self.log_tracker_name.clone().unwrap_or_else(|| "lorakiln".into())),
        })
    }
}
