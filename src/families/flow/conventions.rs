//! How a flow family draws its noise and its sigmas.

use super::FlowSchedule;
use crate::components::{Components, SCHEDULER};
use crate::error::Result;
use crate::networks::dit::patches;
use crate::networks::{Image, Size};

/// Where the scripts and the pipelines of two families differ.
#[derive(Clone, Copy)]
pub struct FlowConventions {
    pub schedule: FlowSchedule,
    /// It trains on the mean of an image's latents, and not on a sample of them. So does every pair of images.
    pub trains_on_means: bool,
    /// Latents along the side of a token.
    pub token_side: usize,
    /// As in `SigmaSchedule`.
    pub arrange_noise: fn(Size, &[f32]) -> Image,
}

impl FlowConventions {
    /// A single file gets the `published` schedule. ComfyUI has its own shift, and a table of so many sigmas.
    pub fn usual(
        components: &Components,
        published: FlowSchedule,
        comfyui_shift: f64,
        comfyui_sigmas: f64,
    ) -> Result<Self> {
        let schedule = components.source.json(SCHEDULER)?.unwrap_or(published);
        Ok(Self::of(schedule.in_comfyui(comfyui_shift, comfyui_sigmas)))
    }

    pub fn of(schedule: FlowSchedule) -> Self {
        Self { schedule, trains_on_means: false, token_side: patches::SIDE, arrange_noise: Image::from_planes }
    }
}
