//! `lorakiln dataset`.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command};
use serde_json::json;

use super::{Console, flags, train};
use crate::cache::Cache;
use crate::config::PreviewPlan;
use crate::data::{Dataset, Flaw, Order, Preview, Shown};
use crate::error::{Remarks, Result};
use crate::progress::Progress;

/// Check a dataset, and write each image and caption as training sees them; needs no model
#[derive(Args)]
struct Arguments {
    /// Where the images, the captions, a page and a contact sheet go. Without it, nothing is written
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn command() -> Command {
    flags::command::<Arguments>("dataset", &[]).args(train::config_arguments()).args(flags::every_flag())
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { out } = flags::arguments(matches)?;
    let plan = PreviewPlan::new(&train::given(matches)?, console)?;
    let cache = Cache::open(out.as_deref().unwrap_or(".".as_ref()), console)?;
    let dataset = Dataset::check(&plan.data, &cache, console)?;
    console.remark(&dataset.remarks);
    let order = Order::new(&dataset, &plan.data, plan.length, plan.seed);
    let images = Shown::all(&dataset, &order);
    let preview = out.as_ref().map(|out| Preview::write(&dataset, &images, out, console)).transpose()?;

    let captions_vary = dataset.captions_vary();
    let remarks = Remarks::from_iter([&plan.remarks, &dataset.remarks]);
    let validated = Vec::from_iter(dataset.validation_files().into_iter().map(|file| file.display().to_string()));
    let validation = String::from_iter(validated.iter().map(|file| format!("For validation: {file}\n")));
    let count = images.len();
    let done = match out.as_ref().zip(preview.as_ref()) {
        Some((out, Preview { page, .. })) => format!(
            "Wrote {count} images to {}; {} shows them with their captions and warnings.",
            out.display(),
            page.display()
        ),
        None => format!("Checked {count} images. To see them as training does, add --out DIR."),
    };
    let text = format!(
        "{done}\nAn epoch has {} images with repeats, in {} steps.\n{validation}{}",
        dataset.with_repeats(),
        order.steps_per_epoch,
        if captions_vary { "Captions vary from step to step; these are the first that each image gets." } else { "" }
    );
    let result = json!({
        "images": dataset.with_repeats(),
        "image_files": images.len(),
        "steps_per_epoch": order.steps_per_epoch,
        "captions_vary": captions_vary,
        "fingerprint": dataset.fingerprint(),
        "contact_sheet": preview.as_ref().map(|preview| preview.sheet.to_string_lossy()),
        "page": preview.as_ref().map(|preview| preview.page.to_string_lossy()),
        "duplicates": Vec::from_iter(dataset.review.duplicates.iter().map(texts)),
        "too_small": texts(dataset.review.images_with(Flaw::TooSmall)),
        "pictures": images,
        "warnings": remarks.warnings,
        "notes": remarks.notes,
        "validation_images": validated,
    });
    console.result(&result, &text);
    Ok(())
}

fn texts<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<String> {
    paths.into_iter().map(|path| path.display().to_string()).collect()
}
