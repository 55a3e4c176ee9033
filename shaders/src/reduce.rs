//! Sums and maxima across a cube, in a fixed order and without subgroup operations.

use cubecl::prelude::*;

#[cube]
fn across_cube(value: f32, #[comptime] units: usize, #[comptime] largest: bool) -> f32 {
    let unit = UNIT_POS as usize;
    let mut values = Shared::<[f32]>::new_slice(units);
    values[unit] = value;
    sync_cube();
    #[unroll]
    for level in 0..comptime![units.ilog2() as usize] {
        let half = comptime![units >> (level + 1)];
        if unit < half {
            let own = values[unit];
            let other = values[unit + half];
            if largest {
                values[unit] = max(own, other);
            } else {
                values[unit] = own + other;
            }
        }
        sync_cube();
    }
    let result = values[0];
    // The compiler may give this memory to the next reduction.
    sync_cube();
    result
}

#[cube]
pub fn cube_sum(value: f32, #[comptime] units: usize) -> f32 {
    across_cube(value, units, false)
}

#[cube]
pub fn cube_max(value: f32, #[comptime] units: usize) -> f32 {
    across_cube(value, units, true)
}
