//! One large picture held as bands of lines, for a network that does not train.
//!
//! No buffer holds the whole, and each band is freed as soon as it has been read. The result is
//! that of the whole picture: norms use its statistics, and convolutions see across the seams.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Conv, PictureNorm, Pictures, Resize, Step};
use crate::device::Tensor;
use crate::error::Result;
use crate::ops::{Grid, Window, copy};

#[derive(Clone)]
pub struct Bands(VecDeque<Pictures>);

fn lines(band: &Pictures, lines: Range<usize>) -> Pictures {
    let rows = lines.start * band.grid.width..lines.end * band.grid.width;
    Pictures { pixels: band.pixels.value.slice_rows(rows).into(), grid: Grid { height: lines.len(), ..band.grid } }
}

/// `parts` one under the other, each written by `write(part, its place)`.
fn stack(parts: &[&Pictures], write: impl Fn(&Tensor, &Tensor)) -> Pictures {
    let (first, height) = (&parts[0].pixels.value, parts.iter().map(|part| part.grid.height).sum());
    let grid = Grid { height, ..parts[0].grid };
    let (whole, mut row) = (first.device().empty(grid.rows(), first.columns(), first.dtype()), 0);
    for part in parts {
        write(&part.pixels.value, &whole.slice_rows(row..row + part.grid.rows()));
        row += part.grid.rows();
    }
    Pictures { pixels: whole.into(), grid }
}

impl Bands {
    /// At most `count` bands, whose heights are multiples of `grain`.
    pub fn split(picture: &Pictures, count: usize, grain: usize) -> Self {
        let height = picture.grid.height;
        let band = height.div_ceil(count).next_multiple_of(grain);
        Self((0..height).step_by(band).map(|first| lines(picture, first..height.min(first + band))).collect())
    }

    pub fn join(self) -> Pictures {
        match &self.0.iter().collect::<Vec<_>>()[..] {
            [only] => (*only).clone(),
            several => stack(several, copy),
        }
    }

    /// Applies `norm`, if any, and then `conv`.
    pub fn convolve(
        mut self,
        step: &Step,
        norm: Option<&PictureNorm>,
        conv: &Conv,
        resize: Resize,
        mut addend: Option<Self>,
    ) -> Result<Self> {
        let norm = match norm {
            Some(PictureNorm::Groups(norm)) => Some(&norm.0),
            Some(of_pixels) => {
                self.0.iter_mut().for_each(|band| *band = of_pixels.forward(step, band));
                None
            }
            None => None,
        };
        let moments = norm
            .map(|norm| norm.moments_of_parts(&self.0.iter().map(|band| &band.pixels.value).collect::<Vec<_>>()))
            .transpose()?;
        let write = |part: &Tensor, place: &Tensor| match norm.zip(moments.as_ref()) {
            Some((norm, moments)) => norm.apply(part, moments, place),
            None => copy(part, place),
        };
        let window = |grid| conv.window(grid, resize);
        let (mut done, mut above) = (VecDeque::new(), None);
        while let Some(band) = self.0.pop_front() {
            let (own, below) = (window(band.grid), self.0.front().map(|next| lines(next, 0..1)));
            let parts: Vec<_> = [above.as_ref(), Some(&band), below.as_ref()].into_iter().flatten().collect();
            let input = if parts.len() == 1 && norm.is_none() { band.clone() } else { stack(&parts, write) };
            let window = Window { out: own.out, skip: usize::from(above.is_some()) << own.shift, ..window(input.grid) };
            above = below.map(|_| stack(&[&lines(&band, band.grid.height - 1..band.grid.height)], copy));
            drop(band);
            let added = addend.as_mut().and_then(|addend| addend.0.pop_front());
            done.push_back(conv.over(step, &input, window, added.as_ref().map(|added| &added.pixels)));
        }
        Ok(Self(done))
    }
}
