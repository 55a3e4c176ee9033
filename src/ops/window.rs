//! The geometry of convolutions.

/// The size of each of a batch of images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub samples: usize,
    pub height: usize,
    pub width: usize,
}

impl Grid {
    pub fn rows(self) -> usize {
        self.samples * self.height * self.width
    }
}

/// A square window sliding over images.
///
/// Tap `t` of output `o` looks at position `o * stride + t - pad` of `stretched`, which is pixel
/// `position >> shift` of `source`. With `gaps`, odd positions hold zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub source: Grid,
    pub stretched: Grid,
    pub out: Grid,
    pub size: usize,
    pub stride: usize,
    pub pad: usize,
    /// Positions above the first output, in a tile that starts with a line of the tile before.
    pub skip: usize,
    pub shift: usize,
    pub gaps: bool,
}

impl Window {
    /// A stride of one, padded to keep the size.
    pub fn same(grid: Grid, size: usize) -> Self {
        Self {
            source: grid,
            stretched: grid,
            out: grid,
            size,
            stride: 1,
            pad: size / 2,
            skip: 0,
            shift: 0,
            gaps: false,
        }
    }

    /// A stride of two, with `pad` before the image and one after it.
    pub fn halving(grid: Grid, size: usize, pad: usize) -> Self {
        let halve = |side: usize| (side + pad + 1 - size) / 2 + 1;
        let out = Grid { height: halve(grid.height), width: halve(grid.width), ..grid };
        Self { out, stride: 2, pad, ..Self::same(grid, size) }
    }

    /// Nearest-neighbour upsampling to `out`, twice the size or one less, and then a stride of one.
    pub fn doubling(source: Grid, out: Grid, size: usize) -> Self {
        Self { source, shift: 1, ..Self::same(out, size) }
    }

    /// The window that carries a gradient from `out` back to `stretched`, with its taps reversed.
    pub fn reversed(self) -> Self {
        let shift = self.stride - 1;
        let stretched = Grid { height: self.out.height << shift, width: self.out.width << shift, ..self.out };
        let pad = self.size - 1 - self.pad;
        Self {
            source: self.out,
            stretched,
            out: self.stretched,
            size: self.size,
            stride: 1,
            pad,
            skip: 0,
            shift,
            gaps: shift > 0,
        }
    }

    /// Whether each output reads just the pixel in its own place.
    pub fn is_identity(&self) -> bool {
        self.size == 1 && self.stride == 1 && self.shift == 0 && self.skip == 0 && self.out == self.source
    }

    /// If it upsamples, the window over the copies of each source pixel.
    pub fn copies(self) -> Option<Self> {
        (self.shift > 0).then(|| Self { out: self.source, stride: 2, pad: 0, ..Self::same(self.stretched, 2) })
    }

    /// The source row that `tap` of output row `row` reads.
    pub fn source_row(&self, row: usize, tap: usize) -> Option<usize> {
        let line = row / self.out.width;
        let y = (line % self.out.height * self.stride + tap / self.size + self.skip).checked_sub(self.pad)?;
        let x = (row % self.out.width * self.stride + tap % self.size).checked_sub(self.pad)?;
        let inside = y < self.stretched.height && x < self.stretched.width && !(self.gaps && (y | x) & 1 == 1);
        let source_line = line / self.out.height * self.source.height + (y >> self.shift);
        inside.then_some(source_line * self.source.width + (x >> self.shift))
    }
}
