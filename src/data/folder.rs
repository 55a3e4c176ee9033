//! Every image under a folder, with the file of its caption: for the commands that need no config.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use image::RgbImage;
use image::buffer::ConvertBuffer;

use super::caption::MOST_MEGABYTES;
use super::decode::{self, Reading};
use super::file_kinds::{CAPTION_ENDINGS, MASK_FOLDERS, OTHER_FOLDERS, is_conditioning_folder};
use super::folder_name::FolderName;
use super::listing::Listing;
use super::manifest;
use super::view::lay_on_white;
use crate::error::{Error, Problems, Result};
use crate::paths::name_of;
use crate::text_file;

pub struct FolderImage {
    pub path: PathBuf,
    /// The file that has it, or else `STEM.txt`.
    pub caption: PathBuf,
    /// That file holds something.
    pub has_caption: bool,
    /// The name in its `REPEATS_name` folder, if that trains for lack of a file.
    pub stand_in: Option<String>,
    /// These two lie beside it, or under its stem in a folder whose name says what they are.
    pub mask: Option<PathBuf>,
    pub controls: Vec<PathBuf>,
}

/// Which files are captions.
#[derive(Clone, Copy)]
pub enum CaptionFiles<'a> {
    /// Those that training reads first.
    Usual,
    /// All that training may read.
    Any,
    /// With this ending, as `caption_extension` gives it.
    Only(&'a str),
}

impl<'a> CaptionFiles<'a> {
    fn endings(self) -> Vec<&'a str> {
        match self {
            Self::Usual => CAPTION_ENDINGS[..2].to_vec(),
            Self::Any => CAPTION_ENDINGS.to_vec(),
            Self::Only(ending) => vec![ending],
        }
    }
}

/// Where the masks, and the controls, of the images in `folder` may be: in folders inside it or inside the root. As in
/// training, a subfolder with `folder`'s name takes the place of such a folder.
fn conditioning_of(folder: &Path, candidates: &[&PathBuf]) -> [Vec<Listing>; 2] {
    let listing = |path: &Path| {
        let shared = Listing::read(path, "its path").ok()?;
        match shared.folders.iter().find(|inner| name_of(inner) == name_of(folder)) {
            Some(own) => Listing::read(own, "its path").ok(),
            None => Some(shared),
        }
    };
    <[_; 2]>::from(OTHER_FOLDERS.split_at(MASK_FOLDERS)).map(|names| {
        let named = candidates.iter().filter(|path| names.contains(&name_of(path).to_lowercase().as_str()));
        named.filter_map(|path| listing(path)).collect()
    })
}

impl FolderImage {
    /// One for each caption's file. What is left out gets a warning in `problems`.
    pub fn all_under(root: &Path, files: CaptionFiles, problems: &mut Problems) -> Result<Vec<Self>> {
        let mut images = Self::all_under_but(root, &HashSet::new(), files, problems)?;
        let mut taken = HashSet::new();
        for Self { path, caption, .. } in images.extract_if(.., |image| !taken.insert(image.caption.clone())) {
            problems.warn(format!(
                "{} shares {} with another image. Rename it to give it its own.",
                path.display(),
                caption.display()
            ));
        }
        Ok(images)
    }

    /// Also those that share a caption's file. It enters none of the `skipped` folders.
    pub fn all_under_but(
        root: &Path,
        skipped: &HashSet<PathBuf>,
        files: CaptionFiles,
        problems: &mut Problems,
    ) -> Result<Vec<Self>> {
        let mut images = Vec::new();
        let mut visited = HashSet::new();
        let mut folders = vec![root.to_owned()];
        let mut of_root = None;
        while let Some(folder) = folders.pop() {
            let listing = Listing::read(&folder, "its path")?;
            // Links may lead back to one.
            if !visited.insert(folder.canonicalize().unwrap_or_default()) {
                continue;
            }
            if let Some(table) = manifest::inside(&listing) {
                problems.warn(format!(
                    "{} is left out, since its captions are in {}.",
                    folder.display(),
                    table.display()
                ));
                continue;
            }
            let in_root: &Vec<_> = of_root.get_or_insert_with(|| listing.folders.clone());
            let [masks, controls] = conditioning_of(&folder, &Vec::from_iter(listing.folders.iter().chain(in_root)));
            for image in Self::all_in(&folder, &listing, files, problems) {
                let [mask, control] = listing.labels_of(&image.path);
                let stem = image.path.file_stem().unwrap_or_default();
                let find = |listings: &'_ [Listing]| {
                    let found = listings.iter().map(|own| own.images_of(stem)).find(|files| !files.is_empty());
                    Vec::from_iter(found.into_iter().flatten().cloned())
                };
                let mask = mask.cloned().or_else(|| find(&masks).pop());
                let controls = control.map_or_else(|| find(&controls), |control| vec![control.clone()]);
                images.push(Self { mask, controls, ..image });
            }
            for inner in listing.folders.iter().rev().filter(|&inner| !skipped.contains(inner)) {
                match is_conditioning_folder(inner) {
                    true => problems
                        .note(format!("{} is left out: by its name it holds masks or controls.", inner.display())),
                    false => folders.push(inner.clone()),
                }
            }
        }
        Ok(images)
    }

    fn all_in(folder: &Path, listing: &Listing, files: CaptionFiles, problems: &mut Problems) -> Vec<Self> {
        let endings = files.endings();
        let new_ending = if let CaptionFiles::Only(ending) = files { ending } else { "txt" };
        let class = FolderName::of(folder, false).filter(|name| name.repeats.is_some()).map(|name| name.class);
        let mut images = Vec::new();
        for path in listing.images() {
            let of_name = |name| listing.with_stem(name, &endings);
            let own = path.file_stem().and_then(of_name).or_else(|| path.file_name().and_then(of_name));
            let caption = own.cloned().unwrap_or_else(|| path.with_extension(new_ending));
            let stand_in = class.clone().filter(|class| own.is_none() && !class.is_empty());
            let image =
                Self { path: path.clone(), caption, has_caption: false, stand_in, mask: None, controls: Vec::new() };
            images.push(Self { has_caption: image.is_captioned_now(), ..image });
        }
        let mut of_others = Problems::default();
        let used = images.iter().map(|image| image.caption.as_path()).collect();
        listing.name_the_rest(
            &used,
            "no image has their name, or --caption_extension does not choose them",
            &mut of_others,
        );
        of_others.take_remarks().warnings.into_iter().for_each(|warning| problems.warn(warning));
        if let Err(Error::Input(unreadable)) = of_others.finish() {
            unreadable.into_iter().for_each(|problem| problems.warn(problem.message));
        }
        images
    }

    /// Itself, its caption, its mask and its control. The caption may not exist.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.path, &self.caption].into_iter().chain(&self.mask).chain(&self.controls)
    }

    /// Upright, in sRGB and on white, as training sees it.
    pub fn open(&self) -> Result<RgbImage> {
        let hash = decode::inspect(&self.path)?.hash;
        decode::open(&self.path, hash, Reading { turn: None, uses_profile: true }, |mut whole| {
            lay_on_white(&mut whole);
            Ok(whole.convert())
        })
    }

    /// A file that cannot be read counts.
    pub fn is_captioned_now(&self) -> bool {
        !self.read_caption().is_ok_and(|text| text.trim().is_empty())
    }

    /// Empty if it has none.
    pub fn read_caption(&self) -> Result<String> {
        if self.caption.exists() {
            text_file::read(&self.caption, "caption", MOST_MEGABYTES)
        } else {
            Ok(String::new())
        }
    }
}
