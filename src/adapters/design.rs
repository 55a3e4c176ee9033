//! What each module of an adapter is, as the options or a file decide it.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use sha2::{Digest, Sha256};

use super::contents::{Contents, SavedModule};
use super::dora::Dora;
use super::factor::{Factor, Start};
use super::glora::Glora;
use super::ia3::{Ia3, ON_INPUT};
use super::loha::Loha;
use super::lokr::Lokr;
use super::lora::Lora;
use super::names::{ALPHA, is_by_output, plain_name, plain_names};
use super::norm::Norm;
use super::oft::Oft;
use super::own::Own;
use super::{Kind, Shapes, Target};
use crate::config::{Algorithm, Form, MOST_RANK, NetworkPlan, Part, Rank};
use crate::error::{Error, Result};
use crate::weights::{Stored, Weights, family_of_layers};

#[derive(Clone)]
pub struct Design {
    pub target: Target,
    /// A hash of its name, which its random numbers follow.
    pub number: usize,
    pub(super) kind: Rc<dyn Kind>,
    pub dora: Option<Dora>,
    pub alpha: f32,
    /// The kind's, and then a DoRA's magnitudes.
    pub factors: Vec<Factor>,
    /// It comes from a file that has no alpha, so its `up` may hold any scale.
    is_folded: bool,
    /// That of its block, which multiplies the adapter's strength.
    pub weight: f32,
}

fn shared(kind: impl Kind + 'static) -> Rc<dyn Kind> {
    Rc::new(kind)
}

impl Design {
    fn new(target: &Target, kind: Rc<dyn Kind>, dora: Option<Dora>, alpha: f32) -> Self {
        let factors = kind.factors().into_iter().chain(dora.map(|dora| dora.factor(&target.site))).collect();
        let number = Sha256::digest(&target.name)[..8].iter().fold(0, |number, &byte| number << 8 | usize::from(byte));
        Self { target: target.clone(), number, kind, dora, alpha, factors, is_folded: false, weight: 1.0 }
    }

    pub fn scale(&self) -> f32 {
        self.kind.rank().map_or(1.0, |rank| self.alpha / rank as f32)
    }

    pub fn lr(&self, plan: &NetworkPlan) -> f64 {
        plan.lr(self.target.part) * self.target.block.map_or(1.0, |block| plan.block_weight(block))
    }

    fn planned(target: &Target, plan: &NetworkPlan, form: Form) -> Result<Option<Self>> {
        let site = &target.site;
        let layer = target.layer.filter(|&layer| plan.adapts(target.part, layer, &site.path));
        let Some((layer, Rank { rank, alpha })) = layer.zip(plan.rank_of(target.block, site.taps() > 1)) else {
            return Ok(None);
        };
        if site.is_norm {
            let is_adapted = plan.adapts_norms && target.part == Part::Denoiser;
            return Ok(is_adapted.then(|| Self::new(target, shared(Norm::new(site)), None, 1.0)));
        }
        let in_paper = Ia3::place_in_paper(layer, site).filter(|_| form.has_ia3_layers);
        if form.has_ia3_layers && in_paper.is_none() {
            return Ok(None);
        }
        let kind = match form.algorithm {
            Algorithm::Lora => shared(Lora::new(site, rank, form.tucker)),
            Algorithm::Loha => shared(Loha::new(site, rank, form.tucker)),
            Algorithm::Lokr => shared(Lokr::new(site, rank, form)),
            Algorithm::Oft => shared(Oft::new(site, rank, form.rescales)),
            Algorithm::Boft => shared(Oft::butterfly(site, rank, form.rescales)?),
            Algorithm::Ia3 => shared(Ia3::new(site, form.on_input || in_paper == Some(true))),
            Algorithm::Glora => shared(Glora::new(site, rank)),
        };
        // An unscaled LoKr saves its rank as alpha, as LyCORIS does, if fp16 can hold it.
        let alpha = if kind.rank().is_some() { alpha } else { rank.min(MOST_RANK) as f32 };
        Ok(Some(Self::new(target, kind, form.dora_on_output.map(|on_output| Dora { on_output }), alpha)))
    }

    fn recognised(target: &Target, module: &SavedModule) -> Option<Self> {
        let site = &target.site;
        let shapes: Shapes = &|ending| module.shape(ending).map(<[_]>::to_vec);
        if site.is_norm {
            return Some(Self::new(target, shared(Norm::recognise(site, shapes)?), None, 1.0));
        }
        let on_input = module.tensors.get(ON_INPUT).and_then(|(_, stored)| stored.scalar());
        let kind = (Lora::recognise(site, shapes).map(shared))
            .or_else(|| Loha::recognise(site, shapes).map(shared))
            .or_else(|| Lokr::recognise(site, shapes).map(shared))
            .or_else(|| Oft::recognise(site, shapes).map(shared))
            .or_else(|| Ia3::recognise(site, shapes, on_input).map(shared))
            .or_else(|| Glora::recognise(site, shapes).map(shared))?;
        let alpha = kind.rank().unwrap_or(1) as f32;
        Some(Self::new(target, kind, Dora::recognise(shapes), alpha))
    }

