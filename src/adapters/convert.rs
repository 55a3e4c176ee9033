//! The same adapter under other names.

use std::collections::HashMap;

use super::Target;
use super::design::{AdapterFile, Design};
use super::joined::{Group, join_parts, part_of};
use super::layout::{arrange, diffusers_holds};
use crate::config::AdapterLayout;
use crate::device::DType;
use crate::error::{Error, Result};
use crate::weights::{Saved, Weights, encode};

fn tensors_of(design: &Design) -> Vec<Saved> {
    let saved = |ending: &str, shape, values| Saved { name: format!("{}.{ending}", design.target.name), shape, values };
    let factors = design.factors.iter().map(|factor| saved(factor.ending, factor.file_shape.clone(), factor.given()));
    let numbers = design.kind.numbers(design.alpha).into_iter();
    factors.chain(numbers.map(|(ending, number)| saved(ending, Vec::new(), vec![number]))).collect()
}

pub fn convert(file: &AdapterFile, targets: &[Target], layout: AdapterLayout) -> Result<Vec<Saved>> {
    let origin = &file.weights.origin;
    let as_lora = "`extract` makes a LoRA of it";
    // diffusers gives every attention layer the commonest alpha, so those that had none all get the same.
    let alpha = file.highest_rank().min(256) as f32;
    let unfolded =
        |design: &Design| if layout == AdapterLayout::Kohya { design.clone().unfolded(alpha) } else { design.clone() };
    let designs = Vec::from_iter(file.designs.iter().map(unfolded));
    if layout == AdapterLayout::Kohya {
        let (plain, others): (Vec<_>, Vec<_>) = designs.iter().partition(|design| design.is_plain());
        let joined = join_parts(plain.into_iter().flat_map(tensors_of).collect(), layout, targets);
        return arrange(joined.into_iter().chain(others.into_iter().flat_map(tensors_of)).collect(), layout, targets);
    }
    if let Some(design) = designs.iter().find(|design| !diffusers_holds(design)) {
        return Err(Error::input(format!(
            "diffusers' layout holds only a plain LoRA or LoCon, or a DoRA of Linear layers on the output axis, and {} in {origin} is none. {as_lora}.",
            design.target.name
        )));
    }
    let is_plain = designs.iter().all(Design::is_plain);
    let by_path = HashMap::<_, _>::from_iter(designs.iter().map(|design| (&design.target.site.path, design)));
    let own = |target: &Target| by_path.get(&target.site.path).map(|design| tensors_of(design));
    let mut tensors = Vec::new();
    for group in Group::all(targets) {
        let of_parts = Vec::from_iter(group.parts().filter_map(|(part, _)| own(part)).flatten());
        match own(group.whole) {
            None => tensors.extend(of_parts),
            Some(whole) if of_parts.is_empty() && is_plain && group.whole.stays_joined(layout) => tensors.extend(whole),
            Some(whole) if of_parts.is_empty() => {
                tensors.extend(group.apart().iter().flat_map(|part| part_of(&whole, part)))
            }
            Some(_) => {
                let name = &group.whole.name;
                return Err(Error::input(format!(
                    "{origin} changes both {name} and its parts. `merge` makes one of those."
                )));
            }
        }
    }
    let tensors = if is_plain { join_parts(tensors, layout, targets) } else { tensors };
    arrange(tensors, layout, targets)
}

/// Every tensor of `weights`, under its own name.
pub fn unchanged(weights: &Weights) -> Result<Vec<Saved>> {
    let read = |(name, stored): (&String, &crate::weights::Stored)| {
        let values = match stored.scalar() {
            Some(value) => vec![value],
            None => weights.get(name)?.to_vec(),
        };
        Ok(Saved { name: name.clone(), shape: stored.shape.clone(), values })
    };
    weights.tensors.iter().map(read).collect()
}

/// That of the largest tensor of `weights` if it holds all of `tensors` exactly, and else fp32.
pub fn exact_dtype(weights: &Weights, tensors: &[Saved]) -> DType {
    let holds = |dtype: DType, saved: &Saved| {
        let mut rounded = saved.values.clone();
        encode(dtype, &mut rounded);
        rounded == saved.values
    };
    let own = weights.tensors.values().max_by_key(|stored| stored.count()).map(|stored| stored.dtype());
    own.filter(|&dtype| tensors.iter().all(|saved| holds(dtype, saved))).unwrap_or(DType::F32)
}
