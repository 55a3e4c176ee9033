//! Lays lines out in a plot of 100 by 100, with round ticks. The page stretches it to any size.

use serde::Serialize;

use super::words::{count, short_exponent};

/// A step and a value.
pub type Point = (usize, f64);

#[derive(Clone, Copy)]
pub enum Scale {
    /// Just the range of the values.
    Close,
    FromZero,
    /// Logarithmic, with ticks at the powers of this.
    Powers(f64),
}

pub struct Line {
    /// Its look, in shared.css.
    pub class: String,
    /// For the legend, which leaves out a line without one.
    pub label: String,
    pub points: Vec<Point>,
}

/// A dot, and what it says under the pointer.
pub struct Mark {
    pub class: &'static str,
    pub point: Point,
    pub text: String,
}

#[derive(Serialize)]
pub struct Plot {
    /// Places with their labels.
    x_ticks: Vec<(String, String)>,
    y_ticks: Vec<(String, String)>,
    /// Class, label and SVG path.
    lines: Vec<(String, String, String)>,
    /// Class, x, y and text.
    marks: Vec<(&'static str, String, String, String)>,
}

impl Plot {
    /// `None` where there is nothing to draw.
    pub fn new(last_step: usize, scale: Scale, mut lines: Vec<Line>, marks: Vec<Mark>) -> Option<Self> {
        lines.iter_mut().for_each(|line| line.points.retain(|&(_, value)| scale.apply(value).is_finite()));
        let values = || lines.iter().flat_map(|line| &line.points).map(|&(_, value)| scale.apply(value));
        let ticks = scale.ticks(values().reduce(f64::min)?, values().reduce(f64::max)?);
        let bottom = ticks.first()?.0;
        let top = ticks.last()?.0;
        let x = |step: usize| format!("{:.2}", 100.0 * step as f64 / last_step.max(1) as f64);
        let y = |applied: f64| format!("{:.2}", (100.0 * (top - applied) / (top - bottom)).clamp(0.0, 100.0));

        let line = |Line { class, label, points }| {
            let corners = points.iter().map(|&(step, value)| format!("{},{}", x(step), y(scale.apply(value))));
            // The stroke of no length gives a lone point its dot.
            let path = format!("M{}h0", corners.collect::<Vec<_>>().join(" "));
            (!points.is_empty()).then_some((class, label, path))
        };
        let mark = |Mark { class, point, text }| (class, x(point.0), y(scale.apply(point.1)), text);
        let steps = (0..=last_step).step_by(round_interval(last_step as f64 / 5.0).max(1.0) as usize);
        Some(Self {
            x_ticks: steps.map(|step| (x(step), step_label(step))).collect(),
            y_ticks: ticks.into_iter().map(|(place, label)| (y(place), label)).collect(),
            lines: lines.into_iter().filter_map(line).collect(),
            marks: marks.into_iter().map(mark).collect(),
        })
    }
}

impl Scale {
    fn apply(self, value: f64) -> f64 {
        if let Self::Powers(base) = self { value.log2() / base.log2() } else { value }
    }

    /// Two or more, from below `low` to above `high`. All places have been through `apply`.
    fn ticks(self, low: f64, high: f64) -> Vec<(f64, String)> {
        let low = if matches!(self, Self::FromZero) { low.min(0.0) } else { low };
        let interval = match self {
            Self::Powers(_) => ((high - low) / 5.0).ceil().max(1.0),
            _ if low == 0.0 && high == 0.0 => 1.0,
            _ => round_interval((high - low).max(high.abs() * 1e-3) / 5.0),
        };
        // Rounding must not add a tick to a value that lies on one.
        let first = (low / interval + 1e-6).floor() as i64;
        let last = (high / interval - 1e-6).ceil() as i64;
        // A level line runs through the middle.
        let (first, last) = if last > first { (first, last) } else { (first - i64::from(first != 0), first + 1) };
        let label = |place: f64| match self {
            Self::Powers(base) if (0.0..1e6_f64.log(base)).contains(&place) => count(base.powf(place).round() as usize),
            Self::Powers(base) if base.powf(place) > 1e-4 && place < 0.0 => {
                format!("{:.*}", -place as usize, base.powf(place))
            }
            Self::Powers(base) => short_exponent(base.powf(place), 1),
            _ if place == 0.0 => "0".into(),
            _ if !(1e-2..1e6).contains(&high.abs()) => short_exponent(place, 4),
            _ => format!("{place:.*}", (-(interval.log10() + 1e-6).floor()).max(0.0) as usize),
        };
        (first..=last).map(|index| index as f64 * interval).map(|place| (place, label(place))).collect()
    }
}

/// The least of 1, 2 and 5 times a power of ten that is no less than `rough`.
fn round_interval(rough: f64) -> f64 {
    let power = 10_f64.powf(rough.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power).find(|&round| round >= rough).unwrap_or(10.0 * power)
}

fn step_label(step: usize) -> String {
    if step > 0 && step.is_multiple_of(1000) { format!("{}k", step / 1000) } else { count(step) }
}
