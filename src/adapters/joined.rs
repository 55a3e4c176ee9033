//! Layers that one layout holds as one, and the other apart.
//!
//! kohya's layout has no name for a part of a joined layer, such as q alone. So the LoRAs of the parts are
//! saved as one, whose `up` has a block for each. kohya saves `split_qkv` in the same way.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::change::Pair;
use super::dense::Dense;
use super::dora::MAGNITUDES;
use super::names::{ALPHA, KOHYA_PAIR};
use super::{Naming, Target};
use crate::config::AdapterLayout;
use crate::weights::Saved;

impl Target {
    /// Whether `layout` has it as one module, if it is a joined layer.
    pub(super) fn stays_joined(&self, layout: AdapterLayout) -> bool {
        match layout {
            AdapterLayout::Kohya => self.naming != Naming::OnlyOthers,
            AdapterLayout::Diffusers => self.naming == Naming::Original,
        }
    }
}

/// `tensors` are those of plain LoRAs.
pub fn join_parts(tensors: Vec<Saved>, layout: AdapterLayout, targets: &[Target]) -> Vec<Saved> {
    let mut left: BTreeMap<_, _> = tensors.into_iter().map(|saved| (saved.name.clone(), saved)).collect();
    let mut joined = Vec::new();
    for Target { name, site, .. } in targets.iter().filter(|target| target.stays_joined(layout)) {
        if left.contains_key(&format!("{name}.{ALPHA}")) {
            continue;
        }
        let parts = targets.iter().filter_map(|part| {
            let (_, first) = part.site.within.as_ref().filter(|(whole, _)| *whole == site.path)?;
            let [down, up, alpha] =
                [KOHYA_PAIR[0], KOHYA_PAIR[1], ALPHA].map(|ending| left.remove(&format!("{}.{ending}", part.name)));
            let down = down?;
            let up = up?;
            Some((*first, alpha?.values[0] / down.shape[0] as f32, down, up))
        });
        let parts: Vec<_> = parts.collect();
        let Some(&(_, shared_scale, ..)) = parts.iter().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs())) else {
            continue;
        };
        let placed = parts.into_iter().map(|(first, scale, down, up)| {
            let ratio = if scale == shared_scale { 1.0 } else { scale / shared_scale };
            let up = Dense::new(up.shape[0], up.values).scaled(ratio);
            (first, Pair { up, down: Dense::new(down.shape[0], down.values) })
        });
        let whole = Pair::sum(&Vec::from_iter(placed), 0..site.outputs);
        let rank = whole.rank();
        let all = [
            (KOHYA_PAIR[0], vec![rank, site.inputs], whole.down.values),
            (KOHYA_PAIR[1], vec![site.outputs, rank], whole.up.values),
            (ALPHA, Vec::new(), vec![shared_scale * rank as f32]),
        ];
        joined.extend(all.map(|(ending, shape, values)| Saved { name: format!("{name}.{ending}"), shape, values }));
    }
    left.into_values().chain(joined).collect()
}

/// A joined layer with its parts, or a layer that is neither.
pub struct Group<'a> {
    pub whole: &'a Target,
    parts: Vec<&'a Target>,
}

/// A layer, and its rows among those of its group.
pub type Member<'a> = (&'a Target, Range<usize>);

impl<'a> Group<'a> {
    pub fn all(targets: &'a [Target]) -> Vec<Self> {
        let mut parts = HashMap::<_, Vec<_>>::from_iter(targets.iter().map(|target| (&target.site.path, Vec::new())));
        let mut wholes = Vec::new();
        for target in targets {
            match target.site.within.as_ref().and_then(|(whole, _)| parts.get_mut(whole)) {
                Some(siblings) => siblings.push(target),
                None => wholes.push(target),
            }
        }
        let group = |whole: &'a Target| Self { whole, parts: parts.remove(&whole.site.path).unwrap_or_default() };
        wholes.into_iter().map(group).collect()
    }

    pub fn as_one(&self) -> Member<'a> {
        (self.whole, 0..self.whole.site.outputs)
    }

    /// Empty unless it is joined.
    pub fn parts(&self) -> impl Iterator<Item = Member<'a>> {
        self.parts.iter().map(|&part| {
            let first = part.site.within.as_ref().map_or(0, |(_, first)| *first);
            (part, first..first + part.site.outputs)
        })
    }

    /// Its parts, and then the whole.
    pub fn members(&self) -> impl Iterator<Item = Member<'a>> {
        self.parts().chain([self.as_one()])
    }

    /// The layers that have a weight of their own in diffusers.
    pub fn apart(&self) -> Vec<Member<'a>> {
        if self.parts.is_empty() { vec![self.as_one()] } else { self.parts().collect() }
    }

    /// The layers that get a module in `layout`.
    pub fn in_layout(&self, layout: AdapterLayout) -> Vec<Member<'a>> {
        if self.whole.stays_joined(layout) { vec![self.as_one()] } else { self.apart() }
    }
}

/// The tensors of a LoRA or an output-axis DoRA of a joined layer, as those of its `part`.
pub fn part_of(tensors: &[Saved], (part, rows): &Member) -> Vec<Saved> {
    let cut = |Saved { name, shape, values }: &Saved| {
        let ending = name.split_once('.').unwrap_or_default().1;
        let name = format!("{}.{ending}", part.name);
        match [KOHYA_PAIR[1], MAGNITUDES].contains(&ending) && shape[0] != rows.len() {
            true => Saved {
                name,
                shape: vec![rows.len(), shape[1]],
                values: values[rows.start * shape[1]..rows.end * shape[1]].to_vec(),
            },
            false => Saved { name, shape: shape.clone(), values: values.clone() },
        }
    };
    tensors.iter().map(cut).collect()
}
