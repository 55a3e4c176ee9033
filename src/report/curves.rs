//! The charts of the page and of the web UI: what each shows of the steps, in a bounded number of points.

use std::collections::BTreeSet;

use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde::Serialize;

use super::chart::{Line, Mark, Plot, Point, Scale};
use super::metrics::{series, validation_losses};
use super::words::{count, number};
use crate::events::{Best, Metrics};

/// A long line is cut into this many stretches.
const STRETCHES: usize = 300;
const MOST_MARKS: usize = 40;
const MOST_RANKS: usize = 16;
/// As many as shared.css has.
const COLOURS: usize = 6;

#[derive(Serialize)]
struct Chart {
    title: &'static str,
    latest: String,
    is_large: bool,
    plot: Plot,
}

/// The template escapes all that it is given.
fn render(charts: impl IntoIterator<Item = Option<Chart>>) -> Result<String, minijinja::Error> {
    let charts = Serde(Vec::from_iter(charts.into_iter().flatten()));
    Environment::new().render_named_str("charts.html", include_str!("charts.html"), context! { charts })
}

/// All of a run's charts, as HTML.
pub fn of_run(history: &[Metrics], best: Option<&Best>) -> Result<String, minijinja::Error> {
    render([
        loss(history),
        validation(history, best),
        learning_rate(history),
        gradient_norm(history),
        loss_scale(history),
    ])
}

/// What a comparison shows of one run: its loss, validation loss and learning rate.
pub struct Curves {
    name: String,
    lines: [Vec<Point>; 3],
}

impl Curves {
    pub fn new(name: String, history: &[Metrics]) -> Self {
        let loss = smoothed(&series(history, |metrics| Some(metrics.loss)), weighted_mean);
        let lr = extremes(&series(history, |metrics| Some(metrics.lr)));
        Self { name, lines: [loss, extremes(&validation_losses(history)), lr] }
    }
}

/// Charts with a line for each run, as HTML.
pub fn compared(runs: &[Curves]) -> Result<String, minijinja::Error> {
    let kinds = [("Loss", Scale::Close), ("Validation loss", Scale::Close), ("Learning rate", Scale::FromZero)];
    render(kinds.into_iter().enumerate().map(|(kind, (title, scale))| {
        let of_run = |(index, run): (usize, &Curves)| line(&one_of_many(index), &run.name, run.lines[kind].clone());
        let lines = Vec::from_iter(runs.iter().enumerate().map(of_run));
        let last_step = lines.iter().filter_map(|line| Some(line.points.last()?.0)).max()?;
        let plot = Plot::new(last_step, scale, lines, Vec::new())?;
        Some(Chart { title, latest: String::new(), is_large: matches!(scale, Scale::Close), plot })
    }))
}

/// The class of the line at that place among several.
fn one_of_many(index: usize) -> String {
    format!("rank colour{} round{}", index % COLOURS, index / COLOURS)
}

fn line(class: &str, label: &str, points: Vec<Point>) -> Line {
    Line { class: class.into(), label: label.into(), points }
}

fn plot(history: &[Metrics], scale: Scale, lines: Vec<Line>, marks: Vec<Mark>) -> Option<Plot> {
    Plot::new(history.last()?.step, scale, lines, marks)
}

fn loss(history: &[Metrics]) -> Option<Chart> {
    let losses = series(history, |metrics| Some(metrics.loss));
    let mean = smoothed(&losses, weighted_mean);
    let latest = number(mean.last()?.1);
    let mut lines = vec![line("main", "", mean)];
    if reach(&losses) > 0 {
        let edge = |share| smoothed(&smoothed(&losses, |near, _| quantile(near, share)), weighted_mean);
        let outline = edge(0.75).into_iter().chain(edge(0.25).into_iter().rev());
        lines[0].label = "running mean".into();
        lines.insert(0, line("band", "middle half of the steps", outline.collect()));
    }
    Some(Chart { title: "Loss", latest, is_large: true, plot: plot(history, Scale::Close, lines, Vec::new())? })
}

fn validation(history: &[Metrics], best: Option<&Best>) -> Option<Chart> {
    let losses = validation_losses(history);
    let measured = || history.iter().filter_map(|metrics| metrics.validation.as_ref());
    let ranks: BTreeSet<_> = measured().flat_map(|validation| validation.by_rank.keys().copied()).collect();
    let at_rank = |rank| series(history, |metrics| metrics.validation.as_ref()?.by_rank.get(&rank).copied());
    // The rank whose loss is the run's own gets the main line.
    let (main, cuts): (Vec<_>, Vec<_>) =
        evenly(&Vec::from_iter(ranks), MOST_RANKS).into_iter().partition(|&rank| at_rank(rank) == losses);
    let cut =
        |(index, &rank): (usize, &usize)| line(&one_of_many(index), &format!("rank {rank}"), extremes(&at_rank(rank)));
    let mut lines: Vec<_> = cuts.iter().enumerate().map(cut).collect();
    let label = match main.last() {
        Some(rank) => format!("rank {rank}"),
        None if cuts.is_empty() => String::new(),
        None => "overall".into(),
    };
    lines.push(line("main", &label, extremes(&losses)));

    let mark =
        |class, point: Point| Mark { class, point, text: format!("Step {}: {}", count(point.0), number(point.1)) };
    let mut marks: Vec<_> =
        losses.iter().filter(|_| losses.len() <= MOST_MARKS).map(|&point| mark("dot", point)).collect();
    let best = best.filter(|best| losses.iter().any(|&(step, _)| step == best.step));
    marks.extend(best.map(|best| mark("best", (best.step, best.loss))));
    let latest = number(losses.last()?.1);
    let plot = plot(history, Scale::Close, lines, marks)?;
    Some(Chart { title: "Validation loss", latest, is_large: true, plot })
}

