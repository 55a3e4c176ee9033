//! Turns an example into the denoiser's input, its target and its weight, as kohya does.
//!
//! kohya draws random strengths and coarse noise once for a batch. Here each sample draws its own,
//! so that accumulation trains what a larger batch trains.

use rand::Rng;
use rand_distr::StandardNormal;

use super::LATENT_CHANNELS as CHANNELS;
use super::noise_schedule::NoiseSchedule;
use crate::config::LossPlan;
use crate::families::{Example, timesteps};
use crate::networks::{Image, Size};
use crate::random::{Key, Purpose};

pub struct Noised {
    pub timestep: usize,
    pub input: Image,
    pub target: Image,
}

fn add_scaled(values: &mut [f32], scale: f32, added: impl IntoIterator<Item = f32>) {
    values.iter_mut().zip(added).for_each(|(value, added)| *value += scale * added);
}

pub fn add_noise(example: &Example, schedule: &NoiseSchedule, plan: &LossPlan) -> Noised {
    let Example { distribution, key, .. } = example;
    let size = example.distribution.size;
    let clean = distribution.sampled(Some(*key)).values;

    let mut noise = key.normal(Purpose::Noise, clean.len());
    if plan.offset.0 > 0.0 {
        let mut generator = key.generator(Purpose::NoiseOffset);
        let strength = plan.offset.sample(&mut generator);
        let shifts: [f32; CHANNELS] = std::array::from_fn(|channel| {
            let mean = clean.iter().skip(channel).step_by(CHANNELS).sum::<f32>() / size.area() as f32;
            (strength + plan.adaptive_offset * mean.abs()).max(0.0) * generator.sample::<f32, _>(StandardNormal)
        });
        add_scaled(&mut noise, 1.0, shifts.into_iter().cycle());
    }
    if let Some((levels, discount)) = plan.multires {
        add_coarse_noise(&mut noise, size, levels, discount, *key);
    }

    let timestep = draw_timestep(plan, schedule.timesteps() - 1, *key);
    let (of_clean, of_noise) = schedule.mixture(timestep);
    let mix = |a: f32, b: f32| clean.iter().zip(&noise).map(|(clean, noise)| a * clean + b * noise).collect::<Vec<_>>();
    let mut input = mix(of_clean, of_noise);
    if plan.perturbation.0 > 0.0 {
        let mut generator = key.generator(Purpose::Perturbation);
        add_scaled(
            &mut input,
            of_noise * plan.perturbation.sample(&mut generator),
            generator.sample_iter(StandardNormal),
        );
    }
    let image = |values| Image { size, channels: CHANNELS, values };
    Noised {
        timestep,
        input: image(input),
        target: image(if schedule.predicts_velocity { mix(-of_noise, of_clean) } else { noise }),
    }
}

fn draw_timestep(plan: &LossPlan, last: usize, key: Key) -> usize {
    let mut generator = key.generator(Purpose::Timestep);
    let range = plan.timesteps.start.min(last)..plan.timesteps.end.min(last + 1);
    if plan.bias.is_none() && plan.density.is_empty() {
        return generator.random_range(range);
    }
    let share = timesteps::share(plan, &mut generator, Rng::random);
    (range.start + (share * range.len() as f64) as usize).min(range.end - 1)
}

/// Adds ever coarser noise, enlarged bilinearly, and brings the sum back to a deviation of one.
fn add_coarse_noise(noise: &mut [f32], size: Size, levels: usize, discount: f32, key: Key) {
    let mut generator = key.generator(Purpose::CoarseNoise);
    for level in 0..levels as i32 {
        let shrink = generator.random_range(2.0..4.0_f32).powi(level);
        let [width, height] = [size.width, size.height].map(|side| ((side as f32 / shrink) as usize).max(1));
        let coarse: Vec<f32> = (&mut generator).sample_iter(StandardNormal).take(width * height * CHANNELS).collect();
        let neighbours = |position: usize, fine: usize, coarse: usize| {
            let centre = ((position as f32 + 0.5) * coarse as f32 / fine as f32 - 0.5).max(0.0);
            [(centre as usize, 1.0 - centre.fract()), ((centre as usize + 1).min(coarse - 1), centre.fract())]
        };
        for (pixel, values) in noise.chunks_mut(CHANNELS).enumerate() {
            for (y, of_row) in neighbours(pixel / size.width, size.height, height) {
                for (x, of_column) in neighbours(pixel % size.width, size.width, width) {
                    add_scaled(
                        values,
                        discount.powi(level) * of_row * of_column,
                        coarse[(y * width + x) * CHANNELS..].iter().copied(),
                    );
                }
            }
        }
        if width == 1 || height == 1 {
            break;
        }
    }
    let mean = noise.iter().sum::<f32>() / noise.len() as f32;
    let deviation = (noise.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / (noise.len() - 1) as f32).sqrt();
    noise.iter_mut().for_each(|value| *value /= deviation);
}

/// The weight of the loss at `timestep`, and its Huber delta, as `ops::Loss` takes them.
pub fn loss_shape(timestep: usize, schedule: &NoiseSchedule, plan: &LossPlan) -> [f32; 2] {
    let (of_clean, of_noise) = schedule.mixture(timestep);
    let [mut weight, huber_delta] = plan.shape(timestep as f32 / schedule.timesteps() as f32, of_noise / of_clean);
    let ratio = schedule.signal_to_noise(timestep);
    let velocity = schedule.predicts_velocity;
    let capped = ratio.min(1000.0);
    if let Some(gamma) = plan.min_snr_gamma {
        weight *= ratio.min(gamma) / (ratio + f32::from(velocity));
    }
    if plan.like_noise_prediction {
        weight *= capped / (capped + 1.0);
    }
    if plan.debiased {
        weight /= if velocity { capped + 1.0 } else { capped.sqrt() };
    }
    [weight * (1.0 + plan.like_velocity * (capped + 1.0) / capped), huber_delta]
}

