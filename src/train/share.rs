//! What a finished run does for sharing: it writes its model card, and may upload itself. A failure is only a warning.

use std::path::{Path, PathBuf};

use super::{Outcome, Run, files};
use crate::adapters::Tokens;
use crate::config::{ControlPlan, UploadPlan};
use crate::error::Result;
use crate::paths::{in_link, name_of, short_name};
use crate::progress::Progress;
use crate::report::{Card, SAMPLES, find_samples, is_unedited_card};
use crate::weights::{UploadFile, Uploader, as_hub_id, write_atomically};

/// The Hub shows the card of this name.
const README: &str = "README.md";

/// Says before the training if its upload cannot succeed.
pub fn check_upload(run: &Run, progress: &dyn Progress) {
    if let Some(plan) = &run.plan.upload
        && let Err(error) = Uploader::new(plan, progress)
    {
        progress.warn(&format!("The upload to {} will fail: {error}", plan.id));
    }
}

pub fn share(run: &Run, outcome: Outcome, progress: &dyn Progress) -> Outcome {
    let output = &run.plan.output;
    let save = output.adapter("");
    let tokens = run.plan.step.network.tokens.as_ref().map(|_| Tokens::beside(&save));
    let named = output.files_of("").into_iter().chain(tokens).map(|file| {
        let inside = file.strip_prefix(&save).ok().filter(|_| output.saves_folders());
        (inside.map_or_else(|| name_of(&file), |own| own.to_string_lossy().replace('\\', "/")), file)
    });
    // The run's card takes the place of the base model's.
    let files = Vec::from_iter(named.filter(|(name, _)| name != README));
    let samples = last_samples(run);
    let path = files::card(output);
    let written = write_atomically(&path, card(run, &files, &samples).render().as_bytes());
    let card = written.inspect_err(|failure| progress.warn(&failure.to_string())).ok().map(|()| path);

    let uploaded = run.plan.upload.as_ref().and_then(|plan| {
        let warn = |error: &_| {
            progress.warn(&format!(
                "The upload to {} failed, and the adapter is saved. {error} To try again, add --resume latest.",
                plan.id
            ))
        };
        upload(plan, &files, &samples, card.as_deref(), progress).inspect_err(warn).ok()
    });
    Outcome { card: card.map(|path| path.display().to_string()), uploaded, ..outcome }
}

/// Each prompt with its file.
fn last_samples(run: &Run) -> Vec<(String, PathBuf)> {
    let found = find_samples(&run.plan.output.folder, &run.plan.output.name);
    let of_prompt = run.previews.iter().enumerate().filter_map(|(prompt, request)| {
        let own = found.iter().filter(|file| (file.prompt, file.seed) == (prompt, request.seed));
        Some((request.prompt.clone(), own.max_by_key(|file| file.step)?.path.clone()))
    });
    of_prompt.collect()
}

fn card(run: &Run, files: &[(String, PathBuf)], samples: &[(String, PathBuf)]) -> Card {
    let output = &run.plan.output;
    let model = &run.plan.model.path;
    let told = |key: &str| output.metadata.as_ref()?.get(key).cloned();
    let new_tokens = || {
        let spellings = Vec::from_iter(run.token_names.spellings().into_iter().map(|(_, tokens)| tokens));
        run.plan.step.network.tokens.as_ref().map(|_| spellings.join(", "))
    };
    Card {
        title: told("modelspec.title").unwrap_or(output.name.clone()),
        description: told("modelspec.description"),
        trigger: told("modelspec.trigger_phrase").or_else(new_tokens),
        licence: told("modelspec.license"),
        kind: match run.plan.step.network.control {
            Some(ControlPlan::ControlNet | ControlPlan::Lllite(_)) => "controlnet",
            None if run.tuned.is_some() => "fine-tune",
            None => "lora",
        },
        family: run.checkpoint.family.spec().name,
        model_name: short_name(model),
        model_id: as_hub_id(model).filter(|_| !model.exists()).map(|(id, _)| id),
        files: files.iter().map(|(name, _)| name.clone()).collect(),
        samples: samples.iter().map(|(prompt, file)| (prompt.clone(), name_of(file))).collect(),
        settings: output.metadata.as_ref().map(|_| run.plan.chosen(run.order.steps).to_string()),
    }
}

/// Returns the address of the repository.
fn upload(
    plan: &UploadPlan,
    files: &[(String, PathBuf)],
    samples: &[(String, PathBuf)],
    card: Option<&Path>,
    progress: &dyn Progress,
) -> Result<String> {
    let of_samples = samples.iter().map(|(_, file)| (file, format!("{SAMPLES}/{}", name_of(file))));
    let named = files.iter().map(|(name, file)| (file, name.clone())).chain(of_samples);
    let mut uploads = named.map(|(file, name)| UploadFile::open(file, name)).collect::<Result<Vec<_>>>()?;
    let uploader = Uploader::new(plan, progress)?.open()?;
    if let Some(card) = card {
        let mut file = UploadFile::open(card, README.into())?;
        let link = format!("]({})", in_link(&files[0].0));
        if uploader.replaced_text(&file)?.is_some_and(|text| !is_unedited_card(&text) || !text.contains(&link)) {
            file.name = name_of(card);
            progress.note(&format!("The repository has a {README} of its own, so the card is {} there.", file.name));
        }
        uploads.push(file);
    }
    uploader.commit(&uploads, &format!("Upload {}", files[0].0))
}
