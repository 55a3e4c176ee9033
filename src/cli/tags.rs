//! `lorakiln tags`.

use std::path::{Path, PathBuf};

use clap::{ArgMatches, Args, Command};
use serde_json::json;

use super::{Console, caption, flags};
use crate::caption::tags::{self, Change};
use crate::caption::undo;
use crate::data::CaptionFiles;
use crate::error::{Error, Problems, Result};
use crate::progress::{Progress, as_argument};

/// Count the tags in a folder's captions, or add, remove and replace them
#[derive(Args)]
struct Arguments {
    /// The images and their captions. Subfolders count too
    folder: PathBuf,
    /// Add these to each caption that lacks them
    #[arg(long, value_name = "TAG", num_args = 1..)]
    add: Vec<String>,
    /// Put the added tags before the others
    #[arg(long, requires = "add")]
    first: bool,
    /// Add to each line, where a step draws one. Otherwise all lines are one caption
    #[arg(long = "each_line", requires = "add")]
    each_line: bool,
    /// The ending of the caption files [default: the one that training reads]
    #[arg(long = "caption_extension", value_parser = caption::ending)]
    ending: Option<String>,
    /// Take these out of each caption
    #[arg(long, value_name = "TAG", num_args = 1..)]
    remove: Vec<String>,
    /// Put NEW in the place of the tag OLD
    #[arg(long, value_names = ["OLD", "NEW"], num_args = 2)]
    replace: Vec<String>,
    /// Take back the last edit that `tags` or `caption` made to this folder
    #[arg(long, conflicts_with_all = ["add", "remove", "replace"])]
    undo: bool,
}

pub fn command() -> Command {
    flags::command::<Arguments>("tags", &[])
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let arguments: Arguments = flags::arguments(matches)?;
    let folder = &arguments.folder;
    if arguments.undo {
        return take_back(folder, console);
    }
    let change = change(&arguments)?;
    let files = arguments.ending.as_deref().map_or(CaptionFiles::Any, CaptionFiles::Only);
    let images = caption::images_under(folder, files, console)?;
    let mut problems = Problems::default();
    let captions = Vec::from_iter(images.iter().filter_map(|image| problems.keep(image.read_caption())));
    problems.finish()?;
    let counts = tags::count(captions.iter().map(String::as_str));

    if change.added.is_empty() && change.removed.is_empty() && change.replaced.is_empty() {
        let uncaptioned = images.iter().filter(|image| !image.has_caption).count();
        let lines = counts.iter().map(|(tag, count)| format!("{count:>6}  {}\n", tag.replace(char::is_control, " ")));
        let text =
            format!("{}{} images, {uncaptioned} of them with no caption.", String::from_iter(lines), images.len());
        let tags = serde_json::Map::from_iter(counts.iter().map(|&(tag, count)| (tag.to_owned(), count.into())));
        console.result(&json!({"images": images.len(), "uncaptioned": uncaptioned, "tags": tags}), &text);
        return Ok(());
    }
    for tag in change.removed.iter().chain(change.replaced.iter().map(|(old, _)| old)) {
        if counts.iter().all(|(own, _)| own != tag) {
            console.warn(&format!("No caption has the tag {tag:?}. Only a whole tag matches, in its own case."));
        }
    }
    let changed = change.write(folder, images.iter().zip(&captions))?;
    let way_back = format!(" To take that back, run: lorakiln tags {} --undo", as_argument(folder));
    let text = format!("Changed {changed} captions.{}", if changed > 0 { &way_back } else { "" });
    console.result(&json!({"images": images.len(), "changed": changed}), &text);
    Ok(())
}

fn change(arguments: &Arguments) -> Result<Change> {
    let mut replaced = Vec::new();
    for [old, new] in arguments.replace.as_chunks().0 {
        if tags::of(old).count() != 1 {
            return Err(Error::input(format!(
                "--replace takes one tag for OLD, and {old:?} is not. Give it once for each."
            )));
        }
        replaced.push((tags::of(old).collect(), new.clone()));
    }
    let added = caption::listed_tags("--add", &arguments.add)?;
    Ok(Change {
        removed: caption::listed_tags("--remove", &arguments.remove)?,
        replaced,
        added,
        adds_first: arguments.first,
        adds_to_each_line: arguments.each_line,
    })
}

fn take_back(folder: &Path, console: &Console) -> Result<()> {
    let undone = undo(folder)?.ok_or_else(|| {
        Error::input(format!("No edit of {} can be undone. Give the folder that the edit was given.", folder.display()))
    })?;
    let changed_since = Vec::from_iter(undone.changed_since.iter().map(|file| file.display().to_string()));
    if !changed_since.is_empty() {
        console.warn(&format!(
            "These were changed after that edit, and stay as they are: {}. Their earlier texts are in {}.",
            changed_since.join(", "),
            undone.kept.display()
        ));
    }
    let result = json!({"restored": undone.restored, "changed_since": changed_since});
    console.result(&result, &format!("Restored {} captions.", undone.restored));
    Ok(())
}
