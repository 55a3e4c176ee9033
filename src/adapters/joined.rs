//! kohya's layout has no name for a part of a joined layer, such as q alone. So the LoRAs of the parts are
//! saved as one, whose `up` has a block for each. kohya saves `split_qkv` in the same way.

use std::collections::BTreeMap;

use super::Target;
use super::names::{ALPHA, KOHYA_PAIR};
use crate::weights::Saved;

/// `tensors` are those of plain LoRAs.
pub fn join_parts(tensors: Vec<Saved>, targets: &[Target]) -> Vec<Saved> {
    let mut left: BTreeMap<_, _> = tensors.into_iter().map(|saved| (saved.name.clone(), saved)).collect();
    let mut joined = Vec::new();
    for Target { name, site, .. } in targets {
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
        let rank: usize = parts.iter().map(|(_, _, down, _)| down.shape[0]).sum();
        let mut downs = Vec::new();
        let mut ups = vec![0.0; site.outputs * rank];
        for (first, scale, down, up) in parts {
            let before = downs.len() / site.inputs;
            let ratio = if scale == shared_scale { 1.0 } else { scale / shared_scale };
            for (row, own) in ups.chunks_mut(rank).skip(first).zip(up.values.chunks(down.shape[0])) {
                row[before..].iter_mut().zip(own).for_each(|(value, own)| *value = own * ratio);
            }
            downs.extend(down.values);
        }
        let all = [
            (KOHYA_PAIR[0], vec![rank, site.inputs], downs),
            (KOHYA_PAIR[1], vec![site.outputs, rank], ups),
            (ALPHA, Vec::new(), vec![shared_scale * rank as f32]),
        ];
        joined.extend(all.map(|(ending, shape, values)| Saved { name: format!("{name}.{ending}"), shape, values }));
    }
    left.into_values().chain(joined).collect()
}
