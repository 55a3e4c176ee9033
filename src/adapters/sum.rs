//! What adapters together change in each layer. It is what they do when they are loaded for sampling.

use std::collections::HashMap;
use std::ops::Range;

use super::change::{Change, Pair};
use super::dense::Dense;
use super::design::{AdapterFile, Design};
use super::joined::Group;
use super::module::Module;
use crate::config::Dropout;
use crate::device::{DType, Device};
use crate::error::Result;
use crate::nn::{Adapter, Choices};
use crate::ops::Tape;

pub struct Sum<'a> {
    /// With their strengths, by their layers' paths. Those of norms are left out.
    designs: HashMap<&'a str, Vec<(&'a Design, f32)>>,
}

/// The change to one group of layers.
#[derive(Default)]
pub struct Terms {
    /// Each with its first row.
    pairs: Vec<(usize, Pair)>,
    /// That of all other modules, and the rows that each changes.
    whole: Option<Dense>,
    whole_rows: Vec<Range<usize>>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl<'a> Sum<'a> {
    pub fn of(files: impl IntoIterator<Item = (&'a AdapterFile, f32)>) -> Self {
        let mut designs = HashMap::<_, Vec<_>>::new();
        for (file, strength) in files {
            for design in
                file.designs.iter().filter(|design| strength * design.weight != 0.0 && !design.target.site.is_norm)
            {
                designs.entry(design.target.site.path.as_str()).or_default().push((design, strength * design.weight));
            }
        }
        Self { designs }
    }

    /// The modules of `group`, each with its strength and its rows, in the order in which they apply.
    pub fn modules(&self, group: &Group) -> impl Iterator<Item = (&'a Design, f32, Range<usize>)> {
        group.members().flat_map(|(target, rows)| {
            let own = self.designs.get(target.site.path.as_str()).into_iter().flatten();
            own.map(move |&(design, strength)| (design, strength, rows.clone()))
        })
    }

    pub fn changes(&self, group: &Group) -> bool {
        self.modules(group).next().is_some()
    }

    pub fn terms(&self, group: &Group) -> Result<Terms> {
        let site = &group.whole.site;
        let mut terms = Terms::default();
        for (design, strength, rows) in self.modules(group) {
            if design.is_plain() {
                let [down, up] = [0, 1].map(|index| &design.factors[index]);
                let up = Dense::new(rows.len(), up.given()).scaled(design.scale() * strength);
                terms.pairs.push((rows.start, Pair { up, down: Dense::new(down.rows, down.given()) }));
                continue;
            }
            let whole = terms.whole.get_or_insert_with(|| Dense::zeros(site.outputs, site.inputs * site.taps()));
            let mut before = Dense::zeros(rows.len(), whole.columns);
            if design.needs_weight() {
                before = Dense::read(&design.target.site.weight);
                before.add(0, &whole.slice(rows.clone()), 1.0);
            }
            let mut change = changed(design, strength, &before)?;
            change.add(0, &before, -1.0);
            whole.add(rows.start, &change, 1.0);
            terms.whole_rows.push(rows);
        }
        Ok(terms)
    }
}

/// `weight` after the module, by the ops that training uses.
fn changed(design: &Design, strength: f32, weight: &Dense) -> Result<Dense> {
    let device = Device::cpu();
    let (_parameters, mut modules) = Module::place(&device, vec![design.clone()], None, Dropout::default());
    let mut module = modules.remove(0);
    module.strength = strength;
    // A device holds a row tap by tap, and pads it.
    let site = &design.target.site;
    let pitch = weight.columns.next_multiple_of(4);
    let places = Vec::from_iter((0..weight.columns).map(|own| own % site.taps() * site.inputs + own / site.taps()));
    let mut values = vec![0.0; weight.rows.next_multiple_of(4) * pitch];
    for (row, own) in values.chunks_mut(pitch).zip(weight.values.chunks(weight.columns)) {
        places.iter().zip(own).for_each(|(&place, &value)| row[place] = value);
    }
    let uploaded = device.upload(&values, pitch, DType::F32);
    let values = module.change_weight(&Tape::off(), Choices::default(), uploaded.into()).value.to_vec()?;
    Ok(Dense::from_fn(weight.rows, weight.columns, |row, column| values[row * pitch + places[column]]))
}

impl Terms {
    /// `None` if no module changes these `rows`.
    pub fn within(&self, rows: Range<usize>) -> Option<Change> {
        let reaches = |(first, pair): &&(usize, Pair)| overlap(&(*first..first + pair.up.rows), &rows);
        let pairs = Vec::from_iter(self.pairs.iter().filter(reaches).cloned());
        let pair = (!pairs.is_empty()).then(|| Change::Pair(Pair::sum(&pairs, rows.clone()).pruned()));
        let whole = self.whole.as_ref().filter(|_| self.whole_rows.iter().any(|own| overlap(own, &rows)));
        let Some(mut whole) = whole.map(|whole| whole.slice(rows)) else { return pair };
        if let Some(pair) = pair {
            whole.add(0, &pair.whole(), 1.0);
        }
        Some(Change::Whole(whole))
    }
}
