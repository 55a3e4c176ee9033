//! Fills in `page.html`, which escapes all that it is given.

use std::time::SystemTime;

use indicatif::BinaryBytes;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::samples::Grid;
use super::words::{count, duration, number};
use super::{Report, advice, curves, privacy};
use crate::events::Ending;
use crate::paths::in_link;

/// The web UI uses it too.
pub const STYLE: &str = include_str!("shared.css");

const MOST_WARNINGS: usize = 30;
/// The speed is the mean of this many steps.
const TIMED_STEPS: usize = 50;
/// The side of the largest bucket's outline, in pixels.
const BUCKET_SIDE: usize = 56;

pub fn render(report: &Report, grid: &Grid) -> Result<String, minijinja::Error> {
    let Report { about, history, best, ending, .. } = report;
    let (state, failure) = match ending {
        None => ("training", None),
        Some(Ending::Finished) => ("finished", None),
        Some(Ending::Interrupted) => ("interrupted", None),
        Some(Ending::Failed(cause)) => ("failed", Some(privacy::shareable_start(cause, &about.bare_paths))),
    };
    let step = history.last().map_or(0, |metrics| metrics.step).max(about.steps_done);
    let best_checkpoint = best.as_ref().map(|best| {
        let file = best.file.file_name().unwrap_or_default().to_string_lossy();
        context! { step => best.step, loss => number(best.loss), link => in_link(&file), file => file.into_owned() }
    });
    let prompts = about.prompts.iter().map(|prompt| (&prompt.text, prompt.seed));
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace('T', " ").replace('Z', " UTC");
    let warnings = about.warnings.iter().filter(|warning| privacy::is_shareable(warning, &about.bare_paths));
    let warnings = Vec::from_iter(warnings.take(MOST_WARNINGS));
    let values = context! {
        style => Value::from_safe_string([STYLE, include_str!("page.css")].concat()),
        version => env!("CARGO_PKG_VERSION"),
        time,
        name => about.name.as_str(),
        state,
        failure,
        step,
        steps => about.steps.max(step),
        figures => Serde(figures(report, step)),
        best => best_checkpoint,
        advice => Serde(advice::of(history, about.steps)),
        warnings => Serde(&warnings),
        more_warnings => about.warnings.len() - warnings.len(),
        charts => Value::from_safe_string(curves::of_run(history, best.as_ref())?),
        has_steps => !history.is_empty(),
        prompts => Serde(prompts.collect::<Vec<_>>()),
        grid => Serde(grid),
        overview => Serde(&about.overview),
        buckets => buckets(&about.buckets),
        config => Serde(about.config.lines().map(key_and_rest).collect::<Vec<_>>()),
    };
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.add_filter("grouped", count);
    environment.render_named_str("page.html", include_str!("page.html"), values)
}

/// Labels with their values, for the top of the page.
fn figures(Report { about, history, ending, .. }: &Report, step: usize) -> Vec<(&'static str, String)> {
    let Some(peak_bytes) = history.iter().map(|metrics| metrics.peak_bytes).max() else { return Vec::new() };
    let recent = &history[history.len().saturating_sub(TIMED_STEPS)..];
    let pace = recent.iter().map(|metrics| metrics.seconds).sum::<f64>() / recent.len() as f64;
    let left = ending.is_none().then(|| ("Time left", duration(pace * about.steps.saturating_sub(step) as f64)));
    let spent = ("Training time", duration(history.iter().map(|metrics| metrics.seconds).sum()));
    [Some(spent), left, Some(("Per step", duration(pace))), Some(("Peak memory", BinaryBytes(peak_bytes).to_string()))]
        .into_iter()
        .flatten()
        .collect()
}

fn buckets(buckets: &[(usize, usize, usize)]) -> Vec<Value> {
    let longest = buckets.iter().map(|&(width, height, _)| width.max(height)).fold(1, usize::max);
    let bucket = |&(width, height, images): &(usize, usize, usize)| {
        let outline = [width, height].map(|side| (side * BUCKET_SIDE).div_ceil(longest));
        context! { width, height, images, outline => Serde(outline) }
    };
    buckets.iter().map(bucket).collect()
}

fn key_and_rest(line: &str) -> (&str, &str) {
    line.split_at(line.find(" = ").map_or(0, |place| place + 3))
}
