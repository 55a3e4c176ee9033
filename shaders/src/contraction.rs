//! A product of two fp32 arrays along any axes, as in Einstein's notation. It serves the small,
//! irregular sums from which adapters build a weight.

use cubecl::prelude::*;

use crate::UNITS;

/// An axis, with the values from one place on it to the next in each array.
#[derive(CubeLaunch, CubeType, Clone)]
pub struct Axis {
    pub size: usize,
    pub a: usize,
    pub b: usize,
    pub out: usize,
}

/// Where place number `index` of `axes` lies in each array. The first axis runs fastest.
#[cube]
fn offsets(axes: &Sequence<Axis>, index: usize) -> (usize, usize, usize) {
    let mut rest = index;
    let mut a = 0usize;
    let mut b = 0usize;
    let mut out = 0usize;
    #[unroll]
    for i in 0..axes.len() {
        let axis = axes.index(i);
        let place = rest % axis.size;
        rest /= axis.size;
        a += place * axis.a;
        b += place * axis.b;
        out += place * axis.out;
    }
    (a, b, out)
}

/// Writes `results` values along the `kept` axes, each the sum of `terms` products along the
/// `summed` ones. `split` units share each sum. `starts` holds each array's first value.
#[cube(launch_unchecked)]
pub fn contraction(
    a: &[f32],
    b: &[f32],
    out: &mut [f32],
    starts: &Axis,
    kept: &Sequence<Axis>,
    summed: &Sequence<Axis>,
    results: usize,
    terms: usize,
    #[comptime] split: usize,
) {
    let unit = UNIT_POS as usize;
    let result = (CUBE_POS * UNITS + unit) / split;
    let part = unit % split;
    let (a_first, b_first, place) = offsets(kept, result);
    let mut sum = 0.0f32;
    if result < results {
        for term in range_stepped(part, terms, split) {
            let (a_offset, b_offset, _) = offsets(summed, term);
            sum += a[starts.a + a_first + a_offset] * b[starts.b + b_first + b_offset];
        }
    }
    if comptime![split > 1] {
        let mut parts = Shared::<[f32]>::new_slice(UNITS);
        parts[unit] = sum;
        sync_cube();
        if part == 0 {
            for other in 1..split {
                sum += parts[unit + other];
            }
        }
    }
    if result < results && part == 0 {
        out[starts.out + place] = sum;
    }
}
