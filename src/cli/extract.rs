//! `lorakiln extract`.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, ArgMatches, Args, Command};
use serde_json::json;

use super::adapter_argument::AdapterArgument;
use super::adapter_tools::{
    self, Opened, Output, Ranks, conclude, describe_kept, layout_of, model_plan, open_model, warn_of_tokens,
};
use super::out::Out;
use super::{Console, flags};
use crate::adapters::{LoraWriter, Resized, Side, difference, header, is_plain, merge, resize};
use crate::device::DType;
use crate::error::Result;
use crate::families::Checkpoint;
use crate::progress::Progress;
use crate::weights::{Weights, write_atomically};

/// Resize an adapter to a lower rank, or extract a LoRA from the difference of two models
#[derive(Args)]
struct Arguments {
    /// The adapter to resize: exactly if it is a DyLoRA, and else by SVD
    #[arg(required_unless_present = "tuned", conflicts_with = "tuned")]
    file: Option<PathBuf>,
    /// The base model. An adapter needs it only if it is a DoRA
    #[arg(long)]
    model: Option<PathBuf>,
    /// The model that was tuned from it
    #[arg(long, requires = "model")]
    tuned: Option<PathBuf>,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    output: Output,
}

pub fn command() -> Command {
    let how_much = ArgGroup::new("how_much").args(["rank", "energy"]).required(true).multiple(true);
    adapter_tools::command::<Arguments>("extract").group(how_much)
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let arguments = adapter_tools::arguments::<Arguments>(matches, console)?;
    let model = arguments.model.as_ref().map(|model| open_model(model, matches, console)).transpose()?;
    if let Some((base, tuned)) = model.as_ref().zip(arguments.tuned.as_ref()) {
        let mut plan = model_plan(tuned, matches)?;
        // A tuned file need not lie beside the parts that it lacks.
        let tuned = Checkpoint::open(&plan, console).or_else(|_| {
            plan.parts.extend(base.taken.clone());
            Checkpoint::open(&plan, console)
        })?;
        return of_models(&arguments, base, &tuned, console);
    }
    let file = arguments.file.clone().unwrap_or_default();
    let weights = Weights::all_at(&file)?;
    let own_layout = layout_of(&weights)?;
    if model.is_none() {
        flags::refuse_parts(matches, "--model")?;
    }
    warn_of_tokens([&*file], &arguments.output.out, console);
    if is_plain(&weights) && model.is_none() && arguments.output.layout.is_none_or(|layout| layout == own_layout) {
        return of_lora(&arguments, &weights, console);
    }
    of_any_kind(&arguments, &file, model.as_ref(), console)
}

/// It keeps the file's names, whichever model that is for.
fn of_lora(Arguments { ranks, output, .. }: &Arguments, weights: &Weights, console: &Console) -> Result<()> {
    output.begin(Out::Tensors, [weights])?;
    if adapter_tools::known_targets(&[weights])?.is_none() {
        console.warn(&format!("{}. They keep their names.", adapter_tools::describe_unknown(&weights.origin)));
    }
    console.begin("Resizing", None);
    let Resized { bytes, modules, from_rank, rank, kept, warning } = resize(weights, ranks.keep(), output.dtype)?;
    if let Some(warning) = &warning {
        console.warn(warning);
    }
    console.check_not_stopped()?;
    write_atomically(&output.out, &bytes)?;

    let exact = "It is a DyLoRA, so the result computes what training at that rank computed.";
    let how = kept.as_ref().map_or(exact.to_owned(), describe_kept);
    let result = json!({
        "adapter": output.out.to_string_lossy(),
        "method": if kept.is_some() { "svd" } else { "exact" },
        "rank": rank,
        "from_rank": from_rank,
        "modules": modules,
        "kept": kept,
        "warnings": Vec::from_iter(warning),
    });
    let out = output.out.display();
    console.result(&result, &format!("Saved {out}: {modules} modules, from rank {from_rank} to {rank}.\n{how}"));
    Ok(())
}

fn of_any_kind(arguments: &Arguments, file: &Path, model: Option<&Checkpoint>, console: &Console) -> Result<()> {
    let Arguments { ranks, output, .. } = arguments;
    let opened = Opened::new(&[AdapterArgument::plain(file.to_owned())], model, console)?;
    if model.is_none() {
        opened.check_needs_no_weights("--model")?;
    }
    opened.warn_of_norms(console);
    let layout = opened.layout(output.layout, "--model", console)?;
    output.begin(Out::Tensors, opened.weights().chain(&model.map(Checkpoint::weights)))?;
    let file = &opened.files[0].0;
    let header = file.weights.metadata.clone();
    let dtype = output.dtype.unwrap_or(DType::F32);
    let writer = LoraWriter { path: &output.out, layout, keep: ranks.keep(), dtype, header };
    let written = merge(&opened.files, &opened.targets, writer, console)?;
    conclude(&output.out, &written, ranks.keep(), json!({"from_rank": file.highest_rank()}), console);
    Ok(())
}

fn of_models(arguments: &Arguments, base: &Checkpoint, tuned: &Checkpoint, console: &Console) -> Result<()> {
    let Arguments { ranks, output, .. } = arguments;
    output.begin(Out::Tensors, &[base.weights(), tuned.weights()])?;
    let [base_weights, tuned_weights] = [base, tuned].map(Checkpoint::adaptable_weights);
    if let Some(format) = base_weights.quantisations().into_iter().chain(tuned_weights.quantisations()).next() {
        console.warn(&format!(
            "The difference holds the rounding of {format} too. Models in fp16 or bf16 give a better LoRA."
        ));
    }
    let spec = tuned.family.spec();
    let mut header = header::of_new(&output.out);
    header.extend(spec.header("lora"));
    let layout = output.layout.unwrap_or(spec.usual_layout);
    let dtype = output.dtype.unwrap_or(DType::F32);
    let writer = LoraWriter { path: &output.out, layout, keep: ranks.keep(), dtype, header };
    let base = Side { targets: &base.matrices(), weights: &base_weights };
    let tuned = Side { targets: &tuned.matrices(), weights: &tuned_weights };
    let (written, left_out) = difference(base, tuned, writer, console)?;
    if let Some(first) = left_out.tensors.first() {
        let count = left_out.tensors.len();
        console.note(&format!(
            "{count} more tensors differ, such as {first}. A LoRA cannot hold those, so they count as lost."
        ));
    }
    conclude(&output.out, &written, ranks.keep(), json!({"layout": layout, "left_out": left_out.tensors}), console);
    Ok(())
}
