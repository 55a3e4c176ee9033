//! The terminal. Results go to standard output; notes, warnings and progress to standard error.

use std::cell::{Cell, RefCell};
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::error::Error;
use crate::progress::Progress;

/// Between two lines of progress in a log file, which cannot show a bar.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Console {
    json: bool,
    is_mute: bool,
    bar: RefCell<ProgressBar>,
    last_logged: Cell<Instant>,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self { json, is_mute: false, bar: RefCell::new(ProgressBar::hidden()), last_logged: Cell::new(Instant::now()) }
    }

    /// For a replica that does not lead. It only listens for Ctrl-C.
    pub fn mute() -> Self {
        Self { is_mute: true, ..Self::new(false) }
    }

    /// Prints a command's result: `value` under `--json`, and otherwise `text`.
    pub fn result(&self, value: &impl Serialize, text: &str) {
        self.bar.borrow().finish_and_clear();
        let json = self.json.then(|| serde_json::to_string(value).unwrap_or_default());
        // A closed pipe is no reason to fail.
        if !self.is_mute {
            let _ = writeln!(io::stdout(), "{}", json.as_deref().unwrap_or(text.trim_end()));
        }
    }

    pub fn fail(&self, error: &Error) {
        self.bar.borrow().finish_and_clear();
        match error {
            Error::Input(problems) => problems.iter().for_each(|problem| self.note(&format!("error: {problem}"))),
            Error::Run(cause) => self.note(&format!("error: {cause}")),
            Error::Interrupted(how_to_go_on) => self.note(how_to_go_on),
        }
    }
}

impl Progress for Console {
    fn note(&self, text: &str) {
        if !self.is_mute {
            let _ = self.bar.borrow().suspend(|| writeln!(io::stderr(), "{text}"));
        }
    }

    fn warn(&self, text: &str) {
        self.note(&format!("warning: {text}"));
    }

    fn begin(&self, phase: &str, total: Option<usize>) {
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
            self.note(phase);
        }
        self.bar.replace(bar);
        self.last_logged.set(Instant::now());
    }

    fn should_stop(&self) -> bool {
        static STOP: AtomicBool = AtomicBool::new(false);
        // It fails from the second call on, when the handler is there already.
        let _ = ctrlc::set_handler(|| {
            if STOP.swap(true, Ordering::Relaxed) {
                std::process::exit(130);
            }
            let _ =
                writeln!(io::stderr(), "\nFinishing this step, and then saving. Press Ctrl-C again to stop at once.");
        });
        STOP.load(Ordering::Relaxed)
    }

    fn advance(&self, detail: &str) {
        self.bar.borrow().inc(1);
        self.show(detail);
    }

    fn show(&self, detail: &str) {
        let bar = self.bar.borrow();
        bar.set_message(detail.to_owned());
        if !io::stderr().is_terminal() && self.last_logged.get().elapsed() >= LOG_INTERVAL {
            let (done, total) = (bar.position(), bar.length().unwrap_or_default());
            let left =
                (done > 0 && total > 0).then(|| bar.elapsed().mul_f64(total.saturating_sub(done) as f64 / done as f64));
            let left = left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
            let count = if bar.length().is_some() { format!(" {done}/{total}") } else { String::new() };
            self.note(&format!("{}{left}", format!("{}{count} {detail}", bar.prefix()).trim_end()));
            self.last_logged.set(Instant::now());
        }
    }
}