    /// The same change to the weight under another `alpha`, if its file leaves that open.
    pub fn unfolded(mut self, alpha: f32) -> Self {
        if let Some(Start::Given(up)) = self.is_folded.then(|| self.factors[1].start.clone()) {
            let ratio = std::mem::replace(&mut self.alpha, alpha) / alpha;
            self.factors[1].start = Start::Given(Rc::new(move || up().iter().map(|value| value * ratio).collect()));
        }
        self
    }

    /// Whether its change depends on the layer's weight.
    pub fn needs_weight(&self) -> bool {
        self.dora.is_some() || self.kind.reads_weight()
    }

    /// Whether its change is `up` times `down`, and no more.
    pub fn is_plain(&self) -> bool {
        self.kind.is_pair() && self.dora.is_none()
    }

    /// What must agree for one design to start from another's values.
    pub fn outline(&self) -> String {
        let factors: Vec<_> =
            self.factors.iter().map(|factor| format!("{} {:?}", factor.ending, factor.file_shape)).collect();
        format!("{} at scale {}", factors.join(", "), self.scale())
    }
}

/// The modules that `plan` trains, with the values that they start from.
pub fn designs(targets: &[Target], plan: &NetworkPlan) -> Result<Vec<Design>> {
    let given = plan.start.as_ref().map(|(path, _)| AdapterFile::open(path, targets)).transpose()?;
    let given = given.map(|file| file.designs).unwrap_or_default();
    let mut form = plan.form;
    if let Some(dora) = given.iter().find_map(|design| design.dora).filter(|_| !form.is_axis_chosen) {
        form.dora_on_output = form.dora_on_output.map(|_| dora.on_output);
    }
    let planned = targets.iter().filter_map(|target| Design::planned(target, plan, form).transpose());
    let mut designs = planned.collect::<Result<Vec<_>>>()?;
    designs.retain(|design| design.lr(plan) > 0.0);
    if let Some(kind) = &plan.own_kind {
        for design in &mut designs {
            let own = Own::new(kind, &design.target.site, design.kind.rank().unwrap_or(plan.rank))?;
            *design = Design::new(&design.target, Rc::new(own), design.dora, design.alpha);
        }
    }
    if let Some((path, decides)) = &plan.start {
        let refusal = |what: String| Error::input(format!("network_weights ({}) {what}", path.display()));
        if *decides {
            designs = given.iter().filter(|design| design.lr(plan) > 0.0).cloned().collect();
        }
        for old in given {
            let planned = designs.iter_mut().find(|design| design.number == old.number);
            let alpha = planned.as_ref().map_or(old.alpha, |design| design.alpha);
            let old = if alpha == old.alpha { old } else { old.unfolded(alpha) };
            let name = old.target.name.clone();
            let outline = old.outline();
            match planned {
                Some(design) if design.outline() == outline => *design = old,
                Some(design) => {
                    return Err(refusal(format!(
                        "holds {name} as {outline}, but the options make it {}. Match them, or set dim_from_weights.",
                        design.outline()
                    )));
                }
                None => {
                    return Err(refusal(format!(
                        "holds {name}, which these options do not train, so it would be lost. Train that layer too."
                    )));
                }
            }
        }
    }
    if let Some(design) = designs.iter().find(|design| plan.max_norm.is_some() && design.kind.reads_weight()) {
        return Err(Error::input(format!(
            "scale_weight_norms does not apply to an OFT, a BOFT, an (IA)³ or a GLoRA, as {} is. Remove it.",
            design.target.name
        )));
    }
    match designs.iter().find(|design| plan.dynamic_unit.is_some() && !design.is_plain()) {
        Some(design) => Err(Error::input(format!(
            "A DyLoRA cannot go on from {}, which is no plain LoRA. Change network_module.",
            design.target.name
        ))),
        None if designs.is_empty() => {
            Err(Error::input("These options adapt no layer of this model. Check network_args and the learning rates."))
        }
        None => Ok(designs),
    }
}

/// Those of the model's layers that `plan` gives an adapter.
pub fn adapted_paths(targets: &[Target], plan: &NetworkPlan) -> Result<Vec<String>> {
    let designs = if plan.has_modules() { designs(targets, plan)? } else { Vec::new() };
    Ok(designs.into_iter().map(|design| design.target.site.path).collect())
}

/// A file in either layout, whose every module fits a layer of the model.
pub struct AdapterFile {
    pub(super) designs: Vec<Design>,
    /// About what it holds beside them.
    pub warnings: Vec<String>,
    pub weights: Weights,
}

/// What sound adapters also hold, and is left out where no target takes it: by a part of the tensors' names.
pub const EXTRAS: [(&[&str], &str); 2] = [
    (&["bundle_emb."], "bundled embeddings, which only A1111 reads"),
    (&[".w_norm", ".b_norm"], "changes to norm layers, from LyCORIS's train_norm"),
];

impl AdapterFile {
    pub fn open(path: &Path, targets: &[Target]) -> Result<Self> {
        Self::of(Weights::open(path)?, targets)
    }

