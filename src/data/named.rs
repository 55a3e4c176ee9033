//! `dataset_name`: Parquet files on the disk or on the Hub, or else a folder of images.

use std::path::{Path, PathBuf};

use super::listing::{Listing, has_ending, name_of};
use super::manifest::{self, Entry};
use super::shard::{ImageColumn, Shard};
use super::{caption, split, unpacked};
use crate::cache::Cache;
use crate::config::{Controls, SubsetPlan};
use crate::error::{Error, Problems, Result};
use crate::progress::Progress;
use crate::weights::HubDataset;

/// As in `CONFIG/data/train/0000.parquet`.
const MOST_FOLDERS: usize = 3;

pub enum Named {
    FeatureMaps(PathBuf),
    Parquet(Shards),
}

pub struct Shards {
    /// Without one, `files` are paths on the disk.
    hub: Option<Box<HubDataset>>,
    files: Vec<PathBuf>,
}

fn is_parquet(file: &Path) -> bool {
    has_ending(file, &["parquet"])
}

/// By their paths from `folder`, with `/` between the parts.
fn parquet_under(folder: &Path, depth: usize) -> Result<Vec<String>> {
    let listing = Listing::read(folder, "dataset_name")?;
    let mut names: Vec<_> = listing.files.iter().filter(|file| is_parquet(file)).map(|file| name_of(file)).collect();
    for inner in listing.folders.iter().filter(|_| depth > 0) {
        names.extend(parquet_under(inner, depth - 1)?.iter().map(|name| format!("{}/{name}", name_of(inner))));
    }
    Ok(names)
}

impl Named {
    pub fn find(name: &Path, config: Option<&str>, progress: &dyn Progress) -> Result<Self> {
        let shown = name.display().to_string();
        let (hub, names) = if name.is_dir() {
            (None, parquet_under(name, MOST_FOLDERS)?)
        } else if name.exists() {
            return match config {
                None => Ok(Self::Parquet(Shards { hub: None, files: vec![name.to_owned()] })),
                Some(_) => {
                    Err(Error::input(format!("{shown} is one file, so it has no dataset_config_name. Remove that.")))
                }
            };
        } else {
            let hub = HubDataset::open(name, progress)?;
            let names = hub.files.iter().filter(|file| is_parquet(file.as_ref())).cloned().collect();
            (Some(Box::new(hub)), names)
        };
        match hub {
            Some(_) if names.is_empty() => Err(Error::input(format!(
                "The Hub dataset {shown} has no Parquet files. Download its images, and give their folder as dataset_name."
            ))),
            None if names.is_empty() => {
                Ok(Self::FeatureMaps(train_folder(config.map_or(name.to_owned(), |config| name.join(config)))))
            }
            _ => {
                let root = if hub.is_some() { Path::new("") } else { name };
                let files = split::train_files(&shown, names, config)?.iter().map(|file| root.join(file)).collect();
                Ok(Self::Parquet(Shards { hub, files }))
            }
        }
    }
}

fn train_folder(root: PathBuf) -> PathBuf {
    let inner = ["", "data"].into_iter().flat_map(|above| split::TRAIN.map(|split| root.join(above).join(split)));
    let inner = inner.filter(|folder| folder.is_dir()).find(|_| !root.join(manifest::NAME).exists());
    inner.unwrap_or(root)
}

impl Shards {
    /// At most `most` rows. A file that they do not reach is neither downloaded nor read.
    pub fn read(
        &self,
        plan: &SubsetPlan,
        most: usize,
        problems: &mut Problems,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Vec<Entry> {
        let mut entries = Vec::new();
        let mut left = most;
        for file in &self.files {
            let path = match &self.hub {
                _ if left == 0 => break,
                Some(hub) => hub.fetch(&file.to_string_lossy(), progress),
                None => Ok(file.clone()),
            };
            let Some(shard) = problems.keep(path.and_then(Shard::open)) else { break };
            let rows = shard.rows().min(left);
            let Some(own) = self.entries(&shard, rows, plan, problems, cache, progress) else { break };
            entries.extend(own);
            left -= rows;
        }
        entries
    }

    fn entries(
        &self,
        shard: &Shard,
        rows: usize,
        plan: &SubsetPlan,
        problems: &mut Problems,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Option<Vec<Entry>> {
        let usual = manifest::CAPTION_COLUMNS.into_iter().find(|name| shard.columns().any(|column| column == *name));
        let captions = plan.caption_column.as_deref().or(usual).unwrap_or("text");
        let controls = match &plan.controls {
            Some(Controls::Column(name)) => shard.images("conditioning_image_column", name).map(Some),
            Some(Controls::Folder(_)) => Err(Error::input(
                "The rows of a Parquet file have no names to look for in conditioning_data_dir. Set conditioning_image_column instead.",
            )),
            None => Ok(None),
        };
        let images = problems.keep(shard.images("image_column", &plan.image_column));
        let controls = problems.keep(controls);
        let captions = problems.keep(plan.reads_captions.then(|| shard.texts("caption_column", captions)).transpose());
        let images = images?;
        let controls = controls?;
        let captions = captions?;

        let captions = problems.keep(captions.map(|leaf| shard.read_texts(leaf, rows)).transpose())?;
        let images = problems.keep(self.files_of(shard, &images, rows, cache, progress))?;
        let controls =
            problems.keep(controls.map(|column| self.files_of(shard, &column, rows, cache, progress)).transpose())?;
        let mut captions = captions.into_iter().flatten();
        let mut controls = controls.into_iter().flatten();
        let entry = |(row, image)| {
            let texts = captions.next().unwrap_or_default();
            let control = controls.next().transpose();
            let place = format!("Row {row} of {}", shard.path.display());
            let caption = problems.keep(caption::choices(texts.iter().map(String::as_str), &place));
            let image = problems.keep(image);
            let control = problems.keep(control);
            Some(Entry { image: image?, control: control?, caption: caption? })
        };
        Some(images.into_iter().enumerate().filter_map(entry).collect())
    }

    /// For each row, the file that holds its image.
    fn files_of(
        &self,
        shard: &Shard,
        column: &ImageColumn,
        rows: usize,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Vec<Result<PathBuf>>> {
        let paths = column.path.map(|leaf| shard.read_texts(leaf, rows)).transpose()?;
        let files =
            column.bytes.map(|leaf| unpacked::unpack(shard, column.name, leaf, rows, cache, progress)).transpose()?;
        let mut paths = paths.into_iter().flatten();
        let mut files = files.into_iter().flatten();
        let file = |row| {
            let file = files.next().flatten();
            let path = paths.next().and_then(|mut paths| paths.pop());
            // A dataset from the Hub has no say over the files on this disk.
            let places = path
                .iter()
                .filter(|_| self.hub.is_none())
                .flat_map(|path| [shard.path.with_file_name("").join(path), path.into()]);
            file.into_iter().chain(places).find(|file| file.is_file()).ok_or_else(|| {
                Error::input(format!(
                    "Row {row} of {} holds no image in the column {:?}. Mend or remove that row, or name another column.",
                    shard.path.display(),
                    column.name
                ))
            })
        };
        Ok((0..rows).map(file).collect())
    }
}
