//! The two ways to name an adapter's tensors. diffusers' has no alpha, so its `up` holds the scale.

use std::collections::{HashMap, HashSet};

use super::Target;
use super::design::designs;
use super::names::{ALPHA, DIFFUSERS_PAIR, KOHYA_PAIR};
use crate::config::{AdapterLayout, NetworkPlan};
use crate::error::{Error, Result};
use crate::weights::Saved;

fn cannot_hold(tensor: &str) -> Error {
    Error::input(format!(
        "diffusers' layout holds only a plain LoRA, LoCon or DyLoRA, and this adapter has tensors such as {tensor}. \
         Set adapter_layout = \"kohya\", or change network_module and network_args."
    ))
}

/// Refuses an adapter that `layout` could not save.
pub fn check_layout(layout: AdapterLayout, targets: &[Target], plan: &NetworkPlan) -> Result<()> {
    if layout == AdapterLayout::Kohya || plan.control.is_some() {
        return Ok(());
    }
    let designs = designs(targets, plan)?;
    let wholes: HashSet<_> = targets.iter().filter_map(|target| Some(&target.site.within.as_ref()?.0)).collect();
    if let Some(joined) = designs.iter().find(|design| wholes.contains(&design.target.site.path)) {
        return Err(Error::input(format!(
            "diffusers' layout has no name for {}, which network_weights holds. Set adapter_layout = \"kohya\".",
            joined.target.name
        )));
    }
    let mut endings = designs.iter().flat_map(|design| &design.factors).map(|factor| factor.ending);
    endings.find(|ending| !KOHYA_PAIR.contains(ending)).map_or(Ok(()), |ending| Err(cannot_hold(ending)))
}

/// `tensors`, which are in kohya's layout, in `layout`.
pub fn arrange(tensors: Vec<Saved>, layout: AdapterLayout, targets: &[Target]) -> Result<Vec<Saved>> {
    if layout == AdapterLayout::Kohya {
        return Ok(tensors);
    }
    let paths: HashMap<_, _> = targets.iter().map(|target| (target.name.as_str(), &target.site.path)).collect();
    let (alphas, factors): (Vec<_>, Vec<_>) = tensors.into_iter().partition(|saved| saved.name.ends_with(ALPHA));
    let alphas: HashMap<_, _> = alphas.into_iter().map(|saved| (saved.name, saved.values[0])).collect();
    let rename = |Saved { name, shape, mut values }| {
        let (module, ending) = name.split_once('.').unwrap_or_default();
        let index = KOHYA_PAIR.iter().position(|&known| known == ending);
        let (path, index) = paths.get(module).zip(index).ok_or_else(|| cannot_hold(&name))?;
        if let Some(alpha) = alphas.get(&format!("{module}.{ALPHA}")).filter(|_| index == 1) {
            let scale = alpha / shape[1] as f32;
            values.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(Saved { name: format!("{path}.{}", DIFFUSERS_PAIR[index]), shape, values })
    };
    factors.into_iter().map(rename).collect()
}
