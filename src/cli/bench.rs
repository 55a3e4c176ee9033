//! `lorakiln bench`.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{ArgMatches, Args, Command, value_parser};
use indicatif::BinaryBytes;

use super::{Console, compare, flags};
use crate::config::{Backend, ModelPlan, Options, StepPlan};
use crate::error::{Error, Problems, Result};
use crate::families::{Checkpoint, FAMILIES, PublishedSize, Registration, random_flux};
use crate::networks::Size;
use crate::progress::Progress;
use crate::replicas::{Replicas, launch};
use crate::train::{Bench, Timing, open_device};

const CONTROL_RUN: &str = "resolution = 1024\nmixed_precision = 'fp16'\nlearning_rate = 1e-5";
const STEPS: u16 = 3;

fn sizes() -> impl Iterator<Item = (&'static Registration, &'static PublishedSize)> {
    FAMILIES.iter().flat_map(|family| family.sizes.iter().map(move |size| (family, size)))
}

/// Time a training step of a model at full size, with random weights
#[derive(Args, Default)]
struct Arguments {
    /// The model, as its preset in configs/ trains it [default: sdxl]
    #[arg(long, value_parser = PossibleValuesParser::new(sizes().map(|(_, size)| size.id)))]
    family: Option<String>,
    /// Time this model instead, with its family's preset
    #[arg(long, conflicts_with = "family")]
    model: Option<PathBuf>,
    /// How many double and single blocks flux1 has [default: 19 38]
    #[arg(long, num_args = 2, value_names = ["DOUBLE", "SINGLE"], requires = "family", conflicts_with = "model", value_parser = value_parser!(u8).range(1..=38))]
    blocks: Vec<u8>,
    /// Steps to time, after one that warms up
    #[arg(long, default_value_t = STEPS, value_parser = value_parser!(u16).range(1..))]
    steps: u16,
    /// Also give the time and rate of each kind of op
    #[arg(long)]
    ops: bool,
    /// Time a plain LoRA instead of SDXL's DyLoRA
    #[arg(long)]
    lora: bool,
    /// Time a control network instead, with AdamW
    #[arg(long, value_parser = ["controlnet", "lllite"], conflicts_with = "lora")]
    control: Option<String>,
    /// Time a full fine-tune of the denoiser instead, with AdamW
    #[arg(long, conflicts_with_all = ["lora", "control"])]
    full: bool,
    /// Time nothing, and set files written by `bench --json` side by side
    #[arg(long, num_args = 1.., value_name = "FILE")]
    compare: Vec<PathBuf>,
}

pub fn command() -> Command {
    let command = flags::command::<Arguments>(
        "bench",
        &[&flags::DEVICE[..], &flags::QUANTIZE, &["resolution", "mixed_precision", "recompute"]].concat(),
    );
    command
        .mut_arg("mixed_precision", |flag| flag.help("One of: no, fp16, bf16. Default: fp16."))
        .mut_arg("resolution", |flag| flag.help("Default: the preset's, such as 1024 for sdxl and 768 for flux1."))
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let arguments: Arguments = flags::arguments(matches)?;
    if !arguments.compare.is_empty() {
        return compare::run(&arguments.compare, console);
    }
    if let Some(timing) = measure(&arguments, "", matches, console)? {
        console.result(&timing, &describe(&timing));
    }
    Ok(())
}

/// `bench --family NAME --ops` at 1024 px, with the option flags in `matches`.
pub fn of_family(name: &str, matches: &ArgMatches, console: &Console) -> Result<Timing> {
    let arguments = Arguments { family: Some(name.to_owned()), steps: STEPS, ops: true, ..Arguments::default() };
    let timing = measure(&arguments, "[full]\nresolution = 1024", matches, console)?;
    timing.ok_or_else(|| Error::Run("Only the first replica has a timing.".into()))
}

impl Arguments {
    fn checkpoint(&self, console: &Console) -> Result<Checkpoint> {
        if let Some(model) = &self.model {
            return Checkpoint::open(&model.into(), console);
        }
        let (family, size) = self.size(None)?;
        let source = match self.blocks[..] {
            [] => (size.random)(size.id)?,
            [double, single] if size.id == "flux1" => random_flux(double.into(), single.into()),
            _ => return Err(Error::input("--blocks shortens only --family flux1. Remove it.")),
        };
        Checkpoint::check(family.open(source, &ModelPlan::default(), console)?)
    }

    /// The one that `--family` names, or else the first of the family `name`, or else the first of all.
    fn size(&self, name: Option<&str>) -> Result<(&'static Registration, &'static PublishedSize)> {
        let is_asked = |(family, size): &(&Registration, &PublishedSize)| match &self.family {
            Some(id) => id == size.id,
            None => name.is_none_or(|name| name == family.name),
        };
        sizes().find(is_asked).ok_or_else(|| Error::input("There is no such family. Choose one with --family."))
    }

