//! Builds layers from a checkpoint. One path gives a layer its tensors, its adapter and its export name.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::path::PathBuf;
use std::rc::Rc;

use super::layout::Layout;
use super::placer::{Request, WeightPlacer};
use super::{Site, Table, Trained};
use crate::config::Quantize;
use crate::device::{DType, Device};
use crate::error::{Error, Result};
use crate::ops::{TrainedWeight, Weight};
use crate::precision::{Frozen, Parameters, Policy, Role, WeightPlacement};
use crate::weights::{Stored, Weights};

pub(super) type Named<'a> = (String, &'a Stored);

/// Where layers are built, and what was built there.
pub struct Loader {
    pub device: Device,
    pub policy: Policy,
    /// How many tiles an autoencoder cuts an image into.
    tiles: usize,
    quantize: Quantize,
    placer: WeightPlacer,
    pub(super) sites: RefCell<Vec<Site>>,
    used: RefCell<HashSet<String>>,
    /// Tensors that could train. Those of one list are read as one, so all of them train or none.
    trainable: RefCell<Vec<Vec<String>>>,
    /// Those that do.
    trained: OnceCell<Rc<Trained>>,
    /// Not all weights stay on the device.
    offloads: bool,
    /// Where values that train are mapped from files, if the host has no room for them either.
    pub folder_for_values: Option<PathBuf>,
}

impl Loader {
    pub fn new(device: &Device, policy: Policy) -> Self {
        Self::placement(device, policy, WeightPlacement::resident(Quantize::None))
    }

    /// For the text encoders and the denoiser, which may be quantised and offloaded.
    pub fn placement(device: &Device, policy: Policy, placement: WeightPlacement) -> Self {
        let placer = WeightPlacer::new(device, placement);
        Self {
            device: device.clone(),
            policy,
            tiles: 1,
            quantize: placement.quantize,
            placer,
            sites: RefCell::default(),
            used: RefCell::default(),
            trainable: RefCell::default(),
            trained: OnceCell::new(),
            offloads: placement.resident_bytes < u64::MAX,
            folder_for_values: None,
        }
    }

    /// Another like `new` gives, which has built nothing yet.
    pub fn afresh(&self) -> Self {
        Self::new(&self.device, self.policy)
    }

    /// All that decides the last bits of what a part in `role` computes here.
    pub fn arithmetic(&self, role: Role) -> String {
        let device = self.device.description();
        let dtype = self.policy.activations(role);
        let kernels = Some(self.device.fast_kernels().get()).filter(|_| dtype != DType::F32);
        format!("{} {} {dtype} {} {kernels:?}", device.backend, device.name, self.quantize)
    }

    pub fn in_tiles(self, tiles: usize) -> Self {
        Self { tiles, ..self }
    }

    pub fn builder<'a>(&'a self, weights: &'a Weights, path: &str, role: Role) -> Builder<'a> {
        Builder { loader: self, weights, path: path.to_owned(), block: None, role, is_delicate: false }
    }

    /// The layers that are built from now on read and train the values of `start`, for each tensor that it has.
    /// Where weights are offloaded, these values are the first to go.
    pub fn train(&self, start: &Weights) -> Result<(Parameters, Rc<Trained>)> {
        let host = self.offloads.then(|| self.device.host(self.folder_for_values.clone()));
        let (parameters, trained) = Trained::place(&self.device, host.as_ref(), start)?;
        Ok((parameters, self.trained.get_or_init(|| trained.into()).clone()))
    }

    /// The tensors of the layers built so far, in lists that can only train together.
    pub fn take_trainable(&self) -> Vec<Vec<String>> {
        self.trainable.take()
    }

    /// The layers built so far that an adapter can change.
    pub fn into_sites(self) -> Vec<Site> {
        self.sites.into_inner()
    }
}

