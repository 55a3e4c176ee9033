//! The sigmas through which a sampler goes.

use crate::networks::{Image, Size};

#[derive(Clone, Copy, Debug)]
pub struct Timestep {
    pub sigma: f32,
    pub timestep: f32,
}

/// One step of a sampler.
#[derive(Clone, Copy, Debug)]
pub struct SigmaStep {
    pub from: Timestep,
    /// The sigma at which it ends.
    pub to: f32,
    /// What the latents are then multiplied by, if the next stride does not start there.
    pub carry: f32,
}

/// The way from noise to an image.
pub struct SigmaSchedule {
    /// What unit noise is multiplied by, to start.
    pub start: f32,
    pub steps: Vec<SigmaStep>,
    /// What the clean latents are multiplied by at a sigma.
    pub signal: fn(f32) -> f32,
    /// Makes latents of a size from noise, in the order in which the family's pipeline draws it.
    pub arrange_noise: fn(Size, &[f32]) -> Image,
}

impl SigmaSchedule {
    /// Through `timesteps`, from the most noise to the least, and then to none.
    pub(super) fn through(start: f32, timesteps: &[Timestep]) -> Self {
        let ends = timesteps.iter().skip(1).map(|at| at.sigma).chain([0.0]);
        Self {
            start,
            signal: |_| 1.0,
            arrange_noise: Image::from_planes,
            steps: timesteps.iter().zip(ends).map(|(&from, to)| SigmaStep { from, to, carry: 1.0 }).collect(),
        }
    }
}
