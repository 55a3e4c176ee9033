//! LyCORIS's `train_norm`: a vector that is added to a norm's gain, and one for its bias.

use super::factor::{Factor, Start};
use super::{Kind, Shapes};
use crate::nn::Site;
use crate::ops::{Tape, Var};

const ENDINGS: [&str; 2] = ["w_norm", "b_norm"];

pub struct Norm {
    width: usize,
    vectors: usize,
}

impl Norm {
    pub fn new(site: &Site) -> Self {
        Self { width: site.outputs, vectors: site.inputs }
    }

    pub fn recognise(site: &Site, shapes: Shapes) -> Option<Self> {
        shapes(ENDINGS[0])?;
        let vectors = ENDINGS.iter().filter(|ending| shapes(ending).is_some()).count();
        Some(Self { width: site.outputs, vectors: vectors.min(site.inputs) })
    }
}

impl Kind for Norm {
    fn factors(&self) -> Vec<Factor> {
        ENDINGS[..self.vectors].iter().map(|ending| Factor::vector(ending, vec![self.width], Start::Zero)).collect()
    }

    /// That of the gain.
    fn change(&self, _: &Tape, factors: &[Var]) -> Var {
        factors[0].clone()
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn numbers(&self, _alpha: f32) -> Vec<(&'static str, f32)> {
        Vec::new()
    }
}
