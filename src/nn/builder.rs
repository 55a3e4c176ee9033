//! Builds layers from a checkpoint. One path gives a layer its tensors, its adapter and its export name.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use rayon::prelude::*;

use super::Site;
use crate::device::{DType, Device};
use crate::error::{Error, Result};
use crate::precision::{Frozen, Policy, Role};
use crate::weights::{Stored, Weights};

/// Where layers are built, and what was built there.
pub struct Loader {
    pub device: Device,
    pub policy: Policy,
    /// How many bands an autoencoder cuts a picture into.
    bands: usize,
    pub(super) sites: RefCell<Vec<Site>>,
    used: RefCell<HashSet<String>>,
}

impl Loader {
    pub fn new(device: &Device, policy: Policy) -> Self {
        Self { device: device.clone(), policy, bands: 1, sites: RefCell::default(), used: RefCell::default() }
    }

    pub fn in_bands(self, bands: usize) -> Self {
        Self { bands, ..self }
    }

    pub fn builder<'a>(&'a self, weights: &'a Weights, path: &str, role: Role) -> Builder<'a> {
        Builder { loader: self, weights, path: path.to_owned(), role }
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
    role: Role,
}

impl<'a> Builder<'a> {
    pub fn at(&self, name: impl Display) -> Self {
        Self { path: format!("{}.{name}", self.path), ..self.clone() }
    }

    pub fn device(&self) -> &Device {
        &self.loader.device
    }

    pub fn bands(&self) -> usize {
        self.loader.bands
    }

    /// The dtype of this part's activations.
    pub fn dtype(&self) -> DType {
        self.loader.policy.activations(self.role)
    }

    pub fn optional(&self, name: &str) -> Option<Self> {
        Some(self.at(name)).filter(|child| self.weights.has(&format!("{}.", child.path)))
    }

    /// The children `name.0`, `name.1` and so on.
    pub fn list(&self, name: &str) -> Vec<Self> {
        (0..).map_while(|index| self.optional(&format!("{name}.{index}"))).collect()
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

    pub fn problem(&self, what: &str) -> Error {
        self.weights.problem(&format!("cannot be used: {} {what}", self.path))
    }

    /// Refuses a part with tensors that no layer took, since leaving a layer out would change the result.
    pub fn check_all_used(&self) -> Result<()> {
        let (used, prefix) = (self.loader.used.borrow(), format!("{}.", self.path));
        let mut names = self.weights.under(&prefix).map(|(name, _)| name);
        match names.find(|name| !used.contains(*name) && !name.ends_with("position_ids")) {
            Some(name) => Err(self.weights.problem(&format!("has a layer that lorakiln does not know, {name}"))),
            None => Ok(()),
        }
    }

    /// Stacks the weights `parts`, each `[outputs, inputs, taps...]`, into `[outputs, taps * inputs]`
    /// on the device. Outputs and inputs are padded with zeros to multiples of four.
    pub(super) fn matrix(&self, parts: &[&Stored]) -> Frozen {
        let inputs = parts[0].shape[1];
        let (taps, padded) = (parts[0].shape[2..].iter().product::<usize>(), inputs.next_multiple_of(4));
        let rows = parts.iter().map(|part| part.shape[0]).sum::<usize>().next_multiple_of(4);
        let stored =
            if parts.iter().all(|part| part.dtype() == parts[0].dtype()) { parts[0].dtype() } else { DType::F32 };
        let dtype = self.loader.policy.frozen(self.role, stored, self.device());
        let row_bytes = taps * padded * dtype.size();
        Frozen::new(self.device().filled(rows, taps * padded, dtype, |mut bytes| {
            for part in parts {
                let (own, rest) = bytes.split_at_mut(part.shape[0] * row_bytes);
                let buffers = || (vec![0.0; taps * inputs], vec![0.0; taps * padded]);
                own.par_chunks_mut(row_bytes).enumerate().for_each_init(buffers, |(read, by_taps), (row, bytes)| {
                    if taps == 1 {
                        part.read(row * inputs, &mut by_taps[..inputs]);
                    } else {
                        part.read(row * read.len(), read);
                        for (input, values) in read.chunks(taps).enumerate() {
                            values.iter().enumerate().for_each(|(tap, &value)| by_taps[tap * padded + input] = value);
                        }
                    }
                    dtype.encode(by_taps, bytes);
                });
                part.release();
                bytes = rest;
            }
        }))
    }

    /// Lays the vectors `parts` end to end, as `rows` rows of fp32.
    pub(super) fn vectors(&self, parts: &[&Stored], rows: usize) -> Frozen {
        let count: usize = parts.iter().map(|part| part.count()).sum();
        Frozen::new(self.device().filled(rows, (count / rows).next_multiple_of(4), DType::F32, |bytes| {
            let values: Vec<f32> = parts.iter().flat_map(|part| part.to_vec()).collect();
            DType::F32.encode(&values, &mut bytes[..count * 4]);
            parts.iter().for_each(|part| part.release());
        }))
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
