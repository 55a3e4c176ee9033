//! The noise of PyTorch's CPU generator, so that a seed generates what it generates in ComfyUI and diffusers.

use std::f32::consts::TAU;

use rand_mt::Mt;

/// PyTorch turns uniform values into normal ones sixteen at a time, and has another way for fewer.
pub const FEWEST: usize = 16;

pub struct TorchNoise(Mt);

impl TorchNoise {
    pub fn new(seed: u64) -> Self {
        Self(Mt::new(seed as u32))
    }

    /// The next `torch.randn(count)` in fp32, for a `count` of at least `FEWEST`.
    pub fn normal(&mut self, count: usize) -> Vec<f32> {
        let mut uniform = || (self.0.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32;
        let mut values: Vec<f32> = std::iter::repeat_with(&mut uniform).take(count).collect();
        values.as_chunks_mut().0.iter_mut().for_each(box_muller);
        if let Some(last) = values.last_chunk_mut().filter(|_| !count.is_multiple_of(FEWEST)) {
            last.fill_with(uniform);
            box_muller(last);
        }
        values
    }
}

fn box_muller(values: &mut [f32; FEWEST]) {
    let (radii, angles) = values.split_at_mut(FEWEST / 2);
    for (first, second) in radii.iter_mut().zip(angles) {
        let radius = (-2.0 * (1.0 - *first).ln()).sqrt();
        let angle = TAU * *second;
        *first = radius * angle.cos();
        *second = radius * angle.sin();
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{assert_close, fixture};

    #[test]
    fn the_noise_is_pytorchs() {
        for (name, expected) in fixture("noise.safetensors").tensors {
            let (seed, count) = name.split_once('.').unwrap();
            assert_close(
                &name,
                &super::TorchNoise::new(seed.parse().unwrap()).normal(count.parse().unwrap()),
                &expected.to_vec(),
                1e-6,
            );
        }
    }
}
