//! What the curves say, in plain words. A diffusion loss swings widely with the timestep that is drawn,
//! so a trend counts only where it stands out of that noise.

use serde::Serialize;

use super::metrics::validation_losses;
use super::words::{count, number};
use crate::events::Metrics;

/// The loss scale has settled by this step. After it, it is usual to skip one step in 2000.
const SETTLING_STEPS: usize = 100;
/// No trend of the training loss is judged on fewer steps.
const LEAST_STEPS: usize = 200;
/// A change of the training loss, and of the validation loss, that matters.
const LARGE_CHANGE: f64 = 0.1;
const VALIDATION_CHANGE: f64 = 0.005;

#[derive(Debug, Serialize)]
pub struct Advice {
    pub title: &'static str,
    pub text: String,
    /// Else it is only good to know.
    pub is_warning: bool,
}

/// `steps` is the length of the whole run.
pub fn of(history: &[Metrics], steps: usize) -> Vec<Advice> {
    let validation = validation_losses(history);
    let all = [validation_rising(&validation), training_trend(history, steps, &validation), skipped(history, steps)];
    all.into_iter().flatten().collect()
}

fn warning(title: &'static str, text: String) -> Option<Advice> {
    Some(Advice { title, text, is_warning: true })
}

fn skipped(history: &[Metrics], steps: usize) -> Option<Advice> {
    let skipped: Vec<_> = history.iter().filter(|metrics| metrics.skipped).map(|metrics| metrics.step).collect();
    let is_burst = |five: &&[usize]| five[0] > SETTLING_STEPS && five[4] - five[0] < 200;
    let (meaning, is_warning) = match skipped.windows(5).rfind(is_burst) {
        _ if skipped.is_empty() => return None,
        Some(five) => {
            let near = count(five[4]);
            (
                format!("Several came together near step {near}, so the gradients are growing. Lower learning_rate."),
                true,
            )
        }
        None if skipped.len() * 20 > steps => {
            ("That is much of so short a run. Lower initial_loss_scale, or train for longer.".into(), true)
        }
        None => ("A few are usual while the loss scale settles.".into(), false),
    };
    let skipped = count(skipped.len());
    let done = count(history.len());
    let text = format!("{skipped} of {done} steps overflowed fp16 and changed nothing. {meaning}");
    Some(Advice { title: "Steps were skipped", text, is_warning })
}

/// The mean loss, and the variance of that mean.
fn mean_loss(steps: &[Metrics]) -> (f64, f64) {
    let count = steps.len() as f64;
    let mean = steps.iter().map(|metrics| metrics.loss).sum::<f64>() / count;
    (mean, steps.iter().map(|metrics| (metrics.loss - mean).powi(2)).sum::<f64>() / (count - 1.0) / count)
}

/// Compares the first quarter of the steps so far with the last.
fn training_trend(history: &[Metrics], steps: usize, validation: &[(usize, f64)]) -> Option<Advice> {
    if history.len() < LEAST_STEPS.max(steps / 4) {
        return None;
    }
    let quarter = history.len() / 4;
    let early = mean_loss(&history[..quarter]);
    let late = mean_loss(&history[history.len() - quarter..]);
    let fall = early.0 - late.0;
    let error = (early.1 + late.1).sqrt();
    let large = LARGE_CHANGE * early.0;
    let quarter = count(quarter);
    let early = number(early.0);
    let late = number(late.0);
    let means = format!("Its mean was {early} over the first {quarter} steps, and {late} over the last {quarter}.");
    // The validation loss has no such noise, so it has the last word.
    let has_learned = validation.iter().any(|(_, loss)| *loss < validation[0].1 * (1.0 - VALIDATION_CHANGE));
    if -fall > large.max(4.0 * error) {
        warning("The loss is rising", format!("{means} Lower learning_rate."))
    } else if fall <= 2.0 * error && fall + 3.0 * error < large && !has_learned {
        let fix = "If the samples do not change either, raise learning_rate, and check the captions.";
        warning("The loss is flat", format!("{means} {fix}"))
    } else {
        None
    }
}

/// Compares the last two measures with the lowest two in a row.
fn validation_rising(losses: &[(usize, f64)]) -> Option<Advice> {
    let &[_, .., before, last] = losses else { return None };
    let pair = |first: f64, second: f64| (first + second) / 2.0;
    let floor = losses.windows(2).map(|two| pair(two[0].1, two[1].1)).fold(f64::INFINITY, f64::min);
    let &(step, lowest) = losses.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let mut bends: Vec<_> = losses.windows(3).map(|three| (three[0].1 - 2.0 * three[1].1 + three[2].1).abs()).collect();
    bends.sort_by(f64::total_cmp);
    // The median second difference of normal noise is 1.65 of its deviations, and that of a trend is small.
    let jitter = bends[(bends.len() - 1) / 2] / 1.65;
    let least = VALIDATION_CHANGE * floor;
    if before.1.min(last.1) - lowest <= least || pair(before.1, last.1) - floor <= least.max(3.0 * jitter) {
        return None;
    }
    let lowest = number(lowest);
    let step = count(step);
    let last = number(last.1);
    let text = format!(
        "It was lowest at step {step}, with {lowest}, and has since risen to {last}. The adapter is learning its \
         images by heart. Keep the best checkpoint; next time train for fewer steps, or add images."
    );
    warning("The validation loss is rising", text)
}
