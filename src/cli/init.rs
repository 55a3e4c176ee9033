//! `lorakiln init`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};

use clap::{ArgMatches, Args, Command};
use serde_json::json;

use super::{Console, flags, train};
use crate::config::{Given, Purpose};
use crate::data::{CaptionFiles, FolderImage};
use crate::error::{Error, Problems, Result};
use crate::progress::as_argument;
use crate::train::{Run, suggest};
use crate::weights::write_atomically;

/// Write a first config that suits these images, this model and this device
#[derive(Args)]
struct Arguments {
    /// The images, each with its caption in a .txt file of the same name
    folder: PathBuf,
    /// A .safetensors or .gguf file, a diffusers folder or a Hub id
    #[arg(long)]
    model: PathBuf,
    /// What the adapter is to learn. An edit needs its pairs, as in --conditioning_data_dir
    #[arg(long, value_enum, default_value_t)]
    purpose: Purpose,
    /// The config to write. The adapter gets its name [default: the folder's name, with .toml]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Replace that file, if it exists
    #[arg(long = "overwrite", id = "replace")]
    overwrite: bool,
}

/// Each is a path, or for a model a Hub id.
fn path_flags() -> Vec<&'static str> {
    [flags::PARTS, &["assistant_lora", "conditioning_data_dir"]].concat()
}

/// The options beside the model's parts that go into the config as they were typed.
fn kept_flags() -> Vec<&'static str> {
    let of_folder = ["include_subfolders", "masked_loss", "masks_beside_images", "controls_beside_images"];
    [&["trigger_word", "instance_prompt", "validation_prompt", "distilled"][..], &of_folder, &flags::DEVICE].concat()
}

pub fn command() -> Command {
    flags::command::<Arguments>("init", &[path_flags(), kept_flags()].concat()).mut_arg("validation_prompt", |flag| {
        flag.num_args(1).help("What the samples show [default: the captions' shared tags]")
    })
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { folder, model, purpose, out, overwrite } = flags::arguments(matches)?;
    // A wrong value is refused under its flag's name.
    flags::options("", matches)?;
    let real = folder.canonicalize().ok().filter(|real| real.is_dir()).ok_or_else(|| {
        Error::input(format!("{} is no folder. Give the folder that holds the images.", folder.display()))
    })?;
    let out =
        out.unwrap_or_else(|| Path::new(real.file_name().unwrap_or("lora".as_ref())).with_added_extension("toml"));
    if out.extension().is_none_or(|ending| !ending.eq_ignore_ascii_case("toml")) {
        return Err(Error::input(format!("--out is {}, but must be the path of a .toml file.", out.display())));
    }
    if out.symlink_metadata().is_ok() && !overwrite {
        return Err(not_written(&out, &io::ErrorKind::AlreadyExists.into()));
    }

    if purpose == Purpose::Edit
        && !["conditioning_data_dir", "controls_beside_images"].iter().any(|id| matches.contains_id(id))
    {
        return Err(Error::input(
            "An edit is learnt from pairs. Put each image's control, under its name, in a folder, and give that as --conditioning_data_dir.",
        ));
    }

    let typed = |name: &'static str| Some((name, matches.get_one::<String>(name)?.clone()));
    let mut given = vec![("pretrained_model_name_or_path", path_or_hub_id(&model)?)];
    for (name, text) in path_flags().into_iter().filter_map(typed) {
        given.push((name, path_or_hub_id(text.as_ref())?));
    }
    given.extend([
        ("train_data_dir", absolute(&folder)?),
        ("output_dir", absolute(&out.with_file_name("output"))?),
        ("output_name", text_of(out.file_stem().unwrap_or_default().as_ref())?),
    ]);
    given.extend(kept_flags().into_iter().filter_map(typed));

    let captioning = if matches.contains_id("instance_prompt") {
        None
    } else {
        captioning(&folder, matches.contains_id("trigger_word"))
    };
    let draft = suggest(given, purpose, console)?;
    let config = draft.to_string();
    let mut given = Given::default();
    given.add_toml(&config, &out.display().to_string())?;
    let report = |run: Run, console: &Console| {
        let plan = run.summary();
        if run.is_rank_zero() && overwrite {
            write_atomically(&out, config.as_bytes())?;
        } else if run.is_rank_zero() {
            write_new(&out, &config).map_err(|cause| not_written(&out, &cause))?;
        }
        let text = format!(
            "{}\nWrote {}. {}To train, run:\n  lorakiln train {}",
            train::describe(&plan),
            out.display(),
            captioning.as_ref().map_or(String::new(), |(count, command)| format!(
                "{count} images have no caption. To write theirs, run:\n  {command}\n"
            )),
            as_argument(&out)
        );
        let result = json!({
            "config": out.to_string_lossy(),
            "resolution": draft.side,
            "caption_command": captioning.as_ref().map(|(_, command)| command),
            "plan": plan,
        });
        console.result(&result, &text);
        Ok(None)
    };
    Run::on_each_replica(&given, true, console, Console::mute, report).map(drop)
}

/// How many images have no caption, and the command that writes theirs.
fn captioning(folder: &Path, has_trigger: bool) -> Option<(usize, String)> {
    // The dataset's own check names what is wrong with the folder.
    let images = FolderImage::all_under(folder, CaptionFiles::Any, &mut Problems::default()).ok()?;
    let count = images.iter().filter(|image| !image.has_caption).count();
    // A caption takes the place of the folder's name.
    let names = BTreeSet::from_iter(images.iter().filter_map(|image| image.stand_in.as_ref()));
    let kept = names
        .first()
        .filter(|_| names.len() == 1 && !has_trigger)
        .map(|name| format!(" --trigger_word {}", as_argument(name)));
    (count > 0).then(|| (count, format!("lorakiln caption {}{}", as_argument(folder), kept.unwrap_or_default())))
}

fn text_of(path: &Path) -> Result<String> {
    path.to_str()
        .map(str::to_owned)
        .ok_or_else(|| Error::input(format!("{} is not Unicode, so no config can name it. Rename it.", path.display())))
}

/// So that the config works from any folder.
fn absolute(path: &Path) -> Result<String> {
    text_of(&path::absolute(path).map_err(|cause| Error::unreadable(path, cause))?)
}

fn path_or_hub_id(path: &Path) -> Result<String> {
    if path.exists() { absolute(path) } else { text_of(path) }
}

fn write_new(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::create_new(path)?.write_all(text.as_bytes()).inspect_err(|_| drop(fs::remove_file(path)))
}

fn not_written(path: &Path, cause: &io::Error) -> Error {
    Error::input(match cause.kind() {
        io::ErrorKind::AlreadyExists => {
            format!(
                "{} exists, and init replaces no file without --overwrite. Add that, or pass another --out.",
                path.display()
            )
        }
        _ => format!("{} Pass another --out.", Error::unwritable(path, cause)),
    })
}