#[cfg(test)]
mod tests {
    use super::super::noise_schedule::ScheduleConfig;
    use super::*;
    use crate::config::LossType;
    use crate::device::DType;
    use crate::families::Framing;
    use crate::ops::{Loss, SquareSum, Tape, Var};
    use crate::testing::{assert_close, kohya_cases, on_each_device, options, step_plan};

    fn schedule(toml: &str) -> NoiseSchedule {
        let mut config = ScheduleConfig::default();
        config.reconcile(&options(toml).model("".into(), &mut Default::default()));
        NoiseSchedule::new(&config).unwrap()
    }

    fn numbers(value: &serde_json::Value) -> Vec<f32> {
        serde_json::from_value(value.clone()).unwrap()
    }

    #[test]
    fn timesteps_have_kohyas_weights() {
        for (toml, case) in kohya_cases("weights") {
            for (timestep, expected) in numbers(&case["timesteps"]).into_iter().zip(numbers(&case["weights"])) {
                assert_close(
                    &toml,
                    &loss_shape(timestep as usize, &schedule(&toml), &step_plan(&toml).loss)[..1],
                    &[expected],
                    1e-4,
                );
            }
        }
    }

    on_each_device! {
        fn losses_and_their_gradients_are_kohyas(device) {
            for (toml, case) in kohya_cases("losses") {
                let plan = step_plan(&toml).loss;
                let misses: Vec<_> = numbers(&case["misses"]).into_iter().flat_map(|miss| [miss; 4]).collect();
                let prediction = Var::leaf(device.upload(&misses, 4, DType::F32));
                let rows = misses.len() / 4;
                let shapes = vec![loss_shape(case["timestep"].as_u64().unwrap() as usize, &schedule(&toml), &plan); rows];
                let loss = Loss { prediction: prediction.clone(), targets: device.zeros(rows, 4, DType::F32), shapes, smooth: plan.kind != LossType::L2 };
                let [total] = SquareSum::totals([&[loss.backward(Tape::recording(0), rows as f32, 4.0)]]).unwrap();
                assert_close(&toml, &[total as f32], &[numbers(&case["losses"]).iter().sum()], 1e-5);
                let gradients: Vec<_> = prediction.take_gradient().unwrap().to_vec().unwrap().into_iter().step_by(4).collect();
                assert_close(&toml, &gradients, &numbers(&case["slopes"]), 1e-5);
            }
        }
    }

    /// Over many samples of latents that are all 2: the variance of the target, that of its
    /// channels' means, and that of what the input holds beside the latents and the target.
    fn variances(toml: &str) -> [f32; 3] {
        let size = Size { width: 16, height: 16 };
        let plan = step_plan(toml).loss;
        let schedule = schedule("");
        let distribution = Image { size, channels: 8, values: [[2.0; 4], [0.0; 4]].concat().repeat(size.area()) };
        let mut sums = [0.0; 3];
        let samples = 400;
        for sample in 0..samples {
            let key = Key::new(0, sample, 0);
            let framing = Framing::whole(size);
            let example = Example {
                controls: Vec::new(),
                references: Vec::new(),
                distribution: distribution.clone(),
                caption: String::new(),
                framing,
                key,
                loss_weight: 1.0,
                loss_mask: None,
            };
            let Noised { timestep, input, target } = add_noise(&example, &schedule, &plan);
            let (of_clean, of_noise) = schedule.mixture(timestep);
            let count = target.values.len() as f32;
            assert!(plan.timesteps.contains(&timestep));
            sums[0] += target.values.iter().map(|value| value * value).sum::<f32>() / count;
            sums[1] += (0..4)
                .map(|channel| (target.values.iter().skip(channel).step_by(4).sum::<f32>() * 4.0 / count).powi(2))
                .sum::<f32>()
                / 4.0;
            sums[2] += input
                .values
                .iter()
                .zip(&target.values)
                .map(|(input, noise)| ((input - 2.0 * of_clean) / of_noise - noise).powi(2))
                .sum::<f32>()
                / count;
        }
        sums.map(|sum| sum / samples as f32)
    }

    #[test]
    fn each_kind_of_noise_has_its_strength() {
        let plain = 1.0 / 256.0;
        for (toml, expected) in [
            ("min_timestep = 200\nmax_timestep = 203", [1.0, plain, 0.0]),
            ("noise_offset = 0.5", [1.25, plain + 0.25, 0.0]),
            ("noise_offset = 0.6\nnoise_offset_random_strength = true", [1.12, plain + 0.12, 0.0]),
            ("noise_offset = 0.1\nadaptive_noise_scale = 0.2", [1.25, plain + 0.25, 0.0]),
            ("ip_noise_gamma = 0.3", [1.0, plain, 0.09]),
            ("ip_noise_gamma = 0.3\nip_noise_gamma_random_strength = true", [1.0, plain, 0.03]),
        ] {
            let actual = variances(toml);
            assert!(
                actual
                    .iter()
                    .zip(expected)
                    .all(|(actual, expected)| (actual - expected).abs() <= 0.12 * expected + 1e-6),
                "{toml}: {actual:?}"
            );
        }
        let [whole, of_means, _] = variances("multires_noise_iterations = 6\nmultires_noise_discount = 0.8");
        assert!((whole - 1.0).abs() < 0.1 && of_means > 10.0 * plain, "{whole} {of_means}");
    }
}
