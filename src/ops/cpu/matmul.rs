//! Matmul and convolution. Operands become fp32 a block at a time, just before they are multiplied.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::math::{map, zip_with};
use super::pack::{Right, Scratch};
use super::tile::{self, Left};
use super::{CpuKernel, is_paired, share, vectorised};
use crate::device::{HostView, Tensor};
use crate::ops::Window;
use crate::ops::kernels::{Kernel, Matmul, Transposed};

/// The largest block: a strip of its right operand stays in L1, and its left operand in L2.
const BLOCK_ROWS: usize = 264;
const BLOCK_COLUMNS: usize = 320;
const BLOCK_DEPTH: usize = 320;
/// Below this, waking another thread costs more than it saves.
const THREADED_FLOPS: u64 = 1 << 19;

#[derive(Default)]
struct Workspace {
    left: Scratch,
    right: Right,
    sums: Scratch,
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// A `Matmul` that threads can share.
struct Product<'a> {
    a: HostView<'a>,
    b: HostView<'a>,
    bias: Option<HostView<'a>>,
    addend: Option<HostView<'a>>,
    out: HostView<'a>,
    transposed: Transposed,
    window: Option<Window>,
    taps: usize,
    /// Where `b` is read, when the window is over it.
    tap_of_b: usize,
    depth: usize,
    scale: f32,
    addend_repeat: usize,
    paired: bool,
}

impl CpuKernel for Matmul<'_> {
    fn on_cpu(&self) {
        if self.transposed != Transposed::A || self.window.is_none() {
            return self.by_blocks(0);
        }
        // A convolution's weight has a block of columns for each tap.
        for tap in 0..self.taps() {
            let of_tap = |tensor: &Tensor| tensor.slice_columns(tap * self.b.columns()..(tap + 1) * self.b.columns());
            Matmul { out: &of_tap(self.out), addend: self.addend.map(of_tap).as_ref(), ..*self }.by_blocks(tap);
        }
    }
}

impl Matmul<'_> {
    fn by_blocks(&self, tap_of_b: usize) {
        let product = Product {
            tap_of_b,
            a: self.a.host(),
            b: self.b.host(),
            bias: self.bias.map(Tensor::host),
            addend: self.addend.map(Tensor::host),
            out: self.out.host(),
            transposed: self.transposed,
            window: self.window,
            taps: self.summed_taps(),
            depth: self.depth(),
            scale: self.scale,
            addend_repeat: self.addend_repeat(),
            paired: self.frozen && is_paired(self.a) && is_paired(self.b),
        };
        let (rows, columns, strip) = (self.out.rows(), self.out.columns(), tile::strip());
        let threads = if self.flops() < THREADED_FLOPS { 1 } else { rayon::current_num_threads() };
        let (mut down, mut across) = (rows.div_ceil(BLOCK_ROWS), columns.div_ceil(BLOCK_COLUMNS));
        // Few blocks must divide evenly among the threads.
        while down * across < threads * 16 && !(down * across).is_multiple_of(threads) {
            if columns / across > (rows / down).max(strip) {
                across += 1;
            } else if rows / down >= 2 * tile::ROWS {
                down += 1;
            } else {
                break;
            }
        }
        (0..down * across).into_par_iter().for_each(|block| {
            let (rows, columns) =
                (share(rows, tile::ROWS, down, block % down), share(columns, strip, across, block / down));
            if !rows.is_empty() && !columns.is_empty() {
                WORKSPACE.with_borrow_mut(|workspace| product.block(rows, columns, workspace));
            }
        });
    }
}

impl Product<'_> {
    fn block(&self, rows: Range<usize>, columns: Range<usize>, workspace: &mut Workspace) {
        let pitch = columns.len().next_multiple_of(tile::strip());
        let sums = workspace.sums.take(rows.len() * pitch);
        let (steps, tap_width) = (self.depth.div_ceil(BLOCK_DEPTH), self.b.columns / self.taps);
        let offset = |range: &Range<usize>, tap: usize| tap * tap_width + range.start..tap * tap_width + range.end;
        workspace.right.paired = self.paired;
        for tap in 0..self.taps {
            for step in 0..steps {
                let terms = share(self.depth, 8, steps, step);
                if self.transposed == Transposed::B {
                    workspace.right.pack_transposed(&self.b, columns.clone(), offset(&terms, tap));
                } else if let Some(window) = self.window.filter(|_| self.transposed == Transposed::A) {
                    workspace
                        .right
                        .gather(&self.b, terms.clone(), columns.clone(), |row| window.source_row(row, self.tap_of_b));
                } else {
                    workspace.right.pack(&self.b, terms.clone(), offset(&columns, self.taps - 1 - tap));
                }
                let left = self.left(rows.clone(), terms, tap, &mut workspace.left);
                tile::multiply(left, &workspace.right, sums, tap + step > 0);
            }
        }
        let spare = workspace.left.take(columns.len());
        vectorised(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(sums.chunks_exact_mut(pitch)) {
                    self.finish_row(row, columns.start, &mut sums[..columns.len()], spare);
                }
            },
        );
    }

    fn left<'s>(&self, rows: Range<usize>, terms: Range<usize>, tap: usize, scratch: &'s mut Scratch) -> Left<'s> {
        if self.transposed == Transposed::A {
            let values = scratch.take(rows.len() * terms.len());
            for (term, line) in terms.zip(values.chunks_exact_mut(rows.len())) {
                self.a.read(term, rows.start, line);
            }
            return Left::transposed(values, rows.len(), rows.len());
        }
        // Neighbours in a row are pairs already.
        let (a, terms) =
            if self.paired { (self.a.as_pairs(), terms.start / 2..terms.end / 2) } else { (self.a, terms) };
        let values = scratch.take(rows.len() * terms.len());
        vectorised(
            #[inline(always)]
            || {
                for (row, line) in rows.clone().zip(values.chunks_exact_mut(terms.len())) {
                    match self.window.map_or(Some(row), |window| window.source_row(row, tap)) {
                        Some(source) => {
                            a.prefetch(source + 4, terms.start, terms.len());
                            a.read(source, terms.start, line);
                        }
                        None => line.fill(0.0),
                    }
                }
            },
        );
        Left::new(values, rows.len(), terms.len()).holding_pairs(self.paired)
    }

    #[inline(always)]
    fn finish_row(&self, row: usize, column: usize, sums: &mut [f32], spare: &mut [f32]) {
        if self.scale != 1.0 {
            map(sums, |sum| sum * self.scale);
        }
        for (source, source_row) in [(&self.bias, 0), (&self.addend, row / self.addend_repeat)] {
            if let Some(source) = source {
                source.prefetch(source_row + 4, column, spare.len());
                source.read(source_row, column, spare);
                zip_with(sums, spare, |sum, added| sum + added);
            }
        }
        // SAFETY: blocks do not overlap, and an addend that is the output is read only inside the block.
        unsafe { self.out.write(row, column, sums) };
    }
}
