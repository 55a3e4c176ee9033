//! Where a convolution finds each of its inputs.

use cubecl::prelude::*;

/// A square window sliding over images that are stored a pixel a row.
///
/// Tap `t` of output `o` looks at position `o * stride + t - pad`, which is source pixel
/// `position >> shift`; positions with a bit of `gaps` set hold zero. A plain matmul is a window
/// of one tap over images of one pixel.
#[derive(CubeLaunch, CubeType)]
pub struct Window {
    pub source_height: usize,
    pub source_width: usize,
    /// The positions that exist, after the source is stretched by `shift`.
    pub height: usize,
    pub width: usize,
    pub out_height: usize,
    pub out_width: usize,
    pub size: usize,
    pub stride: usize,
    pub pad: usize,
    /// Positions above the first output, in a tile that starts with a line of the tile before.
    pub skip: usize,
    pub shift: usize,
    pub gaps: usize,
}

#[cube]
impl Window {
    /// The source row that `tap` of output row `row` reads, and whether there is one.
    pub fn source_row(&self, row: usize, tap: usize) -> (bool, usize) {
        let line = row / self.out_width;
        let y = line % self.out_height * self.stride + tap / self.size + self.skip;
        let x = row % self.out_width * self.stride + tap % self.size;
        let past_pad = y >= self.pad && x >= self.pad;
        let y = max(y, self.pad) - self.pad;
        let x = max(x, self.pad) - self.pad;
        let inside = past_pad && y < self.height && x < self.width && (y | x) & self.gaps == 0;
        let source_line = line / self.out_height * self.source_height + (y >> self.shift);
        (inside, source_line * self.source_width + (x >> self.shift))
    }
}