    /// Those of the layers that it changes.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.designs.iter().map(|design| design.target.site.path.as_str())
    }

    /// Its modules that change norms.
    pub fn norms(&self) -> impl Iterator<Item = &Design> {
        self.designs.iter().filter(|design| design.target.site.is_norm)
    }

    /// Refuses one that holds a value which is not finite.
    pub fn check_finite(&self) -> Result<()> {
        let is_broken = |stored: &Stored| stored.check().is_ok() && !stored.is_finite();
        match self.weights.tensors.iter().find(|(_, stored)| is_broken(stored)) {
            Some((name, _)) => Err(self.weights.problem(&format!("holds {name}, which is not finite"))),
            None => Ok(()),
        }
    }

    pub fn highest_rank(&self) -> usize {
        self.designs.iter().filter_map(|design| design.kind.rank()).max().unwrap_or(1)
    }

    /// The values of the weights whose change is no product of two thin matrices.
    pub fn dense_values(&self) -> usize {
        let sites = self.designs.iter().filter(|design| !design.is_plain()).map(|design| &design.target.site);
        sites.map(|site| site.outputs.saturating_mul(site.inputs * site.taps())).fold(0, usize::saturating_add)
    }

    /// Whether its change depends on the model's weights.
    pub fn needs_weights(&self) -> bool {
        self.designs.iter().any(|design| design.needs_weight())
    }

    pub fn of(weights: Weights, targets: &[Target]) -> Result<Self> {
        let path = Path::new(&weights.origin);
        if super::TokenNames::of_file(&weights).is_some() {
            return Err(Error::input(format!(
                "{} holds new tokens, and no adapter. Give the adapter beside it; `sample` takes this file as --embeddings.",
                path.display()
            )));
        }
        let file = Contents::of(&weights);
        let refusal = |what: String| {
            let matrices = targets.iter().filter(|target| !target.site.is_norm);
            let layers = matrices.map(|target| (target.site.path.as_str(), Some(target.site.inputs)));
            let what = match (weights.family(), family_of_layers(layers)) {
                _ if !file.is_adapter() => "is no adapter".to_owned(),
                (Some(own), Some(models)) if own != models => format!("is for {own}, but the model is {models}"),
                _ => what,
            };
            Error::input(format!("{} {what}. Give an adapter that was trained for this model.", path.display()))
        };
        let modules: HashMap<_, _> = file.modules.iter().map(|module| (plain_name(module.name), module)).collect();
        let mut unread = weights.tensors.keys().map(String::as_str).collect::<BTreeSet<_>>();
        let mut designs = Vec::new();
        for target in targets {
            let Some(module) = plain_names(target).iter().find_map(|name| modules.get(name)) else { continue };
            let Some(mut design) = Design::recognised(target, module) else { continue };
            if design.kind.reads_weight() && target.is_swapped_in(module.name) {
                return Err(refusal(format!("holds {}, whose outputs this model has in another order", module.name)));
            }
            for factor in &mut design.factors {
                let Some(&(name, _)) = module.tensors.get(factor.ending) else {
                    return Err(weights.problem(&format!("has no {} for {}", factor.ending, module.name)));
                };
                let stored = weights.get(name)?.clone();
                let wanted = &factor.file_shape;
                if stored.shape.first() != wanted.first() || stored.count() != wanted.iter().product::<usize>() {
                    return Err(refusal(format!(
                        "holds {name} as {:?}, but the model's layer needs {wanted:?}",
                        stored.shape
                    )));
                }
                let stored = match is_by_output(factor.ending, wanted) && target.is_swapped_in(module.name) {
                    true if wanted[0] % 2 == 1 => {
                        return Err(refusal(format!("holds {name} with an odd number of rows")));
                    }
                    true => stored.with_halves_swapped(),
                    false => stored,
                };
                factor.start = Start::Given(Rc::new(move || stored.to_vec()));
                unread.remove(name);
            }
            let alpha = file.alpha(module)?;
            design.is_folded = alpha.is_none() && design.kind.is_pair();
            design.alpha = alpha.unwrap_or(design.alpha * module.peft_scale.unwrap_or(1.0));
            design.kind.apply_alpha(&mut design.factors, alpha.unwrap_or(0.0));
            for (name, _) in [ALPHA, ON_INPUT].into_iter().filter_map(|ending| module.tensors.get(ending)) {
                unread.remove(name);
            }
            designs.push(design);
        }
        let mut warnings = Vec::new();
        for (marks, what) in EXTRAS {
            let count = unread.extract_if(.., |name| marks.iter().any(|mark| name.contains(mark))).count();
            warnings.extend((count > 0).then(|| {
                format!(
                    "{} also holds {what} ({}). Those {count} tensors are left out.",
                    path.display(),
                    marks.join(", ")
                )
            }));
        }
        match unread.first() {
            Some(name) => {
                Err(refusal(format!("holds {} tensors that fit no layer of this model, such as {name}", unread.len())))
            }
            None if designs.is_empty() => Err(refusal("holds no tensors".to_owned())),
            None => Ok(Self { designs, warnings, weights: weights.clone() }),
        }
    }
}
