//! Lays a product's right operand out in the order in which `tile` reads it.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::rounding::{pair, round_columns};
use super::vectorised;
use crate::device::HostView;

/// Values in a cache line.
const LINE: usize = 16;

/// The most vectors in a row of the register tile, so that it takes 12 of 16 registers, or 24 of the 32 that NEON
/// and AVX-512 have.
const fn most_vectors(lanes: usize) -> usize {
    match lanes {
        1 => 8,
        8 => 2,
        _ => 4,
    }
}

/// Columns of the result that stay in registers on this processor, for a result `width` wide.
pub fn strip(width: usize) -> usize {
    struct Lanes;
    impl WithSimd for Lanes {
        type Output = usize;
        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES
        }
    }
    let lanes = Arch::new().dispatch(Lanes);
    let mut strip = lanes * most_vectors(lanes);
    // Rows are packed eight values at a time.
    while strip > lanes.max(8) && 4 * width.next_multiple_of(strip / 2) <= 3 * width.next_multiple_of(strip) {
        strip /= 2;
    }
    strip
}

/// `width`, rounded up to whole strips.
pub fn pitch(width: usize) -> usize {
    width.next_multiple_of(strip(width))
}

/// What the 32 bits of a slot hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Floats,
    /// Two neighbouring terms, from a bf16 source.
    Pairs,
    /// The same, rounded to 16-bit integers.
    Integers,
}

impl Format {
    pub fn terms_in_a_slot(self) -> usize {
        if self == Self::Floats { 1 } else { 2 }
    }

    /// `source` and some of its columns, counted in slots. Neighbours in a row are pairs already.
    pub fn slots<'a>(self, source: &HostView<'a>, columns: Range<usize>) -> (HostView<'a>, Range<usize>) {
        match self {
            Self::Floats => (*source, columns),
            Self::Pairs | Self::Integers => (source.as_pairs(), columns.start / 2..columns.end / 2),
        }
    }
}

/// fp32 scratch space that starts on a cache line.
#[derive(Default)]
pub struct Scratch(Vec<f32>);

impl Scratch {
    fn start(&self) -> usize {
        self.0.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE)
    }

    /// `length` values, left as they were unless the space grows.
    pub fn take(&mut self, length: usize) -> &mut [f32] {
        if self.0.len() < length + LINE {
            self.0 = vec![0.0; length + LINE];
        }
        let start = self.start();
        &mut self.0[start..start + length]
    }
}

/// `depth` terms of `width` columns, in strips of `strip` columns. The last strip's extra
/// columns are zeros.
#[derive(Default)]
pub struct Right {
    values: Scratch,
    rows: Scratch,
    depth: usize,
    pitch: usize,
    strip: usize,
    pub format: Format,
    units: Vec<f32>,
    terms: usize,
}

impl Right {
    pub fn new(format: Format) -> Self {
        Self { format, ..Self::default() }
    }

    pub fn terms(&self) -> usize {
        self.terms
    }

    /// For integers, the value of one unit in each column.
    #[cfg(target_arch = "x86_64")]
    pub fn units(&self) -> &[f32] {
        &self.units
    }

    /// Slots in a column.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The width, rounded up to whole strips.
    pub fn pitch(&self) -> usize {
        self.pitch
    }

    pub fn strip(&self) -> usize {
        self.strip
    }

    pub fn strips(&self) -> impl Iterator<Item = &[f32]> {
        self.values.0[self.values.start()..][..self.depth * self.pitch].chunks_exact(self.depth * self.strip)
    }

    fn resize(&mut self, terms: usize, width: usize) {
        self.terms = terms;
        self.depth = terms.div_ceil(self.format.terms_in_a_slot());
        self.strip = strip(width);
        self.pitch = width.next_multiple_of(self.strip);
    }

    /// Rounds the pairs that were packed, if the format is integers.
    fn round(&mut self) {
        if self.format != Format::Integers {
            return;
        }
        self.units.resize(self.pitch, 0.0);
        let strips = self.values.take(self.depth * self.pitch).chunks_exact_mut(self.depth * self.strip);
        let units = self.units.chunks_exact_mut(self.strip);
        vectorised(
            #[inline(always)]
            || {
                for (strip, units) in strips.zip(units) {
                    round_columns(strip, units);
                }
            },
        );
    }

    /// Packs a block of `source` whose rows are the terms.
    pub fn pack(&mut self, source: &HostView, rows: Range<usize>, columns: Range<usize>) {
        self.gather(source, rows, columns, Some);
    }