    /// In TOML.
    fn config(&self, checkpoint: &Checkpoint) -> Result<String> {
        if let Some(module) = self.control.as_deref().or(self.full.then_some("full")) {
            return Ok(format!("network_module = '{module}'\n{CONTROL_RUN}"));
        }
        let preset = self.size(Some(checkpoint.family.spec().name))?.1.preset;
        let as_lora = if self.lora { "[plain]\nnetwork_module = 'networks.lora'\nnetwork_args = []" } else { "" };
        Ok(format!("{preset}\n{as_lora}"))
    }
}

/// `more` is TOML that overrides the preset.
fn measure(arguments: &Arguments, more: &str, matches: &ArgMatches, console: &Console) -> Result<Option<Timing>> {
    // A wrong flag is refused before a model is downloaded.
    flags::options("", matches)?;
    let checkpoint = arguments.checkpoint(console)?;
    let config = format!("{}\n{more}", arguments.config(&checkpoint)?);
    let options = flags::options(&config, matches)?;
    let mut timing = None;
    let lead = |replicas: &Replicas| time(arguments, &options, &checkpoint, replicas, console).map(|own| timing = own);
    let follow = |replicas: &Replicas| {
        let console = Console::mute();
        time(arguments, &flags::options(&config, matches)?, &arguments.checkpoint(&console)?, replicas, &console)
            .map(drop)
    };
    launch(options.devices().listed.len(), lead, follow)?;
    Ok(timing)
}

fn time(
    arguments: &Arguments,
    options: &Options,
    checkpoint: &Checkpoint,
    replicas: &Replicas,
    console: &Console,
) -> Result<Option<Timing>> {
    let mut problems = Problems::default();
    let (width, height) = options.resolution(&mut problems);
    let plan = options.step(&mut problems);
    let plan = StepPlan { network: checkpoint.fit(&plan.network, &mut problems), ..plan };
    problems.keep(checkpoint.family.spec().check_sides("--resolution", &[width, height]));
    problems.finish()?;
    let device = open_device(&options.devices(), replicas)??;
    console.note(&format!("Device: {}", device.description()));

    let bench =
        Bench { checkpoint, device: &device, replicas, plan, memory: options.memory(), size: Size { width, height } };
    bench.run(arguments.steps.into(), arguments.ops, console)
}

pub fn describe(timing: &Timing) -> String {
    let Timing {
        resolution,
        compute_dtype,
        recomputed_segments,
        segments,
        seconds_per_step,
        tflops,
        launches_per_step,
        ..
    } = timing;
    let mut lines = vec![
        format!(
            "{} at {resolution} in {compute_dtype}, recomputing {recomputed_segments} of {segments} segments",
            timing.network_module
        ),
        format!(
            "{seconds_per_step:.3} s a step, {tflops:.3} TFLOP/s, {} at the peak, {launches_per_step} launches",
            BinaryBytes(timing.peak_bytes)
        ),
    ];
    if timing.backend != Backend::Cpu {
        lines.push(format!(
            "{:.3} s of it on the host, {:.1}% of the work on matrix cores, {} allocated",
            timing.host_seconds,
            100.0 * timing.matrix_core_share,
            BinaryBytes(timing.allocated_bytes)
        ));
    }
    if timing.quantize != "none" || timing.offloaded_bytes > 0 {
        lines.insert(1, format!("quantize {}, {} offloaded", timing.quantize, BinaryBytes(timing.offloaded_bytes)));
    }
    lines.extend(timing.together.as_ref().map(|all| {
        format!(
            "{} replicas: {:.3} s a step, {:.2} times the images; summing gradients takes {:.3} s, {:.1}% of it",
            all.replicas,
            all.seconds_per_step_together,
            all.scaling,
            all.reduce_seconds,
            100.0 * all.reduce_share
        )
    }));
    if let Some(ops) = &timing.ops {
        let total = ops.values().map(|op| op.seconds).sum::<f64>();
        let mut ops = ops.iter().collect::<Vec<_>>();
        ops.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        lines.push(format!("\n{:<20}{:>7}{:>10}{:>7}{:>10}", "op", "calls", "seconds", "share", "TFLOP/s"));
        lines.extend(ops.into_iter().map(|(name, op)| {
            let rate = if op.flops > 0 { format!("{:.3}", op.flops as f64 / op.seconds / 1e12) } else { String::new() };
            format!("{name:<20}{:>7}{:>10.3}{:>6.0}%{rate:>10}", op.calls, op.seconds, 100.0 * op.seconds / total)
        }));
    }
    lines.join("\n")
}
