//! `lorakiln bench`.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command, value_parser};
use indicatif::BinaryBytes;

use super::{Console, compare, flags};
use crate::config::Options;
use crate::error::{Problems, Result};
use crate::models::{Checkpoint, Size};
use crate::progress::Progress;
use crate::replicas::{Replicas, launch};
use crate::train::{Bench, Timing, open_device};

const REFERENCE_RUN: &str = include_str!("../../configs/sdxl-dylora-12gb.toml");
const FLUX_RUN: &str = include_str!("../../configs/flux-lora-12gb.toml");
const CONTROL_RUN: &str = "resolution = 1024\nmixed_precision = 'fp16'\nlearning_rate = 1e-5";

/// Time the reference run's step: SDXL at full size, with random weights
#[derive(Args)]
struct Arguments {
    /// Steps to time, after one that warms up
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    steps: u16,
    /// Also give the time and rate of each kind of op
    #[arg(long)]
    ops: bool,
    /// Time a plain LoRA instead of the DyLoRA
    #[arg(long)]
    lora: bool,
    /// Time a control network instead of the DyLoRA, with AdamW
    #[arg(long, value_parser = ["controlnet", "lllite"], conflicts_with = "lora")]
    control: Option<String>,
    /// Time Flux.1 instead, as configs/flux-lora-12gb.toml trains it
    #[arg(long, conflicts_with_all = ["lora", "control"])]
    flux: bool,
    /// How many double and single blocks that has [default: 19 38]
    #[arg(long, num_args = 2, value_names = ["DOUBLE", "SINGLE"], requires = "flux", conflicts_with = "model", value_parser = value_parser!(u8).range(1..=38))]
    blocks: Vec<u8>,
    /// Time this model instead
    #[arg(long)]
    model: Option<PathBuf>,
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
        .mut_arg("resolution", |flag| flag.help("Default: 1024; 768 for Flux."))
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let arguments: Arguments = flags::arguments(matches)?;
    if !arguments.compare.is_empty() {
        return compare::run(&arguments.compare, console);
    }
    let as_lora = if arguments.lora { "[plain]\nnetwork_module = 'networks.lora'\nnetwork_args = []" } else { "" };
    let run = match &arguments.control {
        Some(module) => format!("network_module = '{module}'\n{CONTROL_RUN}"),
        None if arguments.flux => FLUX_RUN.to_owned(),
        None => format!("{REFERENCE_RUN}\n{as_lora}"),
    };
    let options = flags::options(&run, matches)?;
    let lead = |replicas: &Replicas| time(&arguments, &options, replicas, console);
    launch(options.devices().listed.len(), lead, |replicas| time(&arguments, &options, replicas, &Console::mute()))
}

fn time(arguments: &Arguments, options: &Options, replicas: &Replicas, console: &Console) -> Result<()> {
    let mut problems = Problems::default();
    let ((width, height), plan) = (options.resolution(&mut problems), options.step(&mut problems));
    let checkpoint = match (&arguments.model, &arguments.blocks[..]) {
        (Some(model), _) => Checkpoint::open(&model.into(), console),
        (None, &[double, single]) => Checkpoint::random_flux([double, single].map(usize::from)),
        (None, _) if arguments.flux => Checkpoint::random_flux([19, 38]),
        (None, _) => Checkpoint::random_sdxl(),
    }?;
    problems.keep(checkpoint.family.facts().check_sides("--resolution", &[width, height]));
    problems.finish()?;
    let device = open_device(&options.devices(), replicas)??;
    console.note(&format!("Device: {}", device.description()));

    let bench = Bench {
        checkpoint: &checkpoint,
        device: &device,
        replicas,
        plan,
        memory: options.memory(),
        size: Size { width, height },
    };
    let timing = bench.run(arguments.steps.into(), arguments.ops, console)?;
    timing.iter().for_each(|timing| console.result(timing, &describe(timing)));
    Ok(())
}

fn describe(timing: &Timing) -> String {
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
    if timing.quantize != "none" || timing.offloaded_bytes > 0 {
        lines.insert(1, format!("quantize {}, {} offloaded", timing.quantize, BinaryBytes(timing.offloaded_bytes)));
    }
    lines.extend(timing.together.as_ref().map(|all| {
        format!(
            "{} replicas: {:.3} s a step, {:.2} times the pictures; summing gradients takes {:.3} s, {:.1}% of it",
            all.replicas,
            all.seconds_per_step_together,
            all.scaling,
            all.reduce_seconds,
            100.0 * all.reduce_share
        )
    }));
    if let Some(ops) = &timing.ops {
        let (total, mut ops) = (ops.values().map(|op| op.seconds).sum::<f64>(), ops.iter().collect::<Vec<_>>());
        ops.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        lines.push(format!("\n{:<20}{:>7}{:>10}{:>7}{:>10}", "op", "calls", "seconds", "share", "TFLOP/s"));
        lines.extend(ops.into_iter().map(|(name, op)| {
            let rate = if op.flops > 0 { format!("{:.3}", op.flops as f64 / op.seconds / 1e12) } else { String::new() };
            format!("{name:<20}{:>7}{:>10.3}{:>6.0}%{rate:>10}", op.calls, op.seconds, 100.0 * op.seconds / total)
        }));
    }
    lines.join("\n")
}
