//! One large image held as tiles of lines, for a network that does not train.
//!
//! No buffer holds the whole, and each tile is freed as soon as it has been read. The result is
//! that of the whole image: norms use its statistics, and convolutions see across the seams.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Conv, FeatureMaps, FeatureNorm, Resize, Step};
use crate::device::Tensor;
use crate::error::Result;
use crate::ops::{Grid, Window, add, copy};

#[derive(Clone)]
pub struct Tiles(VecDeque<FeatureMaps>);

fn lines(tile: &FeatureMaps, lines: Range<usize>) -> FeatureMaps {
    let rows = lines.start * tile.grid.width..lines.end * tile.grid.width;
    FeatureMaps { pixels: tile.pixels.value.slice_rows(rows).into(), grid: Grid { height: lines.len(), ..tile.grid } }
}

/// `parts` one under the other, each written by `write(part, its place)`.
fn stack(parts: &[&FeatureMaps], write: impl Fn(&Tensor, &Tensor)) -> FeatureMaps {
    let first = &parts[0].pixels.value;
    let height = parts.iter().map(|part| part.grid.height).sum();
    let grid = Grid { height, ..parts[0].grid };
    let whole = first.device().empty(grid.rows(), first.columns(), first.dtype());
    let mut row = 0;
    for part in parts {
        write(&part.pixels.value, &whole.slice_rows(row..row + part.grid.rows()));
        row += part.grid.rows();
    }
    FeatureMaps { pixels: whole.into(), grid }
}

impl Tiles {
    /// At most `count` tiles, whose heights are multiples of `grain`.
    pub fn split(image: &FeatureMaps, count: usize, grain: usize) -> Self {
        let height = image.grid.height;
        let tile = height.div_ceil(count).next_multiple_of(grain);
        Self((0..height).step_by(tile).map(|first| lines(image, first..height.min(first + tile))).collect())
    }

    pub fn join(self) -> FeatureMaps {
        match &self.0.iter().collect::<Vec<_>>()[..] {
            [only] => (*only).clone(),
            several => stack(several, copy),
        }
    }

    /// Adds to each tile what `change` makes of that of `other`.
    pub fn plus(self, step: &Step, other: Self, change: impl Fn(&FeatureMaps) -> FeatureMaps) -> Self {
        let sum = |(own, other): (FeatureMaps, _)| own.with(add(step.tape, &own.pixels, &change(&other).pixels, 1.0));
        Self(self.0.into_iter().zip(other.0).map(sum).collect())
    }

    /// Applies `norm`, if any, and then `conv`.
    pub fn convolve(
        mut self,
        step: &Step,
        norm: Option<&FeatureNorm>,
        conv: &Conv,
        resize: Resize,
        mut addend: Option<Self>,
    ) -> Result<Self> {
        let norm = match norm {
            Some(FeatureNorm::Groups(norm)) => Some(&norm.0),
            Some(of_pixels) => {
                self.0.iter_mut().for_each(|tile| *tile = of_pixels.forward(step, tile));
                None
            }
            None => None,
        };
        let moments = norm
            .map(|norm| norm.moments_of_parts(&self.0.iter().map(|tile| &tile.pixels.value).collect::<Vec<_>>()))
            .transpose()?;
        let write = |part: &Tensor, place: &Tensor| match norm.zip(moments.as_ref()) {
            Some((norm, moments)) => norm.apply(part, moments, place),
            None => copy(part, place),
        };
        let window = |grid| conv.window(grid, resize);
        let mut done = VecDeque::new();
        let mut above = None;
        while let Some(tile) = self.0.pop_front() {
            let own = window(tile.grid);
            let below = self.0.front().map(|next| lines(next, 0..1));
            let parts: Vec<_> = [above.as_ref(), Some(&tile), below.as_ref()].into_iter().flatten().collect();
            let input = if parts.len() == 1 && norm.is_none() { tile.clone() } else { stack(&parts, write) };
            let window = Window { out: own.out, skip: usize::from(above.is_some()) << own.shift, ..window(input.grid) };
            above = below.map(|_| stack(&[&lines(&tile, tile.grid.height - 1..tile.grid.height)], copy));
            drop(tile);
            let added = addend.as_mut().and_then(|addend| addend.0.pop_front());
            done.push_back(conv.over(step, &input, window, added.as_ref().map(|added| &added.pixels)));
        }
        Ok(Self(done))
    }
}
