//! This program as a child process. The queue and the server open no device, so no driver can bring them down.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::folder::JobFolder;
use super::job::{Job, Kind, name_of};
use crate::error::{Error, Problem, Result};

pub struct Program(PathBuf);

/// A flag whose value stays a value, whatever it starts with.
pub fn flag(name: &str, value: impl AsRef<OsStr>) -> String {
    format!("--{name}={}", value.as_ref().display())
}

impl Program {
    pub fn find() -> Result<Self> {
        std::env::current_exe()
            .map(Self)
            .map_err(|cause| Error::Run(format!("lorakiln cannot find its own file: {cause}.")))
    }

    fn command(&self, directory: &Path) -> Command {
        let mut command = Command::new(&self.0);
        command.current_dir(directory).stdin(Stdio::null());
        command
    }

    /// The result of a short command, or its problems.
    pub fn ask(&self, arguments: &[String], directory: &Path) -> Result<Value> {
        #[derive(Deserialize)]
        struct Refusal {
            problems: Vec<Problem>,
        }
        let output = self.command(directory).arg("--json").args(arguments).output();
        let output = output.map_err(|cause| Error::Run(self.cannot_start(&cause, directory)))?;
        let result = serde_json::from_slice(&output.stdout).unwrap_or(Value::Null);
        if output.status.success() {
            return Ok(result);
        }
        if let Ok(Refusal { problems }) = serde_json::from_value(result) {
            return Err(Error::Input(problems));
        }
        let printed = String::from_utf8_lossy(&output.stderr);
        let cause = printed.split_once("error: ").map(|(_, cause)| cause.split("\n\n").next().unwrap_or(cause).trim());
        Err(match (cause, output.status.code()) {
            (Some(cause), Some(2)) => Error::input(cause),
            (Some(cause), _) => Error::Run(cause.to_owned()),
            _ => {
                Error::Run(format!("The check ended with {}. Check the device with `lorakiln doctor`.", output.status))
            }
        })
    }

    pub(super) fn cannot_start(&self, cause: &io::Error, directory: &Path) -> String {
        format!(
            "{} cannot be started in {}: {cause}. Check that both still exist.",
            self.0.display(),
            directory.display()
        )
    }

    /// It returns once the process holds its folder's lock, or has ended.
    pub(super) fn start(&self, job: &Job, folder: &JobFolder) -> io::Result<()> {
        let log = folder.prepare()?;
        let mut command = self.command(&job.directory);
        command.arg("--job").arg(&folder.0).arg(name_of(job.kind)).args(&job.arguments);
        match job.kind {
            Kind::Train => {
                command.arg(folder.config()).args(job.status.last_state.iter().map(|state| flag("resume", state)))
            }
            Kind::Sample | Kind::Grid => command.arg(flag("out", folder.image())),
            _ => &mut command,
        };
        let mut child = detached(&mut command).stdout(log.try_clone()?).stderr(log).spawn()?;
        while !folder.has_process() && child.try_wait()?.is_none() {
            thread::sleep(Duration::from_millis(2));
        }
        // Without this thread it would only linger as a zombie.
        let _ = thread::Builder::new().spawn(move || child.wait());
        Ok(())
    }
}

/// Ctrl-C and a closing terminal then end only the parent.
#[cfg(unix)]
fn detached(command: &mut Command) -> &mut Command {
    std::os::unix::process::CommandExt::process_group(command, 0)
}

#[cfg(windows)]
fn detached(command: &mut Command) -> &mut Command {
    const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
    const CREATE_NO_WINDOW: u32 = 0x800_0000;
    std::os::windows::process::CommandExt::creation_flags(command, CREATE_NEW_PROCESS_GROUP | CREATE_NO_WINDOW)
}
