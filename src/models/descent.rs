//! The noise levels through which a sampler goes.

use super::{Image, Size};

#[derive(Clone, Copy, Debug)]
pub struct NoiseLevel {
    pub sigma: f32,
    pub timestep: f32,
}

/// One step of a sampler.
#[derive(Clone, Copy, Debug)]
pub struct Stride {
    pub from: NoiseLevel,
    /// The sigma at which it ends.
    pub to: f32,
    /// What the latents are then multiplied by, if the next stride does not start there.
    pub carry: f32,
}

/// The way from noise to a picture.
pub struct Descent {
    /// What unit noise is multiplied by, to start.
    pub start: f32,
    pub strides: Vec<Stride>,
    /// What the clean latents are multiplied by at a sigma.
    pub signal: fn(f32) -> f32,
    /// Makes latents of a size from noise, in the order in which the family's pipeline draws it.
    pub arrange_noise: fn(Size, &[f32]) -> Image,
}

impl Descent {
    /// Through `levels`, from the most noise to the least, and then to none.
    pub(super) fn through(start: f32, levels: &[NoiseLevel]) -> Self {
        let ends = levels.iter().skip(1).map(|level| level.sigma).chain([0.0]);
        Self {
            start,
            signal: |_| 1.0,
            arrange_noise: Image::from_planes,
            strides: levels.iter().zip(ends).map(|(&from, to)| Stride { from, to, carry: 1.0 }).collect(),
        }
    }
}