#[derive(Clone)]
pub struct Builder<'a> {
    pub(super) loader: &'a Loader,
    weights: &'a Weights,
    pub(super) path: String,
    /// The path of the innermost member of a list that it lies in. Those are offloaded as one.
    block: Option<String>,
    role: Role,
    is_delicate: bool,
}

impl<'a> Builder<'a> {
    pub fn at(&self, name: impl Display) -> Self {
        Self { path: format!("{}{name}", self.prefix()), ..self.clone() }
    }

    fn prefix(&self) -> String {
        if self.path.is_empty() { String::new() } else { format!("{}.", self.path) }
    }

    /// For layers whose errors reach everything, and that add little to a step's memory. Any quantising holds them in int8.
    pub fn delicate(&self) -> Self {
        Self { is_delicate: true, ..self.clone() }
    }

    pub fn device(&self) -> &Device {
        &self.loader.device
    }

    pub fn tiles(&self) -> usize {
        self.loader.tiles
    }

    /// The dtype of this part's products, and of its activations.
    pub fn dtype(&self) -> DType {
        self.loader.policy.activations(self.role)
    }

    /// The dtype of those that could overflow it.
    pub fn wide_dtype(&self) -> DType {
        self.loader.policy.activations(Role::Wide)
    }

    pub fn optional(&self, name: &str) -> Option<Self> {
        Some(self.at(name)).filter(|child| self.weights.has(&child.prefix()))
    }

    /// The children `name.0`, `name.1` and so on.
    pub fn list(&self, name: &str) -> Vec<Self> {
        let children = (0..).map_while(|index| self.optional(&format!("{name}.{index}")));
        children.map(|child| Self { block: Some(child.path.clone()), ..child }).collect()
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.weights.tensors.contains_key(&self.at(name).path)
    }

