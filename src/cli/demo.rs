//! `lorakiln demo`: teaches a tiny built-in model something new, through the ordinary `train`.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command};
use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use serde_json::json;

use super::{Console, flags, train};
use crate::config::{Backend, Given, ModelPlan};
use crate::demo::{self, MODEL, PROMPTS};
use crate::device::{self, Device};
use crate::error::{Error, Result};
use crate::families::{Checkpoint, of_file};
use crate::progress::{Progress, Silent};
use crate::sample::save_png;
use crate::train::Outcome;
use crate::weights::Weights;

const SIDE: usize = 64;

/// Teach a tiny built-in model to generate a smiley; needs no download and no GPU
#[derive(Args)]
struct Arguments {
    /// Where the model, the images and the results go
    #[arg(long = "output_dir", id = "folder", value_name = "DIR", default_value = "lorakiln-demo")]
    folder: PathBuf,
}

pub fn command() -> Command {
    flags::command::<Arguments>("demo", &[&flags::DEVICE[..], &["max_train_steps"]].concat())
}

pub fn model() -> Result<Checkpoint> {
    let file = Weights::built_in("the demo's model", MODEL)?;
    Checkpoint::check(of_file(&file)?.open(file.into(), &ModelPlan::default(), &Silent)?)
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { folder } = flags::arguments(matches)?;
    let choice = flags::options("", matches)?.device()?;
    let device = match device::open(choice) {
        Err(_) if choice.backend == Backend::Auto && choice.index == 0 => {
            console.note("There is no usable GPU, so the demo runs on the CPU.");
            Device::cpu()
        }
        opened => opened?,
    };
    let options = demo::unpack(&folder.join(demo::MODEL_FILE), &folder.join("demo-pictures"))
        .map_err(|error| Error::input(format!("{error} Choose another --output_dir.")))?;

    let mut given = Given::default();
    given.add_toml(demo::CONFIG, "the demo's config")?;
    flags::add_to(&mut given, matches);
    options.into_iter().for_each(|(name, value)| given.add_flag(name, value));
    given.add_flag("output_dir", folder.to_string_lossy().as_ref().into());
    given.add_flag("backend", device.description().backend.to_string().into());
    let Some(outcome) = train::train(&given, console)? else { return Ok(()) };

    let path = folder.join("before-after.png");
    let row = |files: Option<&[String; PROMPTS.len()]>| {
        let open =
            |file: &String| Ok(image::open(file).map_err(|cause| Error::unreadable(file.as_ref(), cause))?.into_rgb8());
        files.into_iter().flatten().map(open).collect::<Result<Vec<_>>>()
    };
    save_png(&sheet(&[row(outcome.samples.first_chunk())?, row(outcome.samples.last_chunk())?]), &path, &[])?;

    let text = format!(
        "{} shows these prompts before training (top) and after:\n  {}\n{}",
        path.display(),
        PROMPTS.join("\n  "),
        train::conclude(&outcome)
    );
    let Outcome { adapter, report, .. } = outcome;
    console.result(
        &json!({"picture": path.to_string_lossy(), "adapter": adapter, "prompts": PROMPTS, "report": report}),
        &text,
    );
    Ok(())
}

/// The images, enlarged, in rows on white.
fn sheet(rows: &[Vec<RgbImage>]) -> RgbImage {
    const CELL: u32 = 3 * SIDE as u32;
    const GAP: u32 = 8;
    let corner = |index: usize| GAP + index as u32 * (CELL + GAP);
    let mut sheet = RgbImage::from_pixel(corner(PROMPTS.len()), corner(rows.len()), Rgb([255; 3]));
    for (row, images) in rows.iter().enumerate() {
        for (column, image) in images.iter().enumerate() {
            let enlarged = imageops::resize(image, CELL, CELL, FilterType::CatmullRom);
            imageops::replace(&mut sheet, &enlarged, corner(column).into(), corner(row).into());
        }
    }
    sheet
}
