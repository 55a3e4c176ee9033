//! Learning-rate schedules, with the values of kohya's.

use std::f64::consts::PI;

use crate::config::{SchedulePlan, Scheduler};

/// What the learning rates are multiplied by, after `done` of `total` steps.
pub fn lr_factor(plan: &SchedulePlan, done: usize, total: usize) -> f64 {
    let warmup = plan.warmup.steps(total);
    let floor = plan.floor;
    let above_floor = |share: f64| floor + (1.0 - floor) * share;
    if done < warmup {
        let risen = done as f64 / warmup as f64;
        return if plan.scheduler == Scheduler::WarmupStableDecay { above_floor(risen) } else { risen };
    }
    let progress = (done - warmup) as f64 / total.saturating_sub(warmup).max(1) as f64;
    let cosine = |half_turns: f64| (1.0 + (PI * half_turns).cos()) / 2.0;
    above_floor(match plan.scheduler {
        Scheduler::Constant | Scheduler::ConstantWithWarmup => 1.0,
        Scheduler::Linear => 1.0 - progress,
        Scheduler::Cosine => cosine(progress),
        Scheduler::CosineWithRestarts => cosine((plan.cycles * progress).fract()),
        Scheduler::CosineWithMinimum => cosine(plan.cycles * progress),
        Scheduler::Polynomial => (1.0 - progress).powf(plan.power),
        Scheduler::WarmupStableDecay => {
            let decay = plan.decay.steps(total);
            cosine(plan.cycles * (done + decay).saturating_sub(total) as f64 / decay.max(1) as f64)
        }
        Scheduler::InverseRoot => {
            let timescale = plan.timescale.unwrap_or(if warmup > 0 { warmup } else { 10_000 });
            (timescale as f64 / (done - warmup + timescale) as f64).sqrt()
        }
        // Chen et al., arXiv 2107.04197.
        Scheduler::Rex => (1.0 - progress) / (1.0 - progress / 2.0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{kohya_cases, options};

    fn factors(toml: &str, steps: usize) -> Vec<f64> {
        let plan = options(toml).schedule(false, &mut Default::default());
        (0..steps).map(|done| lr_factor(&plan, done, steps)).collect()
    }

    #[test]
    fn schedules_give_kohyas_learning_rates() {
        for (toml, case) in kohya_cases("schedules") {
            let expected: Vec<f64> = serde_json::from_value(case["factors"].clone()).unwrap();
            let actual = factors(&toml, expected.len());
            assert!(
                actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-7),
                "{toml}\n{actual:?}\n{expected:?}"
            );
        }
    }

    #[test]
    fn rex_follows_its_paper() {
        assert_eq!(
            factors("lr_scheduler = 'rex'\nlr_warmup_steps = 2", 6),
            [0.0, 0.5, 1.0, 0.75 / 0.875, 0.5 / 0.75, 0.25 / 0.625]
        );
    }
}
