//! OFT (Qiu et al., arXiv 2306.07280) turns blocks of a layer's outputs by rotations. BOFT (Liu et al., arXiv
//! 2311.06243) does so in stages, with the outputs dealt into other blocks for each.

use std::rc::Rc;

use super::factor::{Factor, Start};
use super::lokr::split;
use super::names::ALPHA;
use super::{Kind, Shapes};
use crate::error::{Error, Result};
use crate::nn::Site;
use crate::ops::{Axis, Tape, Var, add, cayley_change, contract, split_rows};

pub const BLOCKS: &str = "oft_blocks";
const RESCALE: &str = "rescale";

pub struct Oft {
    /// A BOFT's.
    stages: Option<usize>,
    count: usize,
    side: usize,
    /// That of a factor for each output, if it has one.
    rescale_shape: Option<Vec<usize>>,
}

impl Oft {
    pub fn new(site: &Site, rank: usize, rescales: bool) -> Self {
        Self::of_side(site, split(site.outputs, Some(rank))[0], false, rescales)
    }

    /// Its blocks have an even side, and their number is a power of two.
    pub fn butterfly(site: &Site, rank: usize, rescales: bool) -> Result<Self> {
        let outputs = site.outputs;
        let fits = |&side: &usize| outputs.is_multiple_of(side) && (outputs / side).is_power_of_two();
        let mut sides = (2..=outputs).step_by(2).filter(fits);
        let least = sides.clone().next().unwrap_or(outputs);
        let side = sides.by_ref().take_while(|&side| side <= rank).last().ok_or_else(|| {
            Error::input(format!(
                "A BOFT cannot deal the {outputs} outputs of {} into blocks of at most {rank}. Raise network_dim (or conv_dim) to {least} or more.",
                site.path
            ))
        })?;
        Ok(Self::of_side(site, side, true, rescales))
    }

    pub fn recognise(site: &Site, shapes: Shapes) -> Option<Self> {
        let shape = shapes(BLOCKS)?;
        let side = *shape.last()?;
        let is_butterfly = shape.len() == 4;
        let is_dealt = side.is_multiple_of(2) && (site.outputs / side).is_power_of_two();
        let fits = site.outputs.is_multiple_of(side) && (is_dealt || !is_butterfly);
        fits.then(|| Self::of_side(site, side, is_butterfly, shapes(RESCALE).is_some()))
    }

    fn of_side(site: &Site, side: usize, is_butterfly: bool, rescales: bool) -> Self {
        let count = site.outputs / side;
        let kernel = site.kernel.into_iter().flat_map(|_| [1, 1]);
        Self {
            stages: is_butterfly.then(|| count.ilog2() as usize + 1),
            count,
            side,
            rescale_shape: rescales.then(|| [site.outputs, 1].into_iter().chain(kernel).collect()),
        }
    }

    /// What turning adds to `weight`. Each block is turned by the transpose of its rotation.
    fn turn(&self, tape: &Tape, blocks: &Var, weight: &Var) -> Var {
        let changes = cayley_change(tape, blocks, 1, self.side);
        let &Self { count, side, .. } = self;
        let columns = weight.value.columns();
        let axes = [
            Axis { size: columns, a: 0, b: 1, out: 1 },
            Axis { size: side, a: side, b: columns, out: 0 },
            Axis { size: side, a: 1, b: 0, out: columns },
            Axis { size: count, a: changes.value.columns(), b: side * columns, out: side * columns },
        ];
        contract(tape, &changes, weight, &axes, (weight.value.rows(), columns))
    }

    /// The same for one stage. A block takes its rows in turns from two runs, which lie further apart at each stage.
    fn turn_at(&self, tape: &Tape, stage: usize, changes: &Var, weight: &Var) -> Var {
        let &Self { count, side, .. } = self;
        let columns = weight.value.columns();
        let run = side / 2 * columns;
        let apart = run << stage;
        let axes = [
            Axis { size: columns, a: 0, b: 1, out: 1 },
            Axis { size: 2, a: 1, b: apart, out: 0 },
            Axis { size: side / 2, a: 2, b: columns, out: 0 },
            Axis { size: 2, a: side, b: 0, out: apart },
            Axis { size: side / 2, a: 2 * side, b: 0, out: columns },
            Axis { size: 1 << stage, a: side * side, b: run, out: run },
            Axis { size: count >> stage, a: (side * side) << stage, b: 2 * apart, out: 2 * apart },
        ];
        contract(tape, changes, weight, &axes, (weight.value.rows(), columns))
    }
}

impl Kind for Oft {
    fn factors(&self) -> Vec<Factor> {
        let shape = self.stages.into_iter().chain([self.count, self.side, self.side]).collect();
        let rescale = self.rescale_shape.clone().map(|shape| {
            let outputs = shape[0];
            Factor::vector(RESCALE, shape, Start::Given(Rc::new(move || vec![1.0; outputs])))
        });
        [Factor::new(BLOCKS, shape, 1, Start::Zero)].into_iter().chain(rescale).collect()
    }

    fn change(&self, tape: &Tape, factors: &[Var]) -> Var {
        let weight = &factors[factors.len() - 1];
        let mut turned = match self.stages {
            None if self.rescale_shape.is_none() => return self.turn(tape, &factors[0], weight),
            None => add(tape, weight, &self.turn(tape, &factors[0], weight), 1.0),
            Some(stages) => {
                let changes = cayley_change(tape, &factors[0], self.count, self.side);
                let each = split_rows(tape, &changes, &vec![1; stages]);
                each.iter().enumerate().fold(weight.clone(), |weight, (stage, changes)| {
                    add(tape, &weight, &self.turn_at(tape, stage, changes, &weight), 1.0)
                })
            }
        };
        if self.rescale_shape.is_some() {
            turned = super::ia3::scale_outputs(tape, &turned, &factors[1]);
        }
        add(tape, &turned, weight, -1.0)
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn reads_weight(&self) -> bool {
        true
    }

    /// Its alpha is a limit, which programs read differently. To all of them 0 is none.
    fn numbers(&self, _alpha: f32) -> Vec<(&'static str, f32)> {
        vec![(ALPHA, 0.0)]
    }

    /// As in LyCORIS and kohya, the norm of `B - B'` is at most alpha for each output.
    fn apply_alpha(&self, factors: &mut [Factor], alpha: f32) {
        if alpha <= 0.0 {
            return;
        }
        let side = self.side;
        let limit = f64::from(alpha) * (self.count * side) as f64;
        let saved = factors[0].clone();
        factors[0].start = Start::Given(Rc::new(move || {
            let values = saved.given();
            let skew =
                |block: &[f32], index: usize| f64::from(block[index] - block[index % side * side + index / side]);
            let of_block = |block: &[f32]| (0..block.len()).map(|index| skew(block, index).powi(2)).sum::<f64>();
            let norm = values.chunks(side * side).map(of_block).sum::<f64>().sqrt();
            let scale = (limit / norm).min(1.0) as f32;
            values.into_iter().map(|value| value * scale).collect()
        }));
    }
}
