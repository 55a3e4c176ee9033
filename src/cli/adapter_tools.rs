//! What `merge`, `extract`, `convert` and `inspect` share.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgMatches, Args, Command, FromArgMatches, value_parser};
use serde_json::json;

use super::adapter_argument::AdapterArgument;
use super::out::Out;
use super::{Console, demo, flags, stops};
use crate::adapters::{
    AdapterFile, Control, Keep, Kept, Lllite, Summary, Target, Tokens, Written, fit_targets, targets_by_name,
};
use crate::config::{AdapterLayout, ModelPlan, Precision};
use crate::device::DType;
use crate::error::{Error, Problems, Result};
use crate::families::{Checkpoint, published_targets};
use crate::progress::Progress;
use crate::weights::{Weights, survive_truncation};

#[derive(Args)]
pub struct Output {
    /// The .safetensors file to write
    #[arg(long)]
    pub out: PathBuf,
    /// Whose names the tensors get [default: the input's]
    #[arg(long, value_parser = layouts())]
    pub layout: Option<AdapterLayout>,
    /// The dtype in that file [default: fp32, or the input's where it is only resized or loses nothing]
    #[arg(long = "save_precision", id = "dtype", value_parser = dtypes())]
    pub dtype: Option<DType>,
    /// Replace that file, if it exists
    #[arg(long = "overwrite", id = "replace")]
    pub overwrite: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Ranks {
    /// The rank to keep; with --energy, the highest
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    rank: Option<u16>,
    /// Give each module the lowest rank that keeps this share of its change's squared norm, such as 0.95
    #[arg(long, value_parser = share)]
    energy: Option<f64>,
}

fn layouts() -> impl TypedValueParser<Value = AdapterLayout> {
    let layout = |name: String| if name == "kohya" { AdapterLayout::Kohya } else { AdapterLayout::Diffusers };
    PossibleValuesParser::new(AdapterLayout::NAMES).map(layout)
}

fn dtypes() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["float", "fp32", "fp16", "bf16"]).map(|name| match name.as_str() {
        "fp16" => Precision::Fp16.into(),
        "bf16" => Precision::Bf16.into(),
        _ => DType::F32,
    })
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0).ok_or("it must be above 0, and at most 1")
}

impl Ranks {
    pub fn keep(self) -> Keep {
        Keep { rank: self.rank.map(usize::from), energy: self.energy }
    }
}

impl Output {
    /// Checks `--out`. From here on, Ctrl-C leaves nothing behind.
    pub fn begin<'a>(&self, kind: Out, inputs: impl IntoIterator<Item = &'a Weights>) -> Result<()> {
        let files = inputs.into_iter().flat_map(Weights::paths);
        let files = Vec::from_iter(files.flat_map(|file| [file.to_owned(), Tokens::beside(file)]));
        kind.check(&self.out, files.iter().map(PathBuf::as_path), self.overwrite)?;
        survive_truncation();
        stops::catch_stops("Stopping.");
        Ok(())
    }
}

/// With the flags for a model's parts. Those of a device are taken too, since scripts pass them to every command.
pub fn command<A: Args>(name: &'static str) -> Command {
    flags::command::<A>(name, flags::PARTS).args(flags::flags_named(&flags::DEVICE).map(|flag| flag.hide(true)))
}

pub fn arguments<A: FromArgMatches>(matches: &ArgMatches, console: &Console) -> Result<A> {
    let is_idle = |name: &&&str| matches.get_one::<String>(name).is_some_and(|value| value != "cpu");
    for name in flags::DEVICE.iter().filter(is_idle) {
        console.note(&format!("--{name} does nothing here, since this command works on the CPU, a layer at a time."));
    }
    flags::arguments(matches)
}

/// Whether it was trained to predict velocity, for a family that may predict either.
pub fn predicts_velocity(adapter: &Weights) -> bool {
    adapter.declares_velocity() && adapter.family().is_some_and(|family| family.starts_with("SD"))
}

/// The model at `path`, with the parts that flags give.
pub fn open_model(path: &Path, matches: &ArgMatches, console: &Console) -> Result<Checkpoint> {
    Checkpoint::open(&model_plan(path, matches)?, console)
}

pub fn model_plan(path: &Path, matches: &ArgMatches) -> Result<ModelPlan> {
    let mut problems = Problems::default();
    let plan = flags::options("", matches)?.model(path.to_owned(), &mut problems);
    problems.finish().map(|()| ModelPlan { splits_layers: true, ..plan })
}

/// Adapters, and the layers that they change.
pub struct Opened {
    pub files: Vec<(AdapterFile, f32)>,
    pub targets: Vec<Target>,
    /// The layers are no known model's, so they have only the names that the files give them.
    pub is_by_name: bool,
}

pub fn is_control_network(weights: &Weights) -> bool {
    Control::is_controlnet(weights) || weights.has(Lllite::PREFIX)
}

pub fn layout_of(weights: &Weights) -> Result<AdapterLayout> {
    let refusal =
        |what: &str| Error::input(format!("{} is {what}. Give a LoRA, LoCon, DoRA, LoHa or LoKr.", weights.origin));
    if is_control_network(weights) {
        return Err(refusal("a control network, which changes no weight"));
    }
    Summary::of(weights)?.map(|summary| summary.layout).ok_or_else(|| refusal("no adapter"))
}

