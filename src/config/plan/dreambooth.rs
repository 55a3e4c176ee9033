//! DreamBooth as diffusers' scripts do it: one prompt for the subject, and class images beside each batch.

use super::{GeneratedPlan, Source, SubsetPlan};
use crate::config::Options;
use crate::config::prompts::SamplePrompt;
use crate::config::tracked::{Need, When};
use crate::error::Problems;

impl Options {
    /// The subject's images with their prompt, and then any class images.
    pub(super) fn with_dreambooth(&self, subject: Option<SubsetPlan>) -> impl Iterator<Item = SubsetPlan> + use<> {
        let names_captions = self.captions.caption_extension.is_some() || self.captions.caption_column.is_some();
        let subject = subject.map(|subject| SubsetPlan {
            class_tokens: self.data.instance_prompt.read_if(Need::ClassTokens),
            reads_captions: self.data.instance_prompt.is_none() || names_captions,
            ..subject
        });
        let class =
            self.data.class_data_dir.as_ref().cloned().filter(|_| *self.data.with_prior_preservation).map(|folder| {
                SubsetPlan {
                    repeats: 1.0,
                    images_per_epoch: None,
                    captions_are_names: false,
                    shared_caption: None,
                    class_tokens: self.data.class_prompt.read(),
                    reads_captions: false,
                    mask_folder: None,
                    controls: None,
                    ..self.subset(Source::Folder(folder), "class_data_dir".into(), true)
                }
            });
        subject.into_iter().chain(class)
    }

    pub(super) fn prior(&self, size: (usize, usize), problems: &mut Problems) -> Option<GeneratedPlan> {
        let is_on = self.data.with_prior_preservation.read();
        let on = When::holds(is_on, "without with_prior_preservation");
        let folder = self.data.class_data_dir.read_if(&on);
        let text = self.data.class_prompt.read_if(&on);
        let count = self.data.num_class_images.read_if(&on).0;
        if !is_on {
            return None;
        }
        if self.data.reg_data_dir.is_some() {
            problems.refuse(
                "reg_data_dir",
                "reg_data_dir and with_prior_preservation both give class images. Remove one of them.",
            );
        }
        let (Some(folder), Some(text)) = (folder, text) else {
            problems.refuse(
                "with_prior_preservation",
                "with_prior_preservation needs class_data_dir and class_prompt. Set both, or remove it.",
            );
            return None;
        };
        if [&*self.data.instance_data_dir, &*self.data.train_data_dir]
            .into_iter()
            .flatten()
            .any(|subject| *subject == folder)
        {
            problems.refuse(
                "class_data_dir",
                "class_data_dir is the folder of the subject's images. Give it a folder of its own.",
            );
        }
        // The options of the samples must not change what trains.
        let usual = Self::default().usual_prompt(size, problems);
        let prompt = SamplePrompt { text, place: "class_prompt".into(), ..usual };
        Some(GeneratedPlan { folder, count, prompts: vec![prompt], are_class_images: true })
    }
}
