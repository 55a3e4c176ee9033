//! How the learning rate changes over a run.

use crate::config::arguments::Arguments;
use crate::config::options::{Options, Scheduler, Stretch};
use crate::error::Problems;

#[derive(Clone, Copy)]
pub struct SchedulePlan {
    pub scheduler: Scheduler,
    pub warmup: Stretch,
    pub decay: Stretch,
    pub cycles: f64,
    pub power: f64,
    pub timescale: Option<usize>,
    /// The share of the learning rate at which it ends.
    pub floor: f64,
}

impl Options {
    pub fn schedule(&self, has_own: bool, problems: &mut Problems) -> SchedulePlan {
        let mut scheduler = self.schedule.lr_scheduler;
        let mut warmup = self.schedule.lr_warmup_steps;
        let mut arguments = Arguments::new("lr_scheduler_args", &self.schedule.lr_scheduler_args, problems);
        let mut share_of_lr = |name| arguments.take::<f64>(name).map(|lr| lr / self.optimizer.learning_rate);
        let floor = match scheduler {
            Scheduler::Polynomial => share_of_lr("lr_end").unwrap_or(1e-7 / self.optimizer.learning_rate),
            Scheduler::CosineWithMinimum | Scheduler::Rex => {
                share_of_lr("min_lr").unwrap_or(self.schedule.lr_scheduler_min_lr_ratio)
            }
            Scheduler::WarmupStableDecay => self.schedule.lr_scheduler_min_lr_ratio,
            _ => 0.0,
        };
        arguments.finish(scheduler, &[]);
        if !(0.0..=1.0).contains(&floor) {
            problems.add(format!(
                "The {scheduler} schedule would end above learning_rate. Raise that, or lower its final learning rate."
            ));
        }
        if has_own && (warmup.0 > 0.0 || scheduler != Scheduler::Constant) {
            problems.warn(
                "This optimizer sets its own course, so lr_scheduler and lr_warmup_steps do nothing, as in kohya.",
            );
            scheduler = Scheduler::Constant;
            warmup = Stretch(0.0);
        }
        let cycles = self.schedule.lr_scheduler_num_cycles.map_or(1.0, |cycles| cycles.0 as f64);
        let timescale = self.schedule.lr_scheduler_timescale.map(|steps| steps.0);
        SchedulePlan {
            scheduler,
            warmup,
            decay: self.schedule.lr_decay_steps,
            cycles,
            power: self.schedule.lr_scheduler_power,
            timescale,
            floor,
        }
    }
}
