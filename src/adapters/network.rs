//! What one run trains: adapters over a model's targets, with any new tokens; a control network; or the model's own tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use rand::Rng;
use sha2::{Digest, Sha256};

use super::design::designs;
use super::joined::join_parts;
use super::layout::arrange;
use super::module::{Module, components};
use super::tokens::TrainedTokens;
use super::{Control, Target, Tokens};
use crate::config::{NetworkPlan, OutputPlan, Part};
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::nn::{Adapters, Loader, Trained};
use crate::ops::kernels::{Combine, MaxNorm};
use crate::ops::{Kernel, SquareSum, Tape};
use crate::precision::{ParamGroup, Parameters, Role, Span};
use crate::random::{Key, Purpose};
use crate::weights::{Export, Saved, Weights};

/// The part and the learning rate of each tensor that trains itself, by its name.
pub type TensorRates = BTreeMap<String, (Part, f64)>;

pub struct Network {
    pub parameters: Parameters,
    pub adapters: Adapters,
    plan: NetworkPlan,
    modules: Vec<Module>,
    /// The chunks that hold plain pairs of factors, with where those lie.
    pairs: Vec<(usize, Tensor)>,
    /// The tensors that train themselves, and the modules that they make.
    pub whole: Rc<Trained>,
    rates: TensorRates,
    whole_modules: usize,
    pub tokens: Option<TrainedTokens>,
    /// If it is saved as a diffusers folder, that folder's config.
    pub config: Option<serde_json::Value>,
}

impl Network {
    pub fn new(device: &Device, targets: &[Target], plan: &NetworkPlan, seed: u64) -> Result<Self> {
        let (parameters, modules) = Module::place(device, designs(targets, plan)?, Some(seed), plan.dropout);
        let mut adapters = Adapters::default();
        modules.iter().for_each(|module| adapters.attach(&module.design.target.site.path, module.clone()));

        let plain: Vec<_> = modules.iter().filter(|module| module.design.kind.is_pair()).collect();
        let pairs = plain.chunk_by(|a, b| a.factors[0].chunk == b.factors[0].chunk).map(|modules| {
            let rows = modules.iter().flat_map(|module| {
                let [down, up] = [0, 1].map(|index| module.factors[index].values());
                let place = [module.factors[0].start / 4, down.rows(), down.columns() / 4, up.columns() / 4];
                place.map(|field| field as f32).into_iter().chain([module.design.scale(), 0.0, 0.0, 0.0])
            });
            (modules[0].factors[0].chunk, device.upload(&rows.collect::<Vec<_>>(), 8, DType::F32))
        });
        let plan = plan.clone();
        let pairs = pairs.collect();
        Ok(Self {
            parameters,
            adapters,
            plan,
            pairs,
            modules,
            whole: Rc::default(),
            rates: TensorRates::new(),
            whole_modules: 0,
            tokens: None,
            config: None,
        })
    }

    /// Trains `tokens` too, which are those of its plan.
    pub fn with_tokens(mut self, device: &Device, tokens: Option<Tokens>) -> Self {
        let place =
            |(tokens, plan)| TrainedTokens::place(device, tokens, plan, &mut self.parameters, &mut self.adapters);
        self.tokens = tokens.zip(self.plan.tokens.as_ref()).map(place);
        self
    }

    /// Trains the tensors of `start`, for the layers that `loader` builds next.
    pub fn of_tensors(loader: &Loader, start: &Weights, rates: TensorRates, plan: &NetworkPlan) -> Result<Self> {
        let (parameters, whole) = loader.train(start)?;
        Ok(Self {
            parameters,
            adapters: Adapters::default(),
            plan: plan.clone(),
            modules: Vec::new(),
            pairs: Vec::new(),
            whole,
            whole_modules: BTreeSet::from_iter(
                rates.keys().map(|name| name.trim_end_matches(".weight").trim_end_matches(".bias")),
            )
            .len(),
            rates,
            tokens: None,
            config: None,
        })
    }

