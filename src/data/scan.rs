//! Finds the images of a subset, and the caption, the mask and the control of each.

use std::collections::{BTreeMap, HashSet};
use std::path::{self, Path, PathBuf};

use super::file_kinds::{CAPTION_ENDINGS, OTHER_FOLDERS, list};
use super::folder_name::FolderName;
use super::found::Found;
use super::listing::{IMAGE_ENDINGS, Listing};
use super::manifest::{self, Entry};
use super::named::{Named, Shards};
use super::{caption, conditioning, split};
use crate::cache::Cache;
use crate::config::{Controls, DataPlan, IMAGE_COLUMN, Need, Source, SubsetPlan};
use crate::error::Problems;
use crate::paths::{is_same, name_of};
use crate::progress::Progress;

struct Scan<'a> {
    plan: &'a SubsetPlan,
    found: Vec<Found>,
    problems: &'a mut Problems,
    met: &'a mut Vec<Need>,
    /// Links may lead back to one of these.
    visited: HashSet<PathBuf>,
}

/// Whatever is left out gets a warning. `met` gains the needs that these images meet.
pub fn scan(
    plan: &SubsetPlan,
    of_run: &DataPlan,
    problems: &mut Problems,
    met: &mut Vec<Need>,
    cache: &Cache,
    progress: &dyn Progress,
) -> Vec<Found> {
    let mut scan = Scan { plan, found: Vec::new(), problems, met, visited: HashSet::new() };
    match &plan.source {
        Source::Tree(root) | Source::Folder(root) | Source::Manifest { folder: root, .. } => scan.images(root),
        Source::Named { name, config } => match scan.problems.keep(Named::find(name, config.as_deref(), progress)) {
            Some(Named::Folder(root)) => scan.images(&root),
            Some(Named::Parquet(shards)) => scan.rows(name, &shards, of_run, cache, progress),
            None => {}
        },
    }
    scan.found
}

/// Gives each of `found` the mask and the control that the folders of `plan` hold for it.
pub fn pair(found: &mut [Found], plan: &SubsetPlan, problems: &mut Problems) {
    if let Some(folder) = &plan.mask_folder {
        let masks = conditioning::find(found, folder, ["mask", "conditioning_data_dir"], problems);
        for (image, mut masks) in found.iter_mut().zip(masks) {
            if masks.len() > 1 {
                problems.add(format!("{} has several masks in {}. Keep one.", image.path.display(), folder.display()));
            }
            image.mask = masks.pop();
        }
    }
    if matches!(plan.controls, Some(Controls::Beside)) {
        for image in found.iter().filter(|image| image.controls.is_empty()) {
            let why = "has no control. Put STEM-condlabel.png beside it, or remove controls_beside_images";
            problems.add(format!("{} {why}.", image.path.display()));
        }
    }
    for (folder, option) in plan.control_folders() {
        let controls = conditioning::find(found, folder, ["control", option], problems);
        found.iter_mut().zip(controls).for_each(|(image, controls)| image.controls.extend(controls));
    }
}

