//! `lorakiln dataset`.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command};
use serde_json::json;

use super::{Console, flags, train};
use crate::config::PreviewPlan;
use crate::data::{Dataset, Order, Preview};
use crate::error::Result;
use crate::progress::Progress;

/// Write each picture and caption as training sees them; needs no model
#[derive(Args)]
struct Arguments {
    /// Where the pictures, the captions and a contact sheet go
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn command() -> Command {
    flags::command::<Arguments>("dataset", &[]).args(train::config_arguments()).args(flags::every_flag())
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { out } = flags::arguments(matches)?;
    let plan = PreviewPlan::new(&train::given(matches)?, console)?;
    let dataset = Dataset::check(&plan.data, console)?;
    dataset.warnings.iter().for_each(|warning| console.warn(warning));
    let order = Order::new(&dataset, &plan.data, plan.length, plan.seed);
    let Preview { pictures, sheet } = Preview::write(&dataset, &order, &out, console)?;

    let captions_vary = dataset.fixed_captions().is_none();
    let text = format!(
        "Wrote {} pictures to {}; {} gives an overview.\nAn epoch has {} pictures with repeats, in {} steps.\n{}",
        pictures.len(),
        out.display(),
        sheet.display(),
        dataset.with_repeats(),
        order.steps_per_epoch,
        if captions_vary { "Captions vary from step to step; these are the first that each picture gets." } else { "" }
    );
    let result = json!({
        "images": dataset.with_repeats(),
        "image_files": pictures.len(),
        "steps_per_epoch": order.steps_per_epoch,
        "captions_vary": captions_vary,
        "fingerprint": dataset.fingerprint(),
        "contact_sheet": sheet.to_string_lossy(),
        "pictures": pictures,
        "warnings": ([plan.warnings, dataset.warnings].concat()),
    });
    console.result(&result, &text);
    Ok(())
}