fn learning_rate(history: &[Metrics]) -> Option<Chart> {
    let lrs = series(history, |metrics| Some(metrics.lr));
    let plot = plot(history, Scale::FromZero, vec![line("main", "", extremes(&lrs))], Vec::new())?;
    Some(Chart { title: "Learning rate", latest: number(lrs.last()?.1), is_large: false, plot })
}

fn gradient_norm(history: &[Metrics]) -> Option<Chart> {
    let norms = series(history, |metrics| Some(metrics.grad_norm));
    let each = extremes(&norms);
    let mean = smoothed(&norms, weighted_mean);
    let latest = number(mean.last()?.1);
    let usual = quantile(&norms, 0.5);
    let has_spikes = each.iter().any(|&(_, norm)| norm > 20.0 * usual);
    let scale = if has_spikes { Scale::Powers(10.0) } else { Scale::FromZero };
    let plot = plot(history, scale, vec![line("raw", "", each), line("main", "", mean)], Vec::new())?;
    Some(Chart { title: "Gradient norm", latest, is_large: false, plot })
}

/// Only a run in fp16 has one.
fn loss_scale(history: &[Metrics]) -> Option<Chart> {
    history.iter().find(|metrics| metrics.loss_scale != 1.0)?;
    let scales = series(history, |metrics| Some(metrics.loss_scale.into()));
    let skipped = series(history, |metrics| metrics.skipped.then_some(metrics.loss_scale.into()));
    let mark = |point: Point| Mark { class: "skipped", point, text: format!("Step {} was skipped", count(point.0)) };
    let marks = evenly(&skipped, MOST_MARKS).into_iter().map(mark).collect();
    let plot = plot(history, Scale::Powers(2.0), vec![line("main", "", extremes(&scales))], marks)?;
    Some(Chart { title: "Loss scale", latest: count(scales.last()?.1 as usize), is_large: false, plot })
}

/// At most `most` of the items, with the first and the last.
fn evenly<T: Copy>(items: &[T], most: usize) -> Vec<T> {
    let count = items.len().min(most);
    (0..count).map(|index| items[index * (items.len() - 1) / (count - 1).max(1)]).collect()
}

/// The lowest and the highest of each stretch, so that no spike is lost, and both ends.
fn extremes(points: &[Point]) -> Vec<Point> {
    let by_value = |a: &&Point, b: &&Point| a.1.total_cmp(&b.1);
    let stretches = points.chunks(points.len().div_ceil(STRETCHES).max(1));
    let kept = stretches.flat_map(|stretch| [stretch.iter().min_by(by_value), stretch.iter().max_by(by_value)]);
    let mut kept: Vec<_> = kept.chain([points.first(), points.last()]).flatten().copied().collect();
    kept.sort_by_key(|point| point.0);
    kept.dedup();
    kept
}

/// How many points on each side have a say in a smoothed one.
fn reach(points: &[Point]) -> usize {
    points.len() / 20
}

/// `summary` gets the points near one, and that one's place among them.
fn smoothed(points: &[Point], summary: impl Fn(&[Point], usize) -> f64) -> Vec<Point> {
    let reach = reach(points);
    let count = points.len().min(STRETCHES / 2);
    let smooth = |index: usize| {
        // A loss falls fastest at the start, where a wide window would hide that.
        let reach = reach.min(index.max(reach / 4));
        let start = index.saturating_sub(reach);
        (points[index].0, summary(&points[start..points.len().min(index + reach + 1)], index - start))
    };
    evenly(&Vec::from_iter(0..points.len()), count).into_iter().map(smooth).collect()
}

fn weighted_mean(near: &[Point], middle: usize) -> f64 {
    let width = (middle + 1).max(near.len() - middle);
    let weights = || (0..near.len()).map(|index| (width - index.abs_diff(middle)) as f64);
    near.iter().zip(weights()).map(|(point, weight)| point.1 * weight).sum::<f64>() / weights().sum::<f64>()
}

fn quantile(points: &[Point], share: f64) -> f64 {
    let mut values: Vec<_> = evenly(points, 1000).into_iter().map(|point| point.1).collect();
    let place = ((values.len() - 1) as f64 * share).round() as usize;
    *values.select_nth_unstable_by(place, f64::total_cmp).1
}
