//! `lorakiln merge`.

use std::path::{Path, PathBuf};

use clap::{ArgMatches, Args, Command};
use serde_json::json;

use super::adapter_argument::AdapterArgument;
use super::adapter_tools::{self, Opened, Output, Ranks, conclude, open_model, predicts_velocity, warn_of_tokens};
use super::out::Out;
use super::{Console, flags};
use crate::adapters::{LoraWriter, bake, header, merge};
use crate::device::DType;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::weights::{Location, ModelCopy};

/// Above this, a baked model differs from the model with its adapters by more than a change of strength would make it.
const MUCH_ROUNDING: f64 = 0.25;

/// Merge adapters into one LoRA, or bake them into a copy of a model
#[derive(Args)]
struct Arguments {
    /// A strength may be negative. Blocks are named as `inspect` names them, as in cat.safetensors:0.8:down_blocks=0
    #[arg(required = true, value_name = "FILE[:STRENGTH[:BLOCK=WEIGHT,...]]")]
    adapters: Vec<AdapterArgument>,
    /// Bake them into a copy of this model. If it is a folder, so is --out
    #[arg(long, conflicts_with_all = ["base", "rank", "energy", "layout", "dtype"])]
    model: Option<PathBuf>,
    /// The model that they are for, where a DoRA needs its weights. Nothing is baked
    #[arg(long)]
    base: Option<PathBuf>,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    output: Output,
}

pub fn command() -> Command {
    adapter_tools::command::<Arguments>("merge")
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let arguments = adapter_tools::arguments::<Arguments>(matches, console)?;
    let Arguments { adapters, output, .. } = &arguments;
    warn_of_tokens(adapters.iter().map(|adapter| &*adapter.path), &output.out, console);
    if let Some(model) = &arguments.model {
        return into_model(&arguments, model, matches, console);
    }
    let base = arguments.base.as_ref().map(|base| open_model(base, matches, console)).transpose()?;
    let opened = Opened::new(adapters, base.as_ref(), console)?;
    if base.is_none() {
        flags::refuse_parts(matches, "--model or --base")?;
        opened.check_needs_no_weights("--base")?;
    }
    opened.warn_of_norms(console);
    let layout = opened.layout(output.layout, "--base", console)?;
    output.begin(Out::Tensors, opened.weights().chain(&base.map(|base| base.weights())))?;
    let keep = arguments.ranks.keep();
    let mut header = header::of_merged(&opened.files, &output.out);
    if let Some(file) =
        opened.weights().find(|own| predicts_velocity(own)).filter(|_| !opened.weights().all(predicts_velocity))
    {
        console.warn(&format!(
            "{} was trained for v-prediction, and another was not. The result is marked for it.",
            file.origin
        ));
        header.extend(header::of_model(&file.metadata));
    }
    let writer = LoraWriter { path: &output.out, layout, keep, dtype: output.dtype.unwrap_or(DType::F32), header };
    let written = merge(&opened.files, &opened.targets, writer, console)?;
    conclude(&output.out, &written, keep, json!({"layout": layout}), console);
    Ok(())
}

fn into_model(arguments: &Arguments, model: &Path, matches: &ArgMatches, console: &Console) -> Result<()> {
    let out = &arguments.output.out;
    let checkpoint = open_model(model, matches, console)?;
    let Opened { files, targets, .. } = Opened::new(&arguments.adapters, Some(&checkpoint), console)?;
    let weights = checkpoint.weights();
    let source = Location::find(model, console)?.on_disk();
    let kind = if source.is_dir() { Out::Folder } else { Out::Tensors };
    if source.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")) {
        return Err(Error::input(format!(
            "{} is a GGUF file, which cannot be baked into. Give the fp16 or bf16 model.",
            model.display()
        )));
    }
    kind.check(out, [&*source], true)?;
    arguments.output.begin(kind, files.iter().map(|(file, _)| &file.weights).chain([&weights]))?;
    if files.iter().any(|(file, _)| predicts_velocity(&file.weights)) && !checkpoint.family.spec().predicts_velocity {
        console.warn("An adapter was trained for v-prediction, and the copy says so as little as the model does. Sample it with --v_parameterization.");
    }
    let copy = ModelCopy::plan(&source, &weights.paths().collect(), out)?;
    let baked = bake(&files, &targets, &weights, &copy, console)?;

    if !copy.left_out.is_empty() {
        let names = Vec::from_iter(copy.left_out.iter().map(|file| file.display().to_string()));
        console.note(&format!("These other versions of the weights are not copied: {}.", names.join(", ")));
    }
    let rounding = format!("Rounding to the model's dtypes differs from the change by {:.1}%.", 100.0 * baked.rounding);
    if baked.rounding > MUCH_ROUNDING {
        console.warn(&format!("{rounding} The adapters are more exact when they are loaded beside the model."));
    }
    console.result(
        &json!({"model": out.to_string_lossy(), "layers": baked.layers, "rounding": baked.rounding}),
        &format!("Saved {}, with {} layers changed.\n{rounding}", out.display(), baked.layers),
    );
    Ok(())
}