    /// Trains every tensor of `control`, at the denoiser's learning rate.
    pub fn of_control(loader: &Loader, control: &Control, plan: &NetworkPlan) -> Result<Self> {
        // A loader remembers its layers' tensors, and so would keep their file mapped.
        let loader = loader.afresh();
        let rates =
            control.weights.tensors.keys().map(|name| (name.clone(), (Part::Denoiser, plan.lr(Part::Denoiser))));
        let mut own = Self::of_tensors(&loader, &control.weights, rates.collect(), plan)?;
        let builder = loader.builder(&control.weights, "", Role::Ordinary);
        control.kind.attach(&builder, &mut own.adapters, 1.0, plan.dropout.neuron)?;
        Ok(Self { whole_modules: control.kind.modules(&control.weights), config: control.config(), ..own })
    }

    /// Its adapters, with each module at this `strength`.
    pub fn adapters_at(&self, strength: f32) -> Adapters {
        if strength == 1.0 {
            return self.adapters.clone();
        }
        let mut adapters = self.adapters.without_layers();
        for module in &self.modules {
            adapters.attach(&module.design.target.site.path, Module { strength, ..module.clone() });
        }
        adapters
    }

    pub fn modules(&self) -> usize {
        self.modules.len() + self.whole_modules
    }

    /// The values that train, without the padding of their rows.
    pub fn values(&self) -> usize {
        let factors = self.modules.iter().flat_map(|module| &module.design.factors);
        let whole = self.whole.outline().into_iter().map(|(_, shape)| shape.iter().product::<usize>());
        let tokens = self.tokens.iter().map(TrainedTokens::values);
        factors.map(|factor| factor.rows * factor.columns()).chain(whole).chain(tokens).sum()
    }

    /// Hashes of each module's name, shapes and scale, and of which values share a parameter group.
    pub fn fingerprints(&self) -> [String; 2] {
        let outlines =
            self.modules.iter().map(|module| format!("{} {}\n", module.design.target.name, module.design.outline()));
        let outlines =
            outlines.chain(self.whole.outline().into_iter().map(|(name, shape)| format!("{name} {shape:?}\n")));
        let outlines = outlines.chain(self.tokens.iter().map(TrainedTokens::outline));
        let starts = |param_group: ParamGroup| {
            format!("{:?}", param_group.spans.iter().map(|span| (span.chunk, span.start)).collect::<Vec<_>>())
        };
        [outlines.collect::<String>(), self.param_groups().into_iter().map(starts).collect()]
            .map(|text| format!("{:x}", Sha256::digest(text)))
    }

    /// The rank that the step with this key trains: each multiple of the unit is as likely.
    pub fn sample_rank(&self, key: Key) -> usize {
        self.plan.unit() * key.generator(Purpose::Rank).random_range(1..=self.plan.rank / self.plan.unit())
    }

    /// A parameter group for each learning rate and each unit of rank.
    pub fn param_groups(&self) -> Vec<ParamGroup> {
        let unit = self.plan.unit();
        let whole = self.plan.rank;
        // With the part of each, where parts are kept apart.
        let mut param_groups = Vec::<(Option<Part>, ParamGroup)>::new();
        let share = self.plan.share;
        for least_rank in (unit..=whole).step_by(unit) {
            for Module { design, factors, .. } in &self.modules {
                let part = Some(design.target.part).filter(|_| self.plan.keeps_parts_apart);
                let last_step = self.plan.last_step(design.target.part);
                for (factor, placed) in design.factors.iter().zip(factors) {
                    let lr =
                        design.lr(&self.plan) * if factor.boosted { self.plan.boost(design.target.part) } else { 1.0 };
                    let rows = components(factor.rows, (least_rank - unit, whole))
                        ..components(factor.rows, (least_rank, whole));
                    let span =
                        (!rows.is_empty()).then(|| Span { is_transposed: factor.transposed, ..placed.span(rows) });
                    let alike = |(own_part, own): &&mut (_, ParamGroup)| {
                        (*own_part, own.lr, own.least_rank) == (part, lr, least_rank)
                    };
                    match param_groups.iter_mut().rfind(alike) {
                        Some((_, param_group)) => param_group.spans.extend(span),
                        None => {
                            let spans = span.into_iter().collect();
                            param_groups.push((part, ParamGroup { lr, least_rank, share, last_step, spans }));
                        }
                    }
                }
            }
        }
        for (&(part, lr), span) in self.rates.values().zip(self.whole.spans()) {
            match param_groups.iter_mut().find(|(own_part, own)| (*own_part, own.lr) == (Some(part), lr)) {
                Some((_, param_group)) => param_group.spans.push(span),
                None => {
                    let last_step = self.plan.last_step(part);
                    param_groups
                        .push((Some(part), ParamGroup { lr, least_rank: 0, share, last_step, spans: vec![span] }));
                }
            }
        }
        let mut param_groups = Vec::from_iter(param_groups.into_iter().map(|(_, param_group)| param_group));
        param_groups.extend(self.tokens.iter().flat_map(TrainedTokens::param_groups));
        param_groups
    }

