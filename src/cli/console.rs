//! The terminal. Results go to standard output; notes, warnings and progress to standard error.

use std::cell::{Cell, RefCell};
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{BinaryBytes, HumanDuration, ProgressBar, ProgressStyle};
use serde::Serialize;

use super::{stall, stops};
use crate::error::{Error, Result};
use crate::events::{Command, Event};
use crate::progress::Progress;
use crate::queue::Reporter;

/// Between two lines of progress in a log file, which cannot show a bar.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Console {
    json: bool,
    is_mute: bool,
    /// For a job of the queue.
    reporter: Option<Reporter>,
    bar: RefCell<ProgressBar>,
    last_logged: Cell<Instant>,
}

impl Console {
    pub fn new(json: bool) -> Self {
        let bar = RefCell::new(ProgressBar::hidden());
        Self { json, is_mute: false, reporter: None, bar, last_logged: Cell::new(Instant::now()) }
    }

    /// From now on it also tells the queue, through the job's `folder`, and stops when the queue asks.
    pub fn report_to(&mut self, folder: &Path) -> Result<()> {
        self.reporter = Some(Reporter::open(folder, stops::stop, stops::stop_at_once)?);
        Ok(())
    }

    /// Shows how the command has ended.
    pub fn end(&self, result: &Result<()>) {
        if let Err(error) = result {
            self.fail(error);
        }
        if let Some(reporter) = &self.reporter {
            reporter.end(result);
        }
    }

    /// For a replica that does not lead. It only listens for Ctrl-C.
    pub fn mute() -> Self {
        Self { is_mute: true, ..Self::new(false) }
    }

    /// Prints a command's result: `value` under `--json`, and otherwise `text`.
    pub fn result(&self, value: &impl Serialize, text: &str) {
        self.bar.borrow().finish_and_clear();
        if let Some(Err(error)) = self.reporter.as_ref().map(|reporter| reporter.keep_result(value)) {
            self.warn(&error.to_string());
        }
        let json = self.json.then(|| serde_json::to_string(value).unwrap_or_default());
        // A closed pipe is no reason to fail.
        if !self.is_mute {
            let _ = writeln!(io::stdout(), "{}", json.as_deref().unwrap_or(text.trim_end()));
        }
    }

    /// Under `--json`, bad input also gives its problems as the result.
    fn fail(&self, error: &Error) {
        self.bar.borrow().finish_and_clear();
        match error {
            Error::Input(problems) => {
                problems.iter().for_each(|problem| self.print(&format!("error: {problem}")));
                if self.json {
                    self.result(&serde_json::json!({"problems": problems}), "");
                }
            }
            Error::Run(cause) => self.print(&format!("error: {cause}")),
            Error::Interrupted(how_to_go_on) => self.print(how_to_go_on),
        }
    }

    fn print(&self, text: &str) {
        if !self.is_mute {
            let _ = self.bar.borrow().suspend(|| writeln!(io::stderr(), "{text}"));
        }
    }

    fn start_bar(&self, phase: &str, total: Option<usize>) {
        if self.is_mute {
            return;
        }
        self.bar.borrow().finish_and_clear();
        let (bar, template) = match total {
            Some(total) => (ProgressBar::new(total as u64), "{prefix} {wide_bar} {pos}/{len} {msg}, {eta} left"),
            None => (ProgressBar::new_spinner(), "{prefix} {spinner} {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = bar.with_style(style).with_prefix(phase.to_owned());
        if io::stderr().is_terminal() {
            bar.enable_steady_tick(Duration::from_millis(200));
        } else {
            self.print(phase);
        }
        self.bar.replace(bar);
        self.last_logged.set(Instant::now());
    }

    fn count(&self, detail: &str) {
        self.bar.borrow().inc(1);
        self.show(detail);
    }

    fn show(&self, detail: &str) {
        let bar = self.bar.borrow();
        bar.set_message(detail.to_owned());
        if !io::stderr().is_terminal() && self.last_logged.get().elapsed() >= LOG_INTERVAL {
            let done = bar.position();
            let total = bar.length().unwrap_or_default();
            let left =
                (done > 0 && total > 0).then(|| bar.elapsed().mul_f64(total.saturating_sub(done) as f64 / done as f64));
            let left = left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
            let count = if bar.length().is_some() { format!(" {done}/{total}") } else { String::new() };
            self.print(&format!("{}{left}", format!("{}{count} {detail}", bar.prefix()).trim_end()));
            self.last_logged.set(Instant::now());
        }
    }
}

impl Progress for Console {
    fn send(&self, event: Event) {
        if let Some(reporter) = &self.reporter {
            reporter.send(event);
        }
        match event {
            Event::Note(text) => self.print(text),
            Event::Warning(text) => self.print(&format!("warning: {text}")),
            Event::Phase { name, total } => self.start_bar(name, total),
            Event::Advanced(detail) => self.count(detail),
            Event::Detail(detail) => self.show(detail),
            Event::Started { .. } => stops::catch_stops("Finishing this step, and then saving."),
            Event::Step { metrics, mean_loss } => {
                let memory = BinaryBytes(metrics.peak_bytes);
                self.count(&format!("loss {mean_loss:.4}, {:.2} s/step, {memory}", metrics.seconds));
                stall::note_step();
                if let Some(validation) = &metrics.validation {
                    self.print(&format!("Validation loss at step {}: {:.4}", metrics.step, validation.loss));
                }
            }
            Event::Saved { path, .. } => self.print(&format!("Saved {}", path.display())),
            Event::State(folder) => stall::note_state(folder),
            Event::Sample { .. } | Event::Best(_) | Event::Ended(_) => {}
        }
    }

    fn command(&self) -> Option<Command> {
        stops::should_stop().then_some(Command::Stop)
    }
}
