//! The images of a dataset's folder, but for what links lead to outside the allowed folders.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::data::{CaptionFiles, FolderImage, is_conditioning_folder, is_part_of_layout};
use crate::error::{Error, Problems, Result};
use crate::paths::name_of;
use crate::queue::flag;
use crate::ui::reply::{Failure, Reply};
use crate::ui::roots::{Roots, name_below};

const MOST_FILES: usize = 500_000;

pub struct Gallery {
    pub folder: PathBuf,
    pub images: Vec<FolderImage>,
    pub warnings: Vec<String>,
    /// One of the links that lead outside.
    link_out: Option<PathBuf>,
}

impl Gallery {
    pub fn read(folder: &Path, roots: &Roots) -> Result<Self> {
        let links = links_out(folder, roots)?;
        let mut problems = Problems::default();
        let mut images = FolderImage::all_under_but(folder, &links, CaptionFiles::Any, &mut problems)?;
        let is_inside = |path: &PathBuf| links.is_empty() || !path.ancestors().any(|part| links.contains(part));
        images.retain(|image| is_inside(&image.path) && is_inside(&image.caption));
        for image in &mut images {
            image.mask = image.mask.take().filter(is_inside);
            image.controls.retain(is_inside);
        }
        let mut gallery = Self {
            folder: folder.to_owned(),
            images,
            warnings: problems.take_remarks().warnings,
            link_out: links.into_iter().min(),
        };
        gallery.warnings.extend(gallery.check_is_whole().err().map(|error| error.to_string()));
        gallery.warnings.extend(gallery.shared_captions());
        Ok(gallery)
    }

    fn shared_captions(&self) -> Vec<String> {
        let mut owners = HashMap::new();
        let warning = |(path, caption): (&Path, _)| {
            let other = self.name_of(&owners.insert(caption, path.to_owned())?);
            Some(format!("{other} and {} share one caption, and both train.", self.name_of(path)))
        };
        self.images.iter().map(|image| (image.path.as_path(), &image.caption)).filter_map(warning).collect()
    }

    /// For a command that reads the folder itself, and would follow any link.
    pub fn check_is_whole(&self) -> Result<()> {
        self.link_out.as_ref().map_or(Ok(()), |link| {
            Err(Error::input(format!(
                "Links such as {} lead outside the folders that you added, so their images are not shown, checked or captioned here. Add the folder that they lead to.",
                self.name_of(link)
            )))
        })
    }

    pub fn name_of(&self, path: &Path) -> String {
        name_below(&self.folder, path)
    }

    /// Those of these `names`.
    pub fn chosen(&self, names: &[String]) -> Reply<Vec<&FolderImage>> {
        let mut wanted = HashSet::<&str>::from_iter(names.iter().map(String::as_str));
        let chosen =
            Vec::from_iter(self.images.iter().filter(|image| wanted.remove(self.name_of(&image.path).as_str())));
        match wanted.into_iter().next() {
            Some(name) => Err(Failure::not_found(format!("The dataset has no image {name}. Load the page again."))),
            None => Ok(chosen),
        }
    }

    pub fn has_pairs(&self) -> bool {
        self.images.iter().any(|image| !image.controls.is_empty())
    }

    /// The flags under which all that the gallery shows trains: with its masks, and if `with_pairs` its controls.
    pub fn flags(&self, with_pairs: bool) -> Result<Vec<String>> {
        let is_nested = |image: &FolderImage| {
            let inner = image.path.parent().filter(|inner| *inner != self.folder);
            inner.is_some_and(|inner| !is_part_of_layout(inner) || inner.parent() != Some(&self.folder))
        };
        let mut flags = Vec::from_iter(self.images.iter().any(is_nested).then(|| flag("include_subfolders", "true")));
        let controls = if with_pairs { self.place_of("controls", |image| image.controls.first())? } else { None };
        match &controls {
            Some(Some(folder)) => flags.push(flag("conditioning_data_dir", folder)),
            Some(None) => flags.push(flag("controls_beside_images", "true")),
            None => {}
        }
        match self.place_of("masks", |image| image.mask.as_ref())? {
            // One option names the folder of either.
            Some(Some(_)) if controls.is_some() => {}
            Some(Some(folder)) => flags.extend([flag("conditioning_data_dir", folder), flag("masked_loss", "true")]),
            Some(None) => flags.push(flag("masks_beside_images", "true")),
            None => {}
        }
        Ok(flags)
    }

    /// The one place of all those files, if there are any: their folder, or `None` beside their images.
    fn place_of(&self, what: &str, file: fn(&FolderImage) -> Option<&PathBuf>) -> Result<Option<Option<&Path>>> {
        let place = |image| {
            let mut above = file(image)?.ancestors().take_while(|&folder| folder != self.folder);
            Some(above.find(|folder| is_conditioning_folder(folder)))
        };
        let mut places = BTreeSet::from_iter(self.images.iter().filter_map(place));
        if places.len() > 1 {
            let name = |place: &Option<&Path>| {
                place.map_or("beside their images".into(), |folder| format!("in {}", self.name_of(folder)))
            };
            return Err(Error::input(format!(
                "Some {what} lie {}, and a run reads them from one place. Move them into one folder {what} at the top of the dataset, with a subfolder for each folder of images.",
                Vec::from_iter(places.iter().take(2).map(name)).join(" and others ")
            )));
        }
        Ok(places.pop_first())
    }
}

fn links_out(folder: &Path, roots: &Roots) -> Result<HashSet<PathBuf>> {
    let mut links = HashSet::new();
    let walk = WalkDir::new(folder).follow_links(true).into_iter().filter_entry(|entry| {
        let leads_out = entry.path_is_symlink() && !roots.hold(entry.path());
        links.extend(leads_out.then(|| entry.path().to_owned()));
        !leads_out && (entry.depth() == 0 || !entry.file_type().is_dir() || !name_of(entry.path()).starts_with('.'))
    });
    if walk.take(MOST_FILES + 1).count() > MOST_FILES {
        return Err(Error::input(format!(
            "{} holds over {MOST_FILES} files. Give the folder of the images.",
            folder.display()
        )));
    }
    Ok(links)
}
