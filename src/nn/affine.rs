//! The gains and biases of norms, with what adapters add to them.

use super::builder::Named;
use super::{Builder, Changes, Site, Step};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::ops::Weight;
use crate::precision::Frozen;

/// A row for each gain or bias.
pub(super) struct Affine {
    pub weight: Weight,
    /// Each norm's path, and its first row.
    norms: Vec<(String, usize)>,
}

impl Affine {
    /// Each of the `norms` has a vector of `width` under each of the `names`.
    pub fn new(norms: &[Builder], names: &[&str], width: usize) -> Result<Self> {
        Self::of(norms, names, width, Builder::vectors)
    }

    /// For gains that are `1 + weight`.
    pub fn from_zero(norms: &[Builder], width: usize) -> Result<Self> {
        Self::of(norms, &["weight"], width, Builder::gains_from_zero)
    }

    /// For norms that have no tensors.
    pub fn ones(device: &Device, rows: usize, width: usize) -> Self {
        let ones = device.upload(&vec![1.0; rows * width], width, DType::F32);
        Self { weight: Weight::Frozen(Frozen::new(ones)), norms: Vec::new() }
    }

    fn of<'a>(
        norms: &[Builder<'a>],
        names: &[&str],
        width: usize,
        place: fn(&Builder<'a>, &[Named]) -> Weight,
    ) -> Result<Self> {
        let mut parts = Vec::new();
        let mut firsts = Vec::new();
        for norm in norms {
            let first = parts.len();
            for name in names {
                parts.push(norm.named(name, &[Some(norm.check_width(width)?)])?);
            }
            let path = norm.path.clone();
            let weight = parts[first].1.clone();
            let site = Site {
                path: path.clone(),
                inputs: names.len(),
                outputs: width,
                kernel: None,
                weight,
                within: None,
                is_norm: true,
            };
            norm.loader.sites.borrow_mut().push(site);
            firsts.push((path, first));
        }
        Ok(Self { weight: place(&norms[0], &parts), norms: firsts })
    }

    pub fn adapted(&self, step: &Step) -> Weight {
        let mut weight = self.weight.clone();
        for (path, first) in &self.norms {
            let changes = step.adapters.changing(Changes::Norm, path).filter_map(|own| own.norm_changes(step.choices));
            for (vectors, strength) in changes {
                for (row, change) in (*first..).zip(vectors) {
                    weight = Weight::Changed { base: weight.into(), row, change: change.clone(), strength };
                }
            }
        }
        weight
    }
}