    /// A tensor that must have `shape`, where `None` is any size. Trailing axes of one do not count.
    pub fn tensor(&self, name: &str, shape: &[Option<usize>]) -> Result<&'a Stored> {
        let path = self.at(name).path;
        let stored = self.weights.get(&path)?;
        let fits = stored.shape.len() >= shape.len()
            && stored
                .shape
                .iter()
                .enumerate()
                .all(|(axis, &size)| shape.get(axis).map_or(size == 1, |want| want.unwrap_or(size) == size));
        if !fits {
            let wanted: Vec<_> =
                shape.iter().map(|size| size.map_or("any".to_owned(), |size| size.to_string())).collect();
            return Err(self.weights.problem(&format!(
                "holds {path} as {:?}, where [{}] is needed",
                stored.shape,
                wanted.join(", ")
            )));
        }
        self.loader.used.borrow_mut().insert(path);
        Ok(stored)
    }

    /// A small matrix that is no layer's. Its rows are padded with zeros to a multiple of four values.
    pub fn table(&self, name: &str, rows: usize, columns: usize) -> Result<Table> {
        let (path, stored) = self.named(name, &[Some(rows), Some(columns)])?;
        let weight = self.trained(&[(path, stored)], DType::F32).map_or_else(
            || {
                let layout = Layout::of(&stored.shape);
                let fill = |bytes: &mut [u8]| layout.load(stored, DType::F32, bytes);
                Weight::Frozen(Frozen::new(self.device().filled(rows, layout.columns(), DType::F32, fill)))
            },
            Weight::Trained,
        );
        Ok(Table { weight, rows })
    }

    /// A large one, if it trains. Otherwise it can stay in its file.
    pub fn trained_table(&self, name: &str) -> Result<Option<Table>> {
        let named = self.named(name, &[None, None])?;
        let rows = named.1.shape[0];
        Ok(self.trained(&[named], DType::F32).map(|own| Table { weight: Weight::Trained(own), rows }))
    }

    /// A row of `1 + weight` for each of the gains `parts`, which are counted from zero.
    pub(super) fn gains_from_zero(&self, parts: &[Named]) -> Weight {
        self.trained(parts, DType::F32).map(|own| Weight::Trained(own.plus_one())).unwrap_or_else(|| {
            let gains = Vec::from_iter(parts.iter().flat_map(|(_, part)| part.to_vec()).map(|weight| 1.0 + weight));
            Weight::Frozen(Frozen::new(self.device().upload(&gains, gains.len() / parts.len(), DType::F32)))
        })
    }

    pub fn problem(&self, what: &str) -> Error {
        self.weights.problem(&format!("cannot be used: {} {what}", self.path))
    }

    /// Refuses a part with tensors that no layer took, since leaving a layer out would change the result.
    pub fn check_all_used(&self) -> Result<()> {
        let used = self.loader.used.borrow();
        let prefix = self.prefix();
        let mut names = self.weights.under(&prefix).map(|(name, _)| name);
        match names.find(|name| !used.contains(*name) && !name.ends_with("position_ids")) {
            Some(name) => Err(self.weights.problem(&format!("has a layer that lorakiln does not know, {name}"))),
            None => Ok(()),
        }
    }

    fn trained(&self, parts: &[Named], dtype: DType) -> Option<TrainedWeight> {
        let names = Vec::from_iter(parts.iter().map(|(name, _)| name.clone()));
        let has_room = |bytes| parts[0].1.shape.len() == 1 || self.loader.placer.has_room(bytes);
        let weight = self.loader.trained.get().and_then(|trained| trained.weight(&names, dtype, has_room));
        self.loader.trainable.borrow_mut().push(names);
        weight
    }

    /// Stacks the weights `parts`, each `[outputs, inputs, taps...]`, into `[outputs, taps * inputs]`
    /// on the device. Outputs and inputs are padded with zeros to multiples of four.
    pub(super) fn matrix(&self, parts: &[Named]) -> Weight {
        self.trained(parts, self.dtype()).map(Weight::Trained).unwrap_or_else(|| {
            let first = parts[0].1.dtype();
            let stored = if parts.iter().all(|(_, part)| part.dtype() == first) { first } else { DType::F32 };
            self.frozen(parts, self.loader.policy.frozen(self.role, stored, self.device()))
        })
    }

    /// A row of fp32 for each of the vectors `parts`, or one for all if their lengths differ.
    pub(super) fn vectors(&self, parts: &[Named]) -> Weight {
        self.trained(parts, DType::F32).map(Weight::Trained).unwrap_or_else(|| {
            if parts.iter().all(|(_, part)| part.count() == parts[0].1.count()) {
                return self.frozen(parts, DType::F32);
            }
            let whole = Stored::stacked(parts.iter().map(|&(_, part)| part.clone()));
            self.frozen(&[(self.path.clone(), &whole)], DType::F32)
        })
    }

    fn frozen(&self, parts: &[Named], dtype: DType) -> Weight {
        Weight::Frozen(self.loader.placer.place(&Request {
            parts: parts.iter().map(|&(_, part)| part.clone()).collect(),
            dtype,
            compute: self.dtype(),
            is_delicate: self.is_delicate,
            block: self.block.as_ref().unwrap_or(&self.path),
        }))
    }

    /// `tensor`, with its whole name.
    pub(super) fn named(&self, name: &str, shape: &[Option<usize>]) -> Result<Named<'a>> {
        Ok((self.at(name).path, self.tensor(name, shape)?))
    }

    /// Kernels move four values at a time.
    pub fn check_width(&self, width: usize) -> Result<usize> {
        if width > 0 && width.is_multiple_of(4) {
            Ok(width)
        } else {
            Err(self.problem(&format!("has a width of {width}, which is no multiple of 4")))
        }
    }

    /// The number of heads of `head_width` in a layer of `width`.
    pub fn heads(&self, width: usize, head_width: usize) -> Result<usize> {
        if width.is_multiple_of(self.check_width(head_width)?) {
            Ok(width / head_width)
        } else {
            Err(self.problem(&format!("is {width} wide, which does not divide into heads of {head_width}")))
        }
    }
}
