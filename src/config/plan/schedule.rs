//! How the rate changes over a run.

use crate::config::arguments::Arguments;
use crate::config::options::Options;
use crate::config::setting::{Setting, choices, number};
use crate::error::Problems;

choices!(Scheduler {
    Constant = "constant" | "adafactor",
    ConstantWithWarmup = "constant_with_warmup",
    Linear = "linear",
    Cosine = "cosine",
    CosineWithRestarts = "cosine_with_restarts",
    CosineWithMinimum = "cosine_with_min_lr",
    Polynomial = "polynomial",
    WarmupStableDecay = "warmup_stable_decay",
    InverseRoot = "inverse_sqrt",
    Rex = "rex",
});

/// Steps or, under 1, a share of the run.
#[derive(Clone, Copy, Debug)]
pub struct Stretch(pub f64);

impl Stretch {
    pub fn steps(self, total: usize) -> usize {
        (if self.0 < 1.0 { self.0 * total as f64 } else { self.0 }) as usize
    }
}

impl Setting for Stretch {
    fn expected() -> String {
        "a number of steps, or a share of the run such as 0.1 or 10%".into()
    }

    fn read(value: &toml::Value) -> Option<Self> {
        let share = value.as_str().and_then(|text| Some(number(&text.trim().strip_suffix('%')?.into())? / 100.0));
        let whole_or_share = |number: &f64| *number < 1.0 || number.fract() == 0.0;
        share.filter(|share| (0.0..1.0).contains(share)).or(f64::read(value).filter(whole_or_share)).map(Self)
    }

    fn write(&self) -> Option<toml::Value> {
        if self.0.fract() == 0.0 { (self.0 as u64).write() } else { self.0.write() }
    }
}

#[derive(Clone, Copy)]
pub struct SchedulePlan {
    pub scheduler: Scheduler,
    pub warmup: Stretch,
    pub decay: Stretch,
    pub cycles: f64,
    pub power: f64,
    pub timescale: Option<usize>,
    /// The share of the rate at which it ends.
    pub floor: f64,
}

impl Options {
    pub fn schedule(&self, has_own: bool, problems: &mut Problems) -> SchedulePlan {
        let (mut scheduler, mut warmup) = (self.lr_scheduler, self.lr_warmup_steps);
        let mut arguments = Arguments::new("lr_scheduler_args", &self.lr_scheduler_args, problems);
        let mut share_of_rate = |name| arguments.take::<f64>(name).map(|rate| rate / self.learning_rate);
        let floor = match scheduler {
            Scheduler::Polynomial => share_of_rate("lr_end").unwrap_or(1e-7 / self.learning_rate),
            Scheduler::CosineWithMinimum | Scheduler::Rex => {
                share_of_rate("min_lr").unwrap_or(self.lr_scheduler_min_lr_ratio)
            }
            Scheduler::WarmupStableDecay => self.lr_scheduler_min_lr_ratio,
            _ => 0.0,
        };
        arguments.finish(scheduler, &[]);
        if !(0.0..=1.0).contains(&floor) {
            problems.add(format!(
                "The {scheduler} schedule would end above learning_rate. Raise that, or lower its final rate."
            ));
        }
        if has_own && (warmup.0 > 0.0 || scheduler != Scheduler::Constant) {
            problems.warn(
                "This optimizer sets its own course, so lr_scheduler and lr_warmup_steps do nothing, as in kohya.",
            );
            (scheduler, warmup) = (Scheduler::Constant, Stretch(0.0));
        }
        let (cycles, timescale) = (
            self.lr_scheduler_num_cycles.map_or(1.0, |cycles| cycles.0 as f64),
            self.lr_scheduler_timescale.map(|steps| steps.0),
        );
        SchedulePlan {
            scheduler,
            warmup,
            decay: self.lr_decay_steps,
            cycles,
            power: self.lr_scheduler_power,
            timescale,
            floor,
        }
    }
}