impl Scan<'_> {
    fn list(&mut self, folder: &Path) -> Option<Listing> {
        self.problems.keep(Listing::read(folder, &self.plan.origin))
    }

    /// It warns, unless the masks or the controls are read from there.
    fn leave_out(&mut self, path: &Path, why: &str) {
        let controls = self.plan.control_folders().map(|(folder, _)| folder);
        if !self.plan.mask_folder.iter().chain(controls).any(|read| is_same(path, read)) {
            self.problems.warn(format!("{} is left out: {why}.", path.display()));
        }
    }

    fn name_of(&self, folder: &Path) -> Option<FolderName> {
        FolderName::of(folder, self.plan.dates_are_repeats)
    }

    fn images(&mut self, root: &Path) {
        let (plan, Some(listing)) = (self.plan, self.list(root)) else { return };
        match &plan.source {
            Source::Tree(_) => self.tree(root, &listing),
            Source::Folder(_) => self.leaf(root, &listing, plan.repeats, ""),
            Source::Named { .. } => self.image_folder(root, &listing, plan.repeats),
            Source::Manifest { file, .. } => self.manifest(file, root, &listing, plan.repeats, ""),
        }
        if self.found.is_empty() && plan.repeats > 0.0 {
            let origin = &plan.origin;
            let root = root.display();
            let advice = format!("{root} ({origin}) gives no images. Put PNG, JPEG or other image files in it");
            self.problems.add(match (&plan.source, manifest::inside(&listing)) {
                (Source::Tree(_), None) => format!("{advice}, or in a folder such as 10_cat inside it."),
                (Source::Folder(_) | Source::Named { .. }, None) => format!("{advice}."),
                (Source::Manifest { file, .. }, _) | (_, Some(file)) => {
                    format!("{} gives no images. List those of {root} in it.", file.display())
                }
            });
        }
    }

    fn rows(&mut self, dataset: &Path, shards: &Shards, of_run: &DataPlan, cache: &Cache, progress: &dyn Progress) {
        if self.plan.repeats == 0.0 {
            return self.leave_out(dataset, "it has 0 repeats");
        }
        self.met.push(Need::CaptionTable);
        let name = name_of(&path::absolute(dataset).unwrap_or_default());
        let (entries, rows) = shards.read(self.plan, of_run, self.problems, cache, progress);
        self.met.extend((rows > of_run.most_images).then_some(Need::SpareImages));
        for Entry { image, control, caption } in entries {
            let found = self.add(image, caption, self.plan.repeats, "");
            found.folder = name.clone();
            found.controls.extend(control);
        }
        if self.found.is_empty() {
            self.problems.warn(format!("{} (dataset_name) gives no images.", dataset.display()));
        }
    }

    /// The repeats that the name of `folder` gives.
    fn repeats(&mut self, folder: &Path, name: &FolderName) -> f64 {
        self.met.extend(name.is_dated.then_some(Need::DatedFolder));
        name.repeats.map(|repeats| repeats as f64).unwrap_or_else(|| {
            self.problems.note(format!(
                "{} starts with a date, which is not taken for its repeats. To read it as kohya does, set dates_are_repeats.",
                folder.display()
            ));
            self.plan.repeats
        })
    }

    /// kohya's `REPEATS_name` folders; without any, `root` itself.
    fn tree(&mut self, root: &Path, listing: &Listing) {
        let named = Vec::from_iter(listing.folders.iter().map(|folder| (folder, self.name_of(folder))));
        let numbered = Vec::from_iter(named.iter().filter(|(_, name)| name.is_some()).map(|(folder, _)| folder));
        let has_repeats = named.iter().any(|(_, name)| name.as_ref().is_some_and(|name| name.repeats.is_some()));
        let images = Vec::from_iter(listing.images());
        if numbered.is_empty() || !has_repeats && manifest::inside(listing).is_some() {
            let name = self.name_of(root);
            let repeats = name.as_ref().map_or(self.plan.repeats, |name| self.repeats(root, name));
            if images.is_empty() && manifest::inside(listing).is_none() {
                self.image_folder(root, listing, repeats);
            } else {
                self.leaf(root, listing, repeats, &name.map(|name| name.class).unwrap_or_default());
            }
        } else {
            if let Some((images, folders)) = list(&images).zip(list(&numbered)) {
                self.problems.add(format!(
                    "{} holds both images ({images}) and numbered folders ({folders}), so it is unclear which should train. Move the images into a folder such as 1_cat, or move the folders away.",
                    root.display()
                ));
            }
            listing.name_the_rest(&HashSet::new(), "no image beside them has their name", self.problems);
            for (folder, name) in named {
                let Some(name) = name else {
                    self.leave_out(folder, "its name does not start with repeats, as 10_cat does");
                    continue;
                };
                let listing = self.list(folder).unwrap_or_default();
                let may_hold_some = manifest::inside(&listing).is_some() || self.plan.has_subfolders;
                if listing.images().next().is_none() && !may_hold_some {
                    self.leave_out(folder, "it holds no images");
                }
                let repeats = self.repeats(folder, &name);
                self.leaf(folder, &listing, repeats, &name.class);
            }
        }
        if self.plan.repeats != 1.0 && self.found.iter().any(|found| found.repeats != self.plan.repeats) {
            self.problems.warn("dataset_repeats does nothing: a REPEATS_name folder gives its own.");
        }
    }

    /// As the `datasets` library's `imagefolder` reads it: the train split, or else all that is inside.
    fn image_folder(&mut self, folder: &Path, listing: &Listing, repeats: f64) {
        if !self.visited.insert(folder.canonicalize().unwrap_or_default()) {
            return self.leave_out(folder, "it is a link to a folder that is read already");
        }
        if self.folder(folder, listing, repeats, "") {
            return;
        }
        let has_train_split = listing.folders.iter().any(|inner| split::is_train(&name_of(inner)));
        let mut searched = Vec::new();
        for inner in &listing.folders {
            let name = name_of(inner).to_lowercase();
            if self.name_of(inner).is_some_and(|name| name.repeats.is_some())
                && matches!(self.plan.source, Source::Tree(_))
            {
                let origin = &self.plan.origin;
                self.problems.add(format!(
                    "{} has repeats in its name. Give {} as {origin}.",
                    inner.display(),
                    folder.display()
                ));
            } else if has_train_split && !split::is_train(&name) || split::is_other(&name) {
                self.leave_out(inner, "it is not the train split");
            } else if OTHER_FOLDERS.contains(&name.as_str()) {
                self.leave_out(inner, "by its name it holds masks or controls");
            } else if let Some(listing) = self.list(inner) {
                searched.push(inner);
                self.image_folder(inner, &listing, repeats);
            }
        }
        if let Some(folders) = list(&searched).filter(|_| !has_train_split) {
            self.problems.note(format!("The images in these folders train: {folders}."));
        }
    }

    /// A folder whose inner folders are searched only under `include_subfolders`.
    fn leaf(&mut self, folder: &Path, listing: &Listing, repeats: f64, class: &str) {
        if !self.visited.insert(folder.canonicalize().unwrap_or_default()) && self.plan.has_subfolders {
            return self.leave_out(folder, "it is a link to a folder that is read already");
        }
        if self.folder(folder, listing, repeats, class) {
            return;
        }
        for inner in &listing.folders {
            self.met.push(Need::Subfolders);
            if !self.plan.has_subfolders {
                self.leave_out(inner, "folders inside a folder of images are not searched without include_subfolders");
            } else if OTHER_FOLDERS.contains(&name_of(inner).to_lowercase().as_str()) {
                self.leave_out(inner, "by its name it holds masks or controls");
            } else if let Some(listing) = self.list(inner) {
                self.leaf(inner, &listing, repeats, class);
            }
        }
    }

    /// The images in `folder`, or those of a list in it. Returns whether that settles its inner folders too.
    fn folder(&mut self, folder: &Path, listing: &Listing, repeats: f64, class: &str) -> bool {
        if repeats == 0.0 {
            self.leave_out(folder, "it has 0 repeats");
            return true;
        }
        let column = match &self.plan.controls {
            Some(Controls::Column(name)) => {
                Some((name, "conditioning_image_column, and give the controls in conditioning_data_dir"))
            }
            _ => Some((&self.plan.image_column, "image_column")).filter(|(name, _)| *name != IMAGE_COLUMN),
        };
        let mut used = HashSet::new();
        if let Some(file) = manifest::inside(listing) {
            let is_named = matches!(self.plan.source, Source::Named { .. });
            let lacks_captions = listing.images().all(|image| self.usual_caption(image, listing).is_none());
            if column.is_some() || is_named || lacks_captions {
                self.manifest(file, folder, listing, repeats, class);
                return true;
            }
            self.leave_out(file, "the images beside it have caption files. Give it as in_json to use it instead");
            used.insert(file.as_path());
        } else if let Some(table) = listing.named("metadata.parquet".as_ref()) {
            self.problems.add(format!("{} cannot be read. Convert it to {}.", table.display(), manifest::NAMES[0]));
        } else if let Some((name, option)) = column.filter(|_| listing.images().next().is_some()) {
            self.problems.add(format!(
                "{} has no {}, and so no column {name:?}. Add that file, or leave out {option}.",
                folder.display(),
                manifest::NAMES[0]
            ));
        }
        self.met.push(Need::CaptionFiles);
        let mut stand_ins = Vec::new();
        let mut skipped = Vec::new();
        for image in listing.images() {
            let caption = self.common_caption(image).or_else(|| {
                let usual = self.usual_caption(image, listing).filter(|_| self.plan.reads_captions);
                let file =
                    usual.or_else(|| self.other_caption(image, listing).inspect(|&file| stand_ins.push(file)))?;
                used.insert(file.as_path());
                Some(caption::Source::File(file.clone()))
            });
            if caption.is_none() && self.plan.skips_uncaptioned {
                skipped.push(image);
                continue;
            }
            let (mask, control) = self.labels(image, listing);
            used.extend(mask.iter().chain(&control).map(|file| file.as_path()));
            let found = self.add(image.clone(), caption, repeats, class);
            found.mask = mask.cloned();
            found.controls.extend(control.cloned());
        }
        if let Some(files) = list(&skipped) {
            self.met.push(Need::Uncaptioned);
            self.problems.warn(format!("These images have no caption, and skip_uncaptioned leaves them out: {files}."));
        }
        if let Some(files) = list(&stand_ins) {
            let why = "their images have none that ends as caption_extension says";
            self.problems.note(format!("These are read as captions, since {why}: {files}."));
        }
        let why_unread = match &self.plan.class_tokens {
            Some(text) if !self.plan.reads_captions && self.plan.handling.is_regularisation => {
                format!("class_prompt ({text:?}) is the caption of every class image")
            }
            Some(text) if !self.plan.reads_captions => {
                format!(
                    "instance_prompt ({text:?}) trains as the caption of every image. To train on them, set caption_extension"
                )
            }
            _ if self.plan.captions_are_names => "caption_from_filename is set".to_owned(),
            _ if self.plan.shared_caption.is_some() => "shared_caption_file is set".to_owned(),
            _ => "no image has their name, or it has another caption file".to_owned(),
        };
        listing.name_the_rest(&used, &why_unread, self.problems);
        false
    }

    /// The caption that the options give in the place of a file beside `image`.
    fn common_caption(&self, image: &Path) -> Option<caption::Source> {
        match self.plan.captions_are_names {
            true => Some(caption::Source::Text(image.file_stem()?.to_string_lossy().into_owned())),
            false => self.plan.shared_caption.clone().map(caption::Source::File),
        }
    }

    /// The mask and the control beside `image`, as far as the options ask for them.
    fn labels<'l>(&mut self, image: &Path, listing: &'l Listing) -> (Option<&'l PathBuf>, Option<&'l PathBuf>) {
        let [mask, control] = listing.labels_of(image);
        let mask = mask.filter(|_| self.plan.has_masks_beside);
        self.met.extend(mask.map(|_| Need::MaskFilesBeside));
        (mask, control.filter(|_| matches!(self.plan.controls, Some(Controls::Beside))))
    }

    fn usual_caption<'l>(&self, image: &Path, listing: &'l Listing) -> Option<&'l PathBuf> {
        let endings =
            self.plan.caption_extension.as_deref().map_or(CAPTION_ENDINGS[..2].to_vec(), |ending| vec![ending]);
        listing.with_stem(image.file_stem()?, &endings).or_else(|| listing.with_stem(image.file_name()?, &endings))
    }

    /// The only text that there is for an image without a usual caption.
    fn other_caption<'l>(&mut self, image: &Path, listing: &'l Listing) -> Option<&'l PathBuf> {
        let stem = image.file_stem().filter(|_| self.plan.reads_captions)?;
        let texts = Vec::from_iter(CAPTION_ENDINGS.iter().filter_map(|ending| listing.with_stem(stem, &[ending])));
        if texts.len() > 1 {
            let files = list(&texts).unwrap_or_default();
            self.problems.refuse(
                "caption_extension",
                format!(
                    "{} has several texts: {files}. Set caption_extension to the ending of its caption.",
                    image.display()
                ),
            );
        }
        texts.first().copied()
    }

    /// The images that `file` lists. `listing` is that of `root`, where its paths start.
    fn manifest(&mut self, file: &Path, root: &Path, listing: &Listing, repeats: f64, class: &str) {
        if repeats == 0.0 {
            return self.leave_out(file, "it has 0 repeats");
        }
        self.met.push(Need::CaptionTable);
        let absolute = |path: &Path| path::absolute(path).unwrap_or_default();
        let mut listings = BTreeMap::new();
        let mut listed = HashSet::from([absolute(file)]);
        let mut find = |name: &Path, problems: &mut Problems| {
            let written = root.join(name);
            let beside: &Listing = listings
                .entry(written.with_file_name("."))
                .or_insert_with_key(|folder| Listing::read(folder, "").unwrap_or_default());
            // kohya's older tools leave the ending out.
            let name = written.file_name().unwrap_or_default();
            let Some(found) = beside.named(name).or_else(|| beside.with_stem(name, &IMAGE_ENDINGS)) else {
                let file = file.display();
                let written = written.display();
                problems.add(format!("{file} lists {written}, which does not exist. Mend or remove that entry."));
                return None;
            };
            let found = written.with_file_name(found.file_name().unwrap_or_default());
            listed.insert(absolute(&found));
            Some(found)
        };
        for Entry { image, control, caption } in manifest::read(file, self.plan, self.problems) {
            let image = find(&image, self.problems);
            let control = control.and_then(|name| find(&name, self.problems));
            if let Some(image) = image {
                self.add(image, caption, repeats, class).controls.extend(control);
            }
        }

        let inner = listings.iter().filter(|(folder, _)| *folder != root).map(|(_, listing)| listing);
        let images = [listing].into_iter().chain(inner).flat_map(Listing::images);
        let unlisted = images.filter(|image| !listed.contains(&absolute(image)));
        let unvisited = listing.folders.iter().filter(|inner| !listings.keys().any(|folder| folder.starts_with(inner)));
        if let Some(left_out) = list(&Vec::from_iter(unlisted.chain(unvisited))) {
            self.problems.warn(format!("These are left out, since {} does not list them: {left_out}.", file.display()));
        }
        let used = listing.files.iter().filter(|file| listed.contains(&absolute(file))).map(PathBuf::as_path);
        listing.name_the_rest(&used.collect(), &format!("{} gives the captions", file.display()), self.problems);
    }

    fn add(&mut self, path: PathBuf, caption: Option<caption::Source>, repeats: f64, class: &str) -> &mut Found {
        let caption = self.common_caption(&path).or(caption.filter(|_| self.plan.reads_captions));
        if caption.is_none() && !self.met.contains(&Need::ClassTokens) {
            self.met.push(Need::ClassTokens);
        }
        let captions = &self.plan.handling.captions;
        let caption = caption.unwrap_or_else(|| match &self.plan.class_tokens {
            Some(tokens) => caption::Source::Text(tokens.clone()),
            // These seldom have captions of their own.
            None if self.plan.handling.is_regularisation && !class.is_empty() => caption::Source::Text(class.into()),
            None if captions.trigger.is_some() && captions.adds_trigger => caption::Source::Text(class.into()),
            None => caption::Source::Missing(class.into()),
        });
        let folder = name_of(path.parent().unwrap_or(&path));
        self.found.push_mut(Found { path, folder, caption, repeats, mask: None, controls: Vec::new() })
    }
}
