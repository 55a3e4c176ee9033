//! What a run tells about itself: a line of metrics for each step, its samples, a page, and TensorBoard's events.

mod advice;
mod card;
mod chart;
mod curves;
mod metrics;
mod page;
mod privacy;
mod samples;
mod tensorboard;
#[cfg(test)]
mod tests;
mod words;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use advice::of as advice;
pub use card::{Card, is_unedited_card};
pub use curves::{Curves, compared as charts_of_runs, of_run as charts_of_run};
use image::RgbImage;
use metrics::MetricsFile;
pub use metrics::read as read_metrics;
pub use page::STYLE;
use samples::Samples;
pub use samples::{FOLDER as SAMPLES, SampleFile, find_samples};
use tensorboard::{Events, now};

use crate::error::{Error, Result};
use crate::events::{Best, Ending, Event, Metrics};
use crate::weights::write_atomically;

/// After the run's name, in those of its files.
pub const PAGE: &str = ".html";
pub const METRICS: &str = ".metrics.jsonl";

/// After a mere step, the page waits this long, and this many times what its last writing took.
const LEAST_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_FACTOR: u32 = 200;
/// After samples, a warning or a new best, it waits only this many times that.
const NEWS_PAUSE_FACTOR: u32 = 20;

/// What is known of a run before its first step.
pub struct About {
    pub folder: PathBuf,
    pub name: String,
    pub steps: usize,
    /// By the run that this one resumes.
    pub steps_done: usize,
    /// Labels with their values.
    pub overview: Vec<(&'static str, String)>,
    /// Width, height and images.
    pub buckets: Vec<(usize, usize, usize)>,
    pub prompts: Vec<Prompt>,
    /// The options that may be shared, as TOML.
    pub config: String,
    /// The run's paths that have no separator.
    pub bare_paths: Vec<String>,
    pub warnings: Vec<String>,
    /// The folder for this run's event file.
    pub events: Option<PathBuf>,
}

pub struct Prompt {
    pub text: String,
    pub seed: u64,
    /// It is shown beside the prompt's samples.
    pub control: Option<RgbImage>,
}

/// Once it has started, it goes on after any failure that `hear` returns.
pub struct Report {
    about: About,
    metrics_file: MetricsFile,
    history: Vec<Metrics>,
    samples: Samples,
    /// The failure that ended them, if one did.
    events: Result<Option<Events>>,
    best: Option<Best>,
    ending: Option<Ending>,
    has_news: bool,
    /// When the page was last written, and how long that took.
    written: (Instant, Duration),
}

impl Report {
    /// A resumed run gets its earlier steps and samples back from the disk.
    pub fn start(about: About) -> Self {
        let path = about.folder.join(format!("{}{METRICS}", about.name));
        let (metrics_file, history) = MetricsFile::open(path, about.steps_done);
        let samples = Samples::find(&about);
        let events = about.events.as_ref().map(|folder| {
            let images = samples.files().filter_map(|(step, prompt, path)| Some((step, prompt, fs::read(path).ok()?)));
            Events::start(folder, about.steps_done, &history, images)
        });
        let events = events.transpose();
        let written = (Instant::now(), Duration::ZERO);
        let mut report =
            Self { about, metrics_file, history, samples, events, best: None, ending: None, has_news: false, written };
        let _ = report.write_page();
        report
    }

    pub fn page(&self) -> PathBuf {
        self.about.folder.join(format!("{}{PAGE}", self.about.name))
    }

    /// Why TensorBoard gets no events, if it was meant to.
    pub fn events_failure(&self) -> Option<String> {
        self.events.as_ref().err().map(Error::to_string)
    }

    pub fn has_sample(&self, step: usize, prompt: usize) -> bool {
        self.samples.has(step, prompt)
    }

    pub fn last_loss(&self) -> Option<f64> {
        self.history.last().map(|metrics| metrics.loss)
    }

    /// Where the sample for the prompt at that place in `About::prompts` belongs.
    pub fn sample_path(&self, step: usize, prompt: usize) -> PathBuf {
        self.samples.path(step, prompt)
    }

    pub fn hear(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Step { metrics, .. } => self.add_step(metrics)?,
            Event::Sample { step, prompt, path } => self.add_sample(step, prompt, path),
            Event::Best(best) => self.set_best(best.clone()),
            Event::Warning(text) => self.warn(text),
            Event::Ended(ending) => self.end(ending.clone())?,
            _ => {}
        }
        Ok(())
    }

    fn add_step(&mut self, metrics: &Metrics) -> Result<()> {
        let appended = self.metrics_file.append(metrics);
        self.history.push(metrics.clone());
        self.log(|events| events.add_step(now(), metrics));
        self.refresh();
        appended
    }

    fn add_sample(&mut self, step: usize, prompt: usize, path: &Path) {
        self.samples.add(step, prompt);
        self.log(|events| {
            events.add_image(now(), step, prompt, fs::read(path).map_err(|cause| Error::unreadable(path, cause))?)
        });
        self.has_news = true;
        self.refresh();
    }

    /// The page shows it, like a warning, from the next step or sample on.
    fn set_best(&mut self, best: Best) {
        self.best = Some(best);
        self.has_news = true;
    }

    fn warn(&mut self, warning: &str) {
        if !self.about.warnings.iter().any(|known| known == warning) {
            self.about.warnings.push(warning.to_owned());
            self.has_news = true;
        }
    }

    /// Writes the page for the last time. An error concerns only the page or the events.
    fn end(&mut self, ending: Ending) -> Result<()> {
        self.ending = Some(ending);
        self.write_page()?;
        std::mem::replace(&mut self.events, Ok(None)).map(drop)
    }

    fn log(&mut self, write: impl FnOnce(&mut Events) -> Result<()>) {
        if let Ok(Some(events)) = &mut self.events
            && let Err(failure) = write(events)
        {
            let failure = format!("{failure} TensorBoard's curves end there.");
            self.warn(&failure);
            self.events = Err(Error::Run(failure));
        }
    }

    /// Writes the page if it is due. One that cannot be written is tried again.
    fn refresh(&mut self) {
        let (at, took) = self.written;
        let pause = if self.has_news { took * NEWS_PAUSE_FACTOR } else { LEAST_PAUSE.max(took * PAUSE_FACTOR) };
        if at.elapsed() >= pause {
            let _ = self.write_page();
        }
    }

    fn write_page(&mut self) -> Result<()> {
        // A thumbnail is made only once, so it says nothing of what the next writing costs.
        let grid = self.samples.grid(self.best.as_ref().map(|best| best.step));
        let start = Instant::now();
        let path = self.page();
        let html = page::render(self, &grid).map_err(|cause| Error::unwritable(&path, cause));
        let outcome = html.and_then(|html| write_atomically(&path, html.as_bytes()));
        self.written = (Instant::now(), start.elapsed());
        self.has_news = false;
        outcome
    }
}