    /// Keeps what trains within its bounds, after the step that follows `share_done` of the run.
    pub fn constrain(&self, share_done: f64) -> Result<()> {
        if let Some(tokens) = &self.tokens {
            tokens.hold_size(share_done)?;
        }
        self.limit_norms()
    }

    /// Applies `scale_weight_norms`, at the full rank. Modules other than pairs cost a read from the device.
    fn limit_norms(&self) -> Result<()> {
        let Some(limit) = self.plan.max_norm else { return Ok(()) };
        for (chunk, pairs) in &self.pairs {
            MaxNorm { values: self.parameters.chunks()[*chunk].values(), pairs, limit }.run();
        }
        let others: Vec<_> = self
            .modules
            .iter()
            .filter(|module| !module.design.kind.is_pair() && !module.design.target.site.is_norm)
            .collect();
        let squares: Vec<_> = others
            .iter()
            .map(|module| SquareSum::of(&module.change(&Tape::off(), None).value, module.design.scale()))
            .collect();
        for (module, square) in others.into_iter().zip(SquareSum::each(&squares.iter().collect::<Vec<_>>())?) {
            let factors = module.own_factors();
            let scale = (f64::from(limit) / square.sqrt()).powf((factors.len() as f64).recip()) as f32;
            for out in factors.iter().map(|factor| factor.values()).filter(|_| scale < 1.0) {
                Combine { x: Some(out), scale, addend: None, out }.run();
            }
        }
        Ok(())
    }

    /// The tensors of kohya's layout, from a tensor for each chunk.
    pub fn export(&self, chunks: &[Tensor]) -> Result<Vec<Saved>> {
        let Some(first) = chunks.first().filter(|_| !self.modules.is_empty()) else {
            let tensors = self.whole.outline().into_iter().zip(self.whole.export(chunks));
            return tensors.map(|((name, shape), values)| Ok(Saved { name, shape, values: values? })).collect();
        };
        let chunks = first.device().read(&chunks.iter().collect::<Vec<_>>())?;
        let mut tensors = Vec::new();
        for Module { design, factors, .. } in &self.modules {
            let mut save = |ending: &str, shape, values| {
                tensors.push(Saved { name: format!("{}.{ending}", design.target.name), shape, values })
            };
            for (factor, placed) in design.factors.iter().zip(factors) {
                save(factor.ending, factor.file_shape.clone(), factor.to_file(&chunks[placed.chunk][placed.start..]));
            }
            for (ending, number) in design.kind.numbers(design.alpha) {
                save(ending, Vec::new(), vec![number]);
            }
        }
        Ok(tensors)
    }

    /// Its file, from a tensor for each chunk. A control network's is never whole in memory.
    pub fn file<'a>(&'a self, chunks: &'a [Tensor], output: &OutputPlan, targets: &[Target]) -> Result<Export<'a>> {
        let dtype = output.precision.into();
        if self.modules.is_empty() {
            return Ok(Export::lazy(self.whole.outline(), self.whole.export(chunks), dtype));
        }
        let mut tensors = self.export(chunks)?;
        let designs = || self.modules.iter().map(|module| &module.design);
        // A DyLoRA's parts stay apart, so that each can be resized.
        let can_join = self.plan.dynamic_unit.is_none() && designs().all(|design| design.is_plain());
        if can_join && designs().any(|design| design.target.site.within.is_some()) {
            tensors = join_parts(tensors, output.layout, targets);
        }
        Ok(Export::new(arrange(tensors, output.layout, targets)?, dtype))
    }

    /// The gradients, under the names of their tensors.
    #[cfg(test)]
    pub fn export_gradients(&self) -> Result<Vec<Saved>> {
        let chunks: Vec<_> = self.parameters.chunks().iter().filter_map(|chunk| chunk.gradients().cloned()).collect();
        Ok(self.export(&chunks)?.into_iter().filter(|saved| !saved.shape.is_empty()).collect())
    }
}
