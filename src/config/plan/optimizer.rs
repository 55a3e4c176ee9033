//! The optimizer and its arguments.

use crate::config::arguments::Arguments;
use crate::config::options::{OptimizerKind, Options};
use crate::error::Problems;

#[derive(Clone)]
pub struct OptimizerPlan {
    pub kind: OptimizerKind,
    pub betas: (f64, f64),
    pub epsilon: f64,
    pub weight_decay: f64,
    pub max_grad_norm: Option<f64>,
}

impl Options {
    pub(super) fn optimizer(&self, problems: &mut Problems) -> OptimizerPlan {
        let mut arguments = Arguments::new("optimizer_args", &self.optimizer_args, problems);
        let betas = arguments.take::<Vec<f64>>("betas").unwrap_or(vec![0.9, 0.999]);
        let (epsilon, weight_decay) =
            (arguments.take("eps").unwrap_or(1e-8), arguments.take("weight_decay").unwrap_or(0.01));
        arguments.finish(self.optimizer_type, &["amsgrad", "maximize"]);
        let betas = match betas[..] {
            [first, second] if first < 1.0 && second < 1.0 => (first, second),
            _ => {
                problems.add("In optimizer_args, betas must be two numbers under 1, such as betas=0.9,0.999.");
                (0.0, 0.0)
            }
        };
        if !(epsilon as f32).is_normal() {
            problems.add("In optimizer_args, eps must be above 0, such as eps=1e-8.");
        }
        let max_grad_norm = (self.max_grad_norm > 0.0).then_some(self.max_grad_norm);
        OptimizerPlan { kind: self.optimizer_type, betas, epsilon, weight_decay, max_grad_norm }
    }
}
