//! `lorakiln completions` and `lorakiln man`: the definitions of the commands, for a shell and for `man`.

use std::fs;
use std::path::PathBuf;

use clap::{Arg, ArgMatches, Args, Command};
use clap_complete::Shell;
use serde_json::json;

use super::{Console, flags, program};
use crate::config::definitions;
use crate::error::{Error, Result};

/// Print the script with which a shell completes commands and options
#[derive(Args)]
struct Completions {
    /// The shell that will read it
    shell: Shell,
}

/// Write a man page for each command
#[derive(Args)]
struct Man {
    /// Where the pages go
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn completions_command() -> Command {
    flags::command::<Completions>("completions", &[])
}

pub fn man_command() -> Command {
    flags::command::<Man>("man", &[])
}

/// The parser itself lists no choices, since it takes other spellings too.
fn with_choices(flag: Arg) -> Arg {
    let definition = definitions().find(|definition| flag.get_id() == definition.name);
    match definition.and_then(|definition| definition.choices()) {
        Some(choices) => flag.value_parser(choices.to_vec()),
        None => flag,
    }
}

pub fn completions(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Completions { shell } = flags::arguments(matches)?;
    let mut script = Vec::new();
    let mut program = program().mut_subcommands(|command| command.mut_args(with_choices));
    clap_complete::generate(shell, &mut program, "lorakiln", &mut script);
    let script = String::from_utf8_lossy(&script);
    console.result(&json!({"script": script}), &script);
    Ok(())
}

pub fn man(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Man { out } = flags::arguments(matches)?;
    fs::create_dir_all(&out)
        .and_then(|()| clap_mangen::generate_to(program(), &out))
        .map_err(|cause| Error::input(format!("{} Pass another --out.", Error::unwritable(&out, cause))))?;
    console.result(&json!({"folder": out.to_string_lossy()}), &format!("Wrote the man pages to {}", out.display()));
    Ok(())
}
