//! Reads values into options, and keeps what there is to say about them.

use std::collections::BTreeMap;
use std::rc::Rc;

use toml::Value;

use super::foreign::{FOREIGN, Treatment};
use super::options::{Definition, Options, definitions};
use super::setting::{Kind, Setting, is_blank, is_off, is_written};
use super::tracked::{Usage, does_nothing};
use crate::error::{Place, Problem, Problems};

/// More unknown keys than these, or longer ones, are no typos.
const MOST_TYPOS: usize = 200;
const LONGEST_TYPO: usize = 64;
/// A key that is this like an option's name was meant for that option.
const NEAR_MISS: f64 = 0.8;
/// Items of `network_args` that people also write as keys of a config.
const NETWORK_ARGUMENTS: &str = "conv_dim conv_alpha algo preset factor unit dora_wd use_tucker \
    decompose_both full_matrix rank_dropout module_dropout train_blocks train_t5xxl down_lr_weight mid_lr_weight \
    up_lr_weight loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio";
/// A resolved config may hold these defaults, which follow from other options, diffusers' scripts or the first release.
const OTHER_DEFAULTS: [(&str, f64); 8] = [
    ("discrete_flow_shift", 1.0),
    ("text_encoder_lr", 5e-6),
    ("network_alpha", 0.0),
    ("learning_rate", 2e-6),
    ("learning_rate", 1e-4),
    ("learning_rate", 1.0),
    ("max_token_length", 75.0),
    ("min_bucket_reso", 256.0),
];

/// Who wrote a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Writer {
    User,
    /// The user, unless the value is a default.
    ResolvedConfig,
    Program,
}

pub(super) struct Reader<'a> {
    pub problems: &'a mut Problems,
    /// The keys of other trainers that have no effect, by the reason.
    idle: BTreeMap<&'static str, Vec<String>>,
    /// Each with the nearest known name.
    unknown: BTreeMap<String, Option<&'static str>>,
}

impl<'a> Reader<'a> {
    pub fn new(problems: &'a mut Problems) -> Self {
        Self { problems, idle: BTreeMap::new(), unknown: BTreeMap::new() }
    }

    /// Whether `name` is an option of lorakiln or of another trainer.
    pub fn set(&mut self, options: &mut Options, name: &str, value: &Value, place: &Place, writer: Writer) -> bool {
        if let Some(definition) = definitions().find(|definition| definition.name == name) {
            if options.set(name, value, usage(definition, value, place, writer)).is_none() {
                self.refuse(name, place, format!("{place} is {value}, but must be {}.", definition.kind));
            }
            return true;
        }
        let Some(group) = FOREIGN.iter().find(|group| group.names().any(|known| known == name)) else { return false };
        match group.treatment {
            _ if is_off(value) => {}
            Treatment::NoEffect(why) if writer == Writer::User => self.idle.entry(why).or_default().push(name.into()),
            Treatment::Warn(why) => self.problems.warn(format!("{name} does nothing: {why}.")),
            Treatment::Token => options.hub_token = String::read(value),
            Treatment::Family(family) => options.claimed_family = Some((place.clone(), family)),
            Treatment::Refuse { unless }
                if !unless.is_some_and(|usual| usual.split(" or ").any(|own| is_written(value, own))) =>
            {
                let fix = unless.map_or("Remove it".to_owned(), |usual| format!("Set it to {usual}"));
                self.refuse(name, place, format!(
                    "{place} is {value}, which lorakiln does not support, and which would change the adapter. {fix}."
                ));
            }
            _ => {}
        }
        true
    }

    /// A value that is no option's. `None` if it is not set, or wrong.
    pub fn value<T: Setting>(&mut self, value: &Value, place: &Place) -> Option<T> {
        if T::is_unset(value) { None } else { self.required(value, place) }
    }