/// Those of the published model that `files` fit, or of the demo's, whose blocks are fewer.
pub fn known_targets(files: &[&Weights]) -> Result<Option<Vec<Target>>> {
    let fitted = match published_targets(files)? {
        Some(fitted) if fitted.is_exact => Some(fitted),
        nearest => fit_targets(&demo::model()?.targets, files).filter(|own| own.is_exact).or(nearest),
    };
    Ok(fitted.map(|fitted| fitted.targets))
}

impl Opened {
    /// Without a `model`, the layers are those of the published one that fits.
    pub fn new(adapters: &[AdapterArgument], model: Option<&Checkpoint>, progress: &dyn Progress) -> Result<Self> {
        let all = adapters.iter().map(AdapterArgument::weights).collect::<Result<Vec<_>>>()?;
        all.iter().try_for_each(|weights| layout_of(weights).map(drop))?;
        let files = Vec::from_iter(&all);
        let known = match model {
            Some(model) => Some(model.targets.clone()),
            None => known_targets(&files)?,
        };
        let is_by_name = known.is_none();
        let targets = known.unwrap_or_else(|| targets_by_name(&files));
        let mut files = Vec::new();
        for (weights, adapter) in all.into_iter().zip(adapters) {
            let file = AdapterFile::of(weights, &targets)?.weighted(&adapter.blocks)?;
            file.check_finite()?;
            file.warnings.iter().for_each(|warning| progress.warn(warning));
            files.push((file, adapter.strength));
        }
        Ok(Self { files, targets, is_by_name })
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weights> {
        self.files.iter().map(|(file, _)| &file.weights)
    }

    /// For work that makes a LoRA of them.
    pub fn warn_of_norms(&self, progress: &dyn Progress) {
        for (file, _) in self.files.iter().filter(|(file, _)| file.norms().next().is_some()) {
            let origin = &file.weights.origin;
            progress
                .warn(&format!("{origin} also changes norms, which a LoRA cannot hold. Those changes are left out."));
        }
    }

    /// For work on their changes with no model. `option` gives one.
    pub fn check_needs_no_weights(&self, option: &str) -> Result<()> {
        match self.files.iter().find(|(file, _)| file.needs_weights()) {
            Some((file, _)) => Err(Error::input(format!(
                "{} is a DoRA, an OFT or the like, whose change depends on the weights of its model. Give that as {option}.",
                file.weights.origin
            ))),
            None => Ok(()),
        }
    }

    /// The one that is `asked` for, or else the first file's. `option` gives a model.
    pub fn layout(&self, asked: Option<AdapterLayout>, option: &str, progress: &dyn Progress) -> Result<AdapterLayout> {
        let layouts = self.weights().map(layout_of).collect::<Result<Vec<_>>>()?;
        let layout = asked.unwrap_or(layouts[0]);
        let mut unknown = self.weights().filter(|own| self.is_by_name && matches!(known_targets(&[own]), Ok(None)));
        if let Some(origin) = unknown.next().map(|weights| &weights.origin) {
            let what = describe_unknown(origin);
            if layouts.iter().any(|&own| own != layout) {
                return Err(Error::input(format!(
                    "{what}, so they cannot be renamed. If it is for one, give that as {option}."
                )));
            }
            progress.warn(&format!("{what}. They keep their names."));
        } else if self.is_by_name {
            return Err(Error::input(
                "These adapters change the layers of different models. Give adapters for one model.",
            ));
        }
        Ok(layout)
    }
}

pub fn describe_unknown(origin: &str) -> String {
    format!("{origin} has keys that match no layer of a model that lorakiln knows")
}

/// New tokens lie in a file of their own, which no command here rewrites.
pub fn warn_of_tokens<'a>(adapters: impl IntoIterator<Item = &'a Path>, out: &Path, progress: &dyn Progress) {
    for tokens in adapters.into_iter().map(Tokens::beside).filter(|tokens| tokens.is_file()) {
        progress.warn(&format!("The new tokens in {} are no part of {}. Load both.", tokens.display(), out.display()));
    }
}

pub fn describe_kept(kept: &Kept) -> String {
    format!(
        "It keeps {:.1}% of the change to the weights (by squared norm); the least is {:.1}%, in {}.",
        100.0 * kept.overall,
        100.0 * kept.least,
        kept.least_module.escape_debug()
    )
}

/// Prints the result, with the keys `more`.
pub fn conclude(out: &Path, written: &Written, keep: Keep, more: serde_json::Value, console: &Console) {
    let Written { modules, ranks, kept } = written;
    let [lowest, highest] = [ranks.first(), ranks.last()].map(|rank| rank.copied().unwrap_or(0));
    let mut result = json!({
        "adapter": out.to_string_lossy(),
        "method": if keep.is_all() { "exact" } else { "svd" },
        "rank": highest,
        "ranks": ranks,
        "modules": modules,
        "kept": kept,
    });
    more.as_object().into_iter().flatten().for_each(|(key, value)| result[key] = value.clone());
    let ranks = if lowest == highest { format!("rank {highest}") } else { format!("ranks {lowest} to {highest}") };
    let how = if keep.is_all() { "Its change is exactly the sum of theirs.".to_owned() } else { describe_kept(kept) };
    console.result(&result, &format!("Saved {}: {modules} modules, of {ranks}.\n{how}", out.display()));
}
