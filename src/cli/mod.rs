//! The commands. Nothing outside this folder prints.

mod adapter_argument;
mod adapter_tools;
mod bench;
mod cache;
mod caption;
mod changes;
mod compare;
mod console;
mod convert;
mod dataset;
mod demo;
mod devices;
mod doctor;
mod download;
mod extract;
mod flags;
mod full_report;
mod grid;
mod import;
mod init;
mod inspect;
mod manual;
mod merge;
mod out;
mod queue;
mod sample;
mod sampling;
mod signal;
mod stall;
mod stops;
mod tags;
mod train;
mod ui;
mod watchdog;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use console::Console;

use crate::error::{Error, Result};

type Action = fn(&ArgMatches, &Console) -> Result<()>;

fn commands() -> [(Command, Action); 23] {
    [
        (demo::command(), demo::run),
        (ui::command(), ui::run),
        (caption::command(), caption::run),
        (tags::command(), tags::run),
        (init::command(), init::run),
        (import::command(), import::run),
        (train::command(), train::run),
        (signal::command(), signal::run),
        (queue::command(), queue::run),
        (dataset::command(), dataset::run),
        (sample::command(), sample::run),
        (grid::command(), grid::run),
        (merge::command(), merge::run),
        (extract::command(), extract::run),
        (convert::command(), convert::run),
        (inspect::command(), inspect::run),
        (download::command(), download::run),
        (cache::command(), cache::run),
        (devices::command(), devices::run),
        (doctor::command(), doctor::run),
        (bench::command(), bench::run),
        (manual::completions_command(), manual::completions),
        (manual::man_command(), manual::man),
    ]
}

fn program() -> Command {
    let json = Arg::new("json")
        .long("json")
        .global(true)
        .action(ArgAction::SetTrue)
        .help("Print the result as one JSON object");
    // Only the queue passes it.
    let job = Arg::new("job").long("job").hide(true).value_parser(value_parser!(PathBuf));
    Command::new("lorakiln")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .after_help("To begin, run `lorakiln ui` or `lorakiln demo`. For your own images, run `lorakiln init FOLDER --model MODEL`.")
        .subcommands(commands().map(|(command, _)| flags::with_our_manners(command)))
        .args([json, job])
        .subcommand_required(true)
        .arg_required_else_help(true)
}

/// Runs the `lorakiln` command. The first of `arguments` is the program's name.
///
/// The code is 0 when it is done, 2 for bad input, 1 for a run that failed, and 130 for one that was stopped.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> ExitCode {
    let matches = match program().try_get_matches_from(flags::normalise(arguments.into_iter().map(Into::into))) {
        Ok(matches) => matches,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(error.exit_code() as u8);
        }
    };

    stops::survive_size_limit();
    let mut console = Console::new(matches.get_flag("json"));
    let chosen = commands()
        .into_iter()
        .find_map(|(command, action)| Some((matches.subcommand_matches(command.get_name())?, action)));
    let reporting = matches.get_one::<PathBuf>("job").map_or(Ok(()), |folder| console.report_to(folder));
    let result = reporting.and_then(|()| chosen.map_or(Ok(()), |(matches, action)| action(matches, &console)));
    console.end(&result);
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Run(_)) => ExitCode::from(1),
        Err(Error::Input(_)) => ExitCode::from(2),
        Err(Error::Interrupted(_)) => ExitCode::from(130),
    }
}
