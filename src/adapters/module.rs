//! One layer's adapter on a device, with its dropout.

use std::ops::Range;
use std::rc::Rc;

use rand::Rng;

use super::design::{AdapterFile, Design};
use super::factor::Start;
use super::ia3::scale_outputs;
use crate::config::Dropout;
use crate::device::{DType, Device};
use crate::nn::{Adapter, Adapters, Changes, Choices, Dropping};
use crate::ops::{self, LowRank, Tape, Var};
use crate::precision::{Parameter, Parameters};
use crate::random::{Key, Purpose};

#[derive(Clone)]
pub struct Module {
    pub design: Rc<Design>,
    pub factors: Vec<Parameter>,
    pub strength: f32,
    pub dropout: Dropout,
    /// A DyLoRA's rank applies only to the modules that train.
    pub(super) trains: bool,
}

/// The components that a module of `own` rank uses when a DyLoRA uses `used` of `whole`.
pub fn components(own: usize, (used, whole): (usize, usize)) -> usize {
    (own * used).div_ceil(whole)
}

/// Draws what module `number` multiplies each of `count` things by, so that their mean stays 1. `None` keeps all.
///
/// The things are divided among the samples. Those of the samples on earlier replicas are passed over.
pub fn sample_kept(number: usize, choices: Choices, purpose: Purpose, chance: f64, count: usize) -> Option<Vec<f32>> {
    let Dropping { key, before, samples } = choices.dropout.filter(|_| chance > 0.0)?;
    let mut generator = key.generator(purpose);
    generator.set_stream(number as u64);
    // A draw takes two words.
    generator.set_word_pos(2 * (count / samples * before) as u128);
    Some((0..count).map(|_| if generator.random_bool(chance) { 0.0 } else { (1.0 - chance).recip() as f32 }).collect())
}

/// For things that the whole batch shares.
fn as_one_sample(choices: Choices) -> Choices {
    Choices { dropout: choices.dropout.map(|own| Dropping { before: 0, samples: 1, ..own }), ..choices }
}

impl Module {
    /// With a `seed` they will train.
    pub fn place(
        device: &Device,
        mut designs: Vec<Design>,
        seed: Option<u64>,
        dropout: Dropout,
    ) -> (Parameters, Vec<Self>) {
        let trainables = designs.iter().map(|design| {
            let factors = design.factors.iter().enumerate();
            factors.map(|(index, factor)| factor.trainable(Key::new(seed.unwrap_or(0), design.number, index))).collect()
        });
        let (parameters, placed) = Parameters::place(device, trainables.collect(), seed.is_some());
        // A start may map the file that the run will replace, and Windows replaces none that is mapped.
        designs.iter_mut().flat_map(|design| &mut design.factors).for_each(|factor| factor.start = Start::Zero);
        let modules = designs.into_iter().zip(placed).map(|(design, factors)| Self {
            design: Rc::new(design),
            factors,
            strength: 1.0,
            trains: seed.is_some(),
            dropout,
        });
        (parameters, modules.collect())
    }

    /// The factors that build the change: all but a DoRA's magnitudes.
    pub fn own_factors(&self) -> &[Parameter] {
        &self.factors[..self.factors.len() - usize::from(self.design.dora.is_some())]
    }

    /// The change to the weight, before its scale. Only a kind that `reads_weight` needs that.
    pub fn change(&self, tape: &Tape, weight: Option<&Var>) -> Var {
        let kind = &self.design.kind;
        let factors = self.own_factors().iter().map(|factor| ops::parameter(tape, factor));
        kind.change(tape, &Vec::from_iter(factors.chain(weight.filter(|_| kind.reads_weight()).cloned())))
    }

    fn sample_kept(&self, choices: Choices, purpose: Purpose, chance: f64, count: usize) -> Option<Vec<f32>> {
        sample_kept(self.design.number, choices, purpose, chance, count)
    }

    fn strength(&self, choices: Choices) -> f32 {
        self.strength * choices.strength.filter(|_| self.trains).unwrap_or(1.0)
    }

    fn is_dropped(&self, choices: Choices) -> bool {
        self.sample_kept(as_one_sample(choices), Purpose::ModuleDropout, self.dropout.module, 1)
            .is_some_and(|kept| kept == [0.0])
    }

