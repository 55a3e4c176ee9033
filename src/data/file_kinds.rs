//! Tells what each file in a folder of images is, and names those that do not train.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::folder_name::FolderName;
use super::listing::{IMAGE_ENDINGS, Listing, has_ending};
use crate::error::Problems;
use crate::paths::name_of;

/// The first two are the usual ones.
pub const CAPTION_ENDINGS: [&str; 7] = ["caption", "txt", "cap", "captions", "tags", "text", "wd14"];
/// Inside a dataset, folders of these names hold no images to train on.
pub const OTHER_FOLDERS: [&str; 7] =
    ["mask", "masks", "control", "controls", "_controls", "conditioning", "conditioning_images"];
/// The first of those hold masks, and the rest controls.
pub const MASK_FOLDERS: usize = 2;
/// Still images that lorakiln cannot read.
const OTHER_IMAGE_ENDINGS: &str = "3fr arw cr2 cr3 crw dng erf iiq nef nrw orf pef raf raw rw2 rwl sr2 srw x3f \
    psd psb xcf kra clip exr hdr jp2 j2k jpx jxr wdp tga dds ico pcx ppm pgm pbm pnm qoi svg";
/// Caches, sidecars, configs and notes.
const IDLE_ENDINGS: &str = "npz npy pt pth safetensors db ini xmp aae toml yaml yml md log lnk url py sh bat";
/// OneTrainer's masks and controls, after an image's stem.
const LABEL_ENDINGS: [&str; 2] = ["-masklabel", "-condlabel"];
/// These mean the same where that image exists.
const MASK_ENDINGS: [&str; 4] = [".mask", "_mask", "-mask", ".control"];

fn has_one_of(file: &Path, endings: &str) -> bool {
    has_ending(file, &Vec::from_iter(endings.split_whitespace()))
}

pub fn is_image(file: &Path) -> bool {
    has_ending(file, &IMAGE_ENDINGS)
}

pub fn is_caption(file: &Path) -> bool {
    has_ending(file, &CAPTION_ENDINGS)
}

pub fn is_conditioning_folder(folder: &Path) -> bool {
    OTHER_FOLDERS.contains(&name_of(folder).to_lowercase().as_str())
}

/// Whether training reads something from the name of `folder`: its repeats, or that it holds masks or controls.
pub fn is_part_of_layout(folder: &Path) -> bool {
    is_conditioning_folder(folder) || FolderName::of(folder, false).is_some_and(|name| name.repeats.is_some())
}

/// The stem of the image that a caption, a mask or a control belongs to, and what follows it in the file's name.
pub fn owners_stem(name: &str) -> (&str, &str) {
    let mut stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    if is_image(stem.as_ref()) {
        stem = stem.rsplit_once('.').map_or(stem, |(stem, _)| stem);
    }
    let owner = LABEL_ENDINGS.iter().chain(&MASK_ENDINGS).find_map(|ending| stem.strip_suffix(ending));
    name.split_at(owner.unwrap_or(stem).len())
}

impl Listing {
    /// Those that may train.
    pub fn images(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|file| is_image(file) && !self.is_mask(file))
    }

    /// OneTrainer's mask and control for `image`.
    pub fn labels_of(&self, image: &Path) -> [Option<&PathBuf>; 2] {
        LABEL_ENDINGS
            .map(|ending| self.with_stem(&[image.file_stem()?, ending.as_ref()].join("".as_ref()), &IMAGE_ENDINGS))
    }

    fn is_mask(&self, image: &Path) -> bool {
        let stem = image.file_stem().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let mut owners = MASK_ENDINGS.iter().filter_map(|ending| stem.strip_suffix(ending));
        LABEL_ENDINGS.iter().any(|ending| stem.ends_with(ending))
            || owners.any(|owner| self.with_stem(owner.as_ref(), &IMAGE_ENDINGS).is_some())
    }

    /// Accounts for each file but the `images`, and those that are `used`. `why_unread` is about caption files.
    pub fn name_the_rest(&self, used: &HashSet<&Path>, why_unread: &str, problems: &mut Problems) {
        let mut masks = Vec::new();
        let mut captions = Vec::new();
        let mut unreadable = Vec::new();
        let mut others = Vec::from_iter(self.hidden.iter().filter(|file| is_image(file)));
        for file in self.files.iter().filter(|file| !used.contains(file.as_path())) {
            let has_readable_copy = || self.with_stem(file.file_stem().unwrap_or_default(), &IMAGE_ENDINGS).is_some();
            match file {
                _ if is_image(file) => masks.extend(self.is_mask(file).then_some(file)),
                _ if is_caption(file) => captions.push(file),
                _ if has_one_of(file, OTHER_IMAGE_ENDINGS) && !has_readable_copy() => unreadable.push(file),
                _ if has_one_of(file, IDLE_ENDINGS) => {}
                _ => others.push(file),
            }
        }
        if let Some(files) = list(&unreadable) {
            problems.add(format!(
                "lorakiln cannot read the format of {files}. Export each as a JPEG or PNG of the same name, for instance with `magick mogrify -format png`, or move it away."
            ));
        }
        if let Some(files) = list(&masks) {
            problems.warn(format!(
                "By their names these are masks or controls, and do not train as images: {files}. To use masks, set masks_beside_images for OneTrainer's; put others in conditioning_data_dir and set masked_loss."
            ));
        }
        if let Some(files) = list(&captions) {
            problems.warn(format!("These caption files are not read, since {why_unread}: {files}."));
        }
        if let Some(files) = list(&others) {
            problems.warn(format!("These files are left out, since they are hidden or have no ending of an image that lorakiln reads: {files}."));
        }
    }
}

/// The first few, and how many more there are.
pub fn list(files: &[impl AsRef<Path>]) -> Option<String> {
    const SHOWN: usize = 20;
    let shown = Vec::from_iter(files.iter().take(SHOWN).map(|file| file.as_ref().display().to_string())).join(", ");
    let more = if files.len() > SHOWN { format!(" and {} more", files.len() - SHOWN) } else { String::new() };
    (!files.is_empty()).then(|| shown + &more)
}
