//! The one way in which a family's components are found.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::component::{Component, Found};
use super::source::Source;
use super::usual_files::{Name, UsualFile};
use crate::config::{ModelPlan, PartOption};
use crate::error::{Error, Problems, Result};
use crate::progress::Progress;
use crate::weights::Location;

/// All of one model's components.
pub struct Components {
    pub source: Source,
    pub plan: ModelPlan,
    /// The files that were found beside the model.
    pub taken: BTreeMap<PartOption, PathBuf>,
    pub found: Vec<Found>,
}

impl Components {
    /// Those that `source`, the model at `path`, neither holds nor has beside it. It asks nothing of the Hub.
    pub fn missing(wanted: &[Component], source: &Source, path: &Path) -> Vec<(Component, Option<UsualFile>)> {
        let lacking =
            wanted.iter().filter(|&&component| !component.is_optional && source.weights_of(component).is_none());
        let with_usual = lacking.map(|&component| (component, source.usual_file(component)));
        with_usual.filter(|(_, usual)| usual.is_none_or(|usual| usual.beside(path).is_empty())).collect()
    }

    /// It reports every component that is missing or misplaced.
    pub fn resolve(
        family: &str,
        wanted: &[Component],
        source: Source,
        plan: &ModelPlan,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut resolver = Resolver { family, wanted, source: &source, plan, taken: BTreeMap::new(), progress };
        let mut problems = Problems::default();
        problems.keep(resolver.check_options());
        let found = wanted.iter().filter_map(|&component| problems.keep(resolver.find(component))?).collect();
        let taken = resolver.taken;
        problems.finish().map(|()| Self { source, plan: plan.clone(), taken, found })
    }

    /// `component` is one of those that were resolved, and is not optional.
    pub fn get(&self, component: Component) -> &Found {
        self.optional(component).expect("the family declares it")
    }

    pub fn optional(&self, component: Component) -> Option<&Found> {
        self.found.iter().find(|found| found.component.folder == component.folder)
    }

    /// That of the model's file or folder.
    pub fn name(&self) -> Name {
        Name::of(&self.plan.path)
    }
}

struct Resolver<'a> {
    family: &'a str,
    wanted: &'a [Component],
    source: &'a Source,
    plan: &'a ModelPlan,
    taken: BTreeMap<PartOption, PathBuf>,
    progress: &'a dyn Progress,
}

impl Resolver<'_> {
    fn check_options(&self) -> Result<()> {
        let mut own = Vec::from_iter(self.wanted.iter().flat_map(|component| component.options).copied());
        if own.contains(&PartOption::TextEncoder) {
            own.push(PartOption::Tokenizer);
        }
        let Some(option) = self.plan.parts.keys().find(|option| !own.contains(option)) else { return Ok(()) };
        let own = Vec::from_iter(own.iter().map(PartOption::to_string)).join(", ");
        let model = self.plan.path.display();
        let family = self.family;
        Err(Error::input(format!("{option} is set, but {model} is {family}, whose parts are: {own}. Remove it.")))
    }

    fn find(&mut self, component: Component) -> Result<Option<Found>> {
        let given = component.options.iter().find_map(|option| Some((*option, self.plan.parts.get(option)?)));
        let (mut found, folder) = match given {
            Some((option, path)) => self.given(component, option, path)?,
            None => match self.source.own(component, self.progress)? {
                Some(found) => (found, self.source.subfolder(component.folder)),
                None => match self.beside(component) {
                    Err(_) if component.is_optional => return Ok(None),
                    beside => beside?,
                },
            },
        };
        if component.keeps_config && found.is_given {
            self.source.settings(component, &mut found, self.progress)?;
        }
        if component.folder.starts_with("text_encoder") || component.tokenizer.is_some() {
            found.tokenizer = self.tokenizer(component, folder)?;
        }
        Ok(Some(found))
    }

    fn beside(&mut self, component: Component) -> Result<(Found, Option<Location>)> {
        let usual = self.source.usual_file(component);
        let Some(&option) = component.options.first() else { return Err(self.missing(component, None)) };
        for file in usual.iter().flat_map(|usual| usual.beside(&self.plan.path)) {
            match self.given(component, option, &file) {
                Ok(found) => {
                    let what = component.what;
                    self.progress.note(&format!("The {what} is {}. For another, set {option}.", file.display()));
                    self.taken.insert(option, file);
                    return Ok(found);
                }
                Err(error) => self.progress.note(&format!("A file beside the model is passed over: {error}")),
            }
        }
        Err(self.missing(component, usual))
    }

    fn missing(&self, component: Component, usual: Option<UsualFile>) -> Error {
        let fix = match (component.options.first(), usual) {
            (Some(option), Some(usual)) => format!(
                "{option} is not set: get {} and set {option} to that file, or set it to {} to have it downloaded",
                usual.describe(),
                usual.id
            ),
            (Some(option), None) => format!("{option} is not set: set it to that part's file, folder or Hub id"),
            (None, _) => format!("Give a whole {} model", self.family),
        };
        Error::input(format!("{} has no {} ({}). {fix}.", self.plan.path.display(), component.what, component.folder))
    }

    /// From a file, from the part's own folder, or from a whole model's. It comes with its own folder, if it has one.
    fn given(&self, component: Component, option: PartOption, given: &Path) -> Result<(Found, Option<Location>)> {
        let location = within(Location::find(given, self.progress)?, component.folder);
        let file = location.network(self.progress)?;
        let Some(weights) = component.inside(&file) else {
            let fix = match self.wanted.iter().find(|other| other.inside(&file).is_some()) {
                Some(other) => format!("is the {}, which belongs in {}. Move it there", other.what, other.option()),
                None => format!("holds no {}. Give that network's file", component.what),
            };
            return Err(Error::input(format!("{option} must be the {}, but {} {fix}.", component.what, file.origin)));
        };
        let config = location.config(self.progress)?;
        let folder = config.as_ref().map(|_| location.folder());
        Ok((Found { component, weights, config, tokenizer: None, is_given: true, is_random: false }, folder))
    }

    /// A language model's `own_folder` may hold its tokenizer too, and so may the one beside that.
    fn tokenizer(&self, component: Component, own_folder: Option<Location>) -> Result<Option<(PathBuf, Vec<PathBuf>)>> {
        let name =
            component.tokenizer.map_or_else(|| component.folder.replace("text_encoder", "tokenizer"), String::from);
        let files_of = |folder: Location| Ok((folder.on_disk(), folder.tokenizer_files(self.progress)?));
        if let Some(given) = self.plan.parts.get(&PartOption::Tokenizer).filter(|_| component.is_llm()) {
            return files_of(within(Location::find(given, self.progress)?, &name).folder()).map(Some);
        }
        let whole_model = self.plan.parts.get(&PartOption::TextEncoder).filter(|_| component.is_llm());
        let of_whole_model = || Location::find(whole_model?, self.progress).ok().map(|folder| folder.join(&name));
        let mut folders = self.source.subfolder(&name).into_iter().chain(own_folder.filter(|_| component.is_llm()));
        let has_tokenizer = |folder: &Location| folder.join("tokenizer_config.json").is_file();
        let folder = folders.find(|folder| !component.is_llm() || has_tokenizer(folder));
        folder.or_else(|| of_whole_model().filter(has_tokenizer)).map(files_of).transpose()
    }
}

/// The subfolder `name`, if `location` is a whole model's folder.
fn within(location: Location, name: &str) -> Location {
    Some(location.join(name)).filter(Location::is_dir).unwrap_or(location)
}