    /// `value`, where being blank is wrong too.
    pub fn required<T: Setting>(&mut self, value: &Value, place: &Place) -> Option<T> {
        T::read(value).or_else(|| {
            self.refuse(&place.key, place, format!("{place} is {value}, but must be {}.", T::KIND));
            None
        })
    }

    pub fn refuse(&mut self, option: &str, place: &Place, message: String) {
        self.problems.add(Problem { message, option: Some(option.to_owned()), place: Some(place.clone()) });
    }

    /// One that was plainly meant to change the run is refused. The message never shows the value, which may be a token.
    pub fn unknown(&mut self, name: &str, value: &Value, place: &Place, known: impl Iterator<Item = &'static str>) {
        let may_be_a_typo = self.unknown.len() < MOST_TYPOS && name.len() <= LONGEST_TYPO;
        let near = may_be_a_typo.then(|| nearest(name, known)).flatten();
        let is_foreign = |near: &str| FOREIGN.iter().any(|group| group.names().any(|known| known == near));
        match near {
            _ if !is_off(value) && NETWORK_ARGUMENTS.split_whitespace().any(|argument| argument == name) => {
                let fix =
                    format!("Add \"{name}={}\" to network_args", String::read(value).unwrap_or(value.to_string()));
                self.refuse("network_args", place, format!("{place} is no option of its own. {fix}, or remove it."));
            }
            Some((likeness, near)) if likeness >= NEAR_MISS && !is_blank(value) && !is_foreign(near) => {
                self.refuse(near, place, format!("{place} is unknown (did you mean {near}?). Mend it, or remove it."));
            }
            _ => drop(self.unknown.insert(name.to_owned(), near.map(|(_, near)| near))),
        }
    }

    /// `keys` starts the one sentence about all unknown keys.
    pub fn finish(self, keys: &str) {
        let describe = |(name, near): (String, Option<&str>)| match near {
            Some(near) => format!("{name} (did you mean {near}?)"),
            None => name,
        };
        let unknown: Vec<_> = self.unknown.into_iter().map(describe).collect();
        if !unknown.is_empty() {
            self.problems.warn(format!("{keys} are unknown and do nothing: {}.", unknown.join(", ")));
        }
        for (why, names) in self.idle {
            self.problems.note(does_nothing(&names, &format!("here, since {why}")));
        }
    }
}

/// `None` for a value that asks for nothing.
fn usage(definition: &Definition, value: &Value, place: &Place, writer: Writer) -> Option<Rc<Usage>> {
    let default = (definition.default)();
    let is_default = (definition.normal)(value) == default;
    let is_other_default = || {
        let only = Vec::<f64>::read(value).filter(|numbers| numbers.len() == 1);
        only.is_some_and(|only| OTHER_DEFAULTS.contains(&(definition.name, only[0])))
    };
    let is_chosen = match writer {
        _ if is_blank(value) && is_default => false,
        // A switch that starts unset has three values.
        _ if is_off(value) && default.as_ref().map_or(!matches!(definition.kind, Kind::Switch), is_off) => false,
        Writer::User => true,
        Writer::ResolvedConfig => !is_default && !is_other_default(),
        Writer::Program => false,
    };
    is_chosen
        .then(|| Rc::new(Usage { name: definition.name, place: place.clone(), is_default, reads: Default::default() }))
}

/// With its likeness, from 0 to 1.
fn nearest(name: &str, known: impl Iterator<Item = &'static str>) -> Option<(f64, &'static str)> {
    let name = name.to_lowercase();
    let scored = known.map(|known| (likeness(&name, known), known));
    scored.filter(|(likeness, _)| *likeness > 0.6).max_by(|a, b| a.0.total_cmp(&b.0))
}

fn likeness(name: &str, known: &str) -> f64 {
    let likeness = strsim::normalized_damerau_levenshtein(name, known);
    match strsim::damerau_levenshtein(name, known) {
        1 => likeness.max(NEAR_MISS),
        0 | 2 => likeness,
        // Long names that differ by a whole word are other options.
        _ => likeness.min(NEAR_MISS - 0.01),
    }
}