    /// The same, where `find` gives the source row of each term, or none for zeros.
    pub fn gather(
        &mut self,
        source: &HostView,
        rows: Range<usize>,
        columns: Range<usize>,
        find: impl Fn(usize) -> Option<usize>,
    ) {
        self.resize(rows.len(), columns.len());
        let depth = self.depth;
        let strip = self.strip;
        let paired = self.format != Format::Floats;
        let packed = self.values.take(depth * self.pitch);
        let line = self.rows.take(self.pitch);
        line[columns.len()..].fill(0.0);
        vectorised(
            #[inline(always)]
            || {
                // A missing row is any row, masked.
                let halves = |row: Option<usize>| {
                    let bytes = source.bytes(row.unwrap_or(0), columns.start, columns.len());
                    (bytemuck::cast_slice::<_, u16>(bytes), if row.is_some() { u16::MAX } else { 0 })
                };
                for (term, row) in rows.clone().step_by(1 + usize::from(paired)).enumerate() {
                    source.prefetch(row + 4, columns.start, columns.len());
                    if paired {
                        source.prefetch(row + 5, columns.start, columns.len());
                        let (firsts, first_mask) = halves(find(row));
                        let (seconds, second_mask) = halves(find(row + 1).filter(|_| row + 1 < rows.end));
                        for ((slot, &first), &second) in line.iter_mut().zip(firsts).zip(seconds) {
                            *slot = pair(first & first_mask, second & second_mask);
                        }
                    } else if let Some(row) = find(row) {
                        source.read(row, columns.start, &mut line[..columns.len()]);
                    } else {
                        line.fill(0.0);
                    }
                    for (index, part) in line.chunks_exact(strip).enumerate() {
                        let slot = &mut packed[(index * depth + term) * strip..][..strip];
                        // Copies of a fixed size are moves; others are calls.
                        for (to, from) in slot.as_chunks_mut::<8>().0.iter_mut().zip(part.as_chunks().0) {
                            *to = std::hint::black_box(*from);
                        }
                    }
                }
            },
        );
        self.round();
    }

    /// Packs `terms` rows of fp32, which `fill(term, zeros)` writes.
    pub fn fill(&mut self, terms: usize, width: usize, fill: impl Fn(usize, &mut [f32])) {
        self.format = Format::Floats;
        self.resize(terms, width);
        let packed = self.values.take(terms * self.pitch);
        let line = self.rows.take(self.pitch);
        for term in 0..terms {
            line.fill(0.0);
            fill(term, &mut line[..width]);
            for (index, part) in line.chunks_exact(self.strip).enumerate() {
                packed[(index * terms + term) * self.strip..][..self.strip].copy_from_slice(part);
            }
        }
    }

    /// Packs a block of `source` whose columns are the terms. Rows past its end are zeros.
    pub fn pack_transposed(&mut self, source: &HostView, rows: Range<usize>, columns: Range<usize>) {
        self.resize(columns.len(), rows.len());
        let (source, columns) = self.format.slots(source, columns);
        let depth = self.depth;
        let strip = self.strip;
        let packed = self.values.take(depth * self.pitch);
        let lines = self.rows.take(8 * depth);
        let end = rows.end.min(source.rows);
        vectorised(
            #[inline(always)]
            || {
                for first in (0..packed.len() / depth).step_by(8) {
                    for (row, line) in (rows.start + first..).zip(lines.chunks_exact_mut(depth)) {
                        source.prefetch(row + 8, columns.start, depth);
                        if row < end { source.read(row, columns.start, line) } else { line.fill(0.0) }
                    }
                    transpose(lines, &mut packed[first / strip * strip * depth + first % strip..], strip);
                }
            },
        );
        self.round();
    }
}

/// Writes each column of eight equal `lines` to `out`, `pitch` after the one before.
#[inline(always)]
fn transpose(lines: &[f32], out: &mut [f32], pitch: usize) {
    let depth = lines.len() / 8;
    #[cfg(target_arch = "x86_64")]
    // A closure here would not be compiled with the caller's instruction set.
    let done = match pulp::x86::V3::try_new() {
        Some(simd) => transpose_by_eights(simd, lines, out, pitch),
        None => 0,
    };
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for term in done..depth {
        for (line, value) in out[term * pitch..][..8].iter_mut().enumerate() {
            *value = lines[line * depth + term];
        }
    }
}

/// Returns the columns done.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_by_eights(simd: pulp::x86::V3, lines: &[f32], out: &mut [f32], pitch: usize) -> usize {
    use std::arch::x86_64::__m256;
    let avx = simd.avx;
    let depth = lines.len() / 8;
    for term in (0..depth / 8 * 8).step_by(8) {
        let mut rows = [avx._mm256_setzero_ps(); 8];
        for (line, row) in rows.iter_mut().enumerate() {
            *row = bytemuck::pod_read_unaligned::<__m256>(bytemuck::cast_slice(&lines[line * depth + term..][..8]));
        }
        let mut quads = rows;
        for half in [0, 4] {
            let a = rows[half];
            let b = rows[half + 1];
            let c = rows[half + 2];
            let d = rows[half + 3];
            let low = avx._mm256_unpacklo_ps(a, b);
            let other_low = avx._mm256_unpacklo_ps(c, d);
            let high = avx._mm256_unpackhi_ps(a, b);
            let other_high = avx._mm256_unpackhi_ps(c, d);
            quads[half] = avx._mm256_shuffle_ps::<0x44>(low, other_low);
            quads[half + 1] = avx._mm256_shuffle_ps::<0xee>(low, other_low);
            quads[half + 2] = avx._mm256_shuffle_ps::<0x44>(high, other_high);
            quads[half + 3] = avx._mm256_shuffle_ps::<0xee>(high, other_high);
        }
        for i in 0..4 {
            let low: [f32; 8] = bytemuck::cast(avx._mm256_permute2f128_ps::<0x20>(quads[i], quads[i + 4]));
            let high: [f32; 8] = bytemuck::cast(avx._mm256_permute2f128_ps::<0x31>(quads[i], quads[i + 4]));
            out[(term + i) * pitch..][..8].copy_from_slice(&low);
            out[(term + i + 4) * pitch..][..8].copy_from_slice(&high);
        }
    }
    depth / 8 * 8
}