    /// What rank dropout multiplies each output of the change by.
    fn kept_outputs(&self, choices: Choices, outputs: usize) -> Option<Vec<f32>> {
        let mut kept = self.sample_kept(as_one_sample(choices), Purpose::RankDropout, self.dropout.rank, outputs)?;
        if let Some(rescales) = self.dropout.lycoris_rescales {
            let count = kept.iter().filter(|&&factor| factor > 0.0).count();
            let factor = if rescales { outputs as f32 / count as f32 } else { 1.0 };
            kept.iter_mut().filter(|own| **own > 0.0).for_each(|own| *own = factor);
        }
        Some(kept)
    }

    /// For each row and component: neuron dropout draws for each, and rank dropout for each sample.
    fn mask(&self, choices: Choices, rows: usize, components: usize) -> Option<Vec<f32>> {
        let width = components.next_multiple_of(4);
        let samples = choices.dropout?.samples;
        let by_neuron = self.sample_kept(choices, Purpose::NeuronDropout, self.dropout.neuron, rows * width);
        let by_rank = self.sample_kept(choices, Purpose::RankDropout, self.dropout.rank, samples * width);
        let mut mask = by_neuron.or_else(|| by_rank.as_ref().map(|_| vec![1.0; rows * width]))?;
        for (sample, kept) in
            mask.chunks_mut(rows.div_ceil(samples) * width).zip(by_rank.iter().flat_map(|kept| kept.chunks(width)))
        {
            sample.iter_mut().zip(kept.iter().cycle()).for_each(|(value, kept)| *value *= kept);
        }
        Some(mask)
    }
}

impl Adapter for Module {
    fn changes(&self) -> Changes {
        let drops_outputs = self.dropout.lycoris_rescales.is_some() && self.dropout.rank > 0.0;
        match self.design.is_plain() && !drops_outputs {
            _ if self.design.target.site.is_norm => Changes::Norm,
            true => Changes::Output,
            false => Changes::Weight,
        }
    }

    fn norm_changes(&self, choices: Choices) -> Option<(&[Parameter], f32)> {
        (!self.is_dropped(choices)).then(|| (&self.factors[..], self.strength(choices)))
    }

    fn change_weight(&self, tape: &Tape, choices: Choices, weight: Var) -> Var {
        if self.is_dropped(choices) {
            return weight;
        }
        let strength = self.strength(choices);
        let mut change = self.change(tape, Some(&weight));
        let rows = weight.value.rows();
        // Without components to drop, rank dropout drops outputs, as in kohya and LyCORIS.
        if let Some(kept) = self.kept_outputs(choices, rows) {
            change = scale_outputs(tape, &change, &weight.value.device().upload(&kept, rows, DType::F32).into());
        }
        let Some((dora, magnitudes)) = self.design.dora.zip(self.factors.last()) else {
            return ops::add(tape, &weight, &change, self.design.scale() * strength);
        };
        let whole = dora.rescale(
            tape,
            &ops::add(tape, &weight, &change, self.design.scale()),
            &ops::parameter(tape, magnitudes),
        );
        if strength == 1.0 { whole } else { ops::add(tape, &weight, &ops::add(tape, &whole, &weight, -1.0), strength) }
    }

    fn low_rank(&self, choices: Choices, rows: usize, columns: Range<usize>) -> Option<LowRank> {
        if self.is_dropped(choices) {
            return None;
        }
        // DyLoRA (Valipour et al., arXiv 2210.07558): the first components stand alone, at their own scale.
        let rank = components(self.factors[0].values().rows(), choices.rank.filter(|_| self.trains).unwrap_or((1, 1)));
        let [down, up] = [0, 1].map(|index| self.factors[index].first_rows(rank));
        let scale = self.design.alpha * self.strength(choices) / rank as f32;
        Some(LowRank { down, up, scale, mask: self.mask(choices, rows, rank), columns })
    }
}

impl AdapterFile {
    pub fn attach(&self, adapters: &mut Adapters, device: &Device, strength: f32) {
        for module in Module::place(device, self.designs.clone(), None, Dropout::default()).1 {
            let strength = strength * module.design.weight;
            adapters.attach(&module.design.target.site.path.clone(), Module { strength, ..module });
        }
    }
}
