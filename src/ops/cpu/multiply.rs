//! Multiplies two blocks with the kernel for their format.

use std::cell::RefCell;

use pulp::Arch;

use super::pack::{Format, Right, Scratch};
use super::tile::{Left, Product};
use super::{integers, pairs};

/// `out = left * right`, or `out += left * right`. The rows of `out` are `right.pitch()` apart.
pub fn multiply(left: Left, right: &Right, out: &mut [f32], accumulate: bool) {
    thread_local!(static PAIRS: RefCell<Scratch> = RefCell::default());
    if left.rows == 0 || right.depth() == 0 {
        return;
    }
    match (left.format, right.format) {
        (Format::Floats, Format::Floats) => Arch::new().dispatch(Product::new(left, right, out, accumulate)),
        (Format::Floats, Format::Pairs) => PAIRS.with_borrow_mut(|scratch| {
            pairs::multiply(Product::new(left.in_pairs(right.terms(), scratch), right, out, accumulate))
        }),
        (Format::Pairs, Format::Pairs) => pairs::multiply(Product::new(left, right, out, accumulate)),
        (Format::Integers, Format::Integers) => integers::multiply(Product::new(left, right, out, accumulate)),
        formats => unreachable!("no kernel multiplies {formats:?}"),
    }
}
