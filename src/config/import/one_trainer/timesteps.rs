//! OneTrainer's distributions of timesteps.

use std::f64::consts::PI;

use super::Family;
use crate::config::import::section::Section;

const STRETCHES: usize = 50;
/// Where the density is taken in each.
const POINTS: usize = 20;

pub fn translate(config: &Section, family: Family) {
    let out = config.out;
    out.imply("min_timestep", (1000.0 * config.number("min_noising_strength", 0.0)).floor());
    out.imply("max_timestep", (1000.0 * config.number("max_noising_strength", 1.0)).floor());
    let kind = config.text_or("timestep_distribution", "UNIFORM");
    let [weight, bias] = ["noising_weight", "noising_bias"].map(|key| config.number(key, 0.0));
    let is_dynamic = config.is_on("dynamic_timestep_shifting", false) && !family.is_unet();
    let shift = config.number("timestep_shift", 1.0);
    // With the shift of an image of 1024x1024.
    let (by_size, usual_shift) = match family {
        Family::Qwen => ("qwen_shift", 2.0),
        Family::Krea2 => ("krea2_shift", 0.906_25_f64.exp()),
        _ => ("flux_shift", 1.15_f64.exp()),
    };
    let sampling = match (kind.as_str(), family.is_unet(), is_dynamic) {
        ("UNIFORM", true, _) if shift == 1.0 => return,
        ("UNIFORM", false, true) => format!("uniform_{by_size}"),
        ("UNIFORM", false, false) => "sigma".to_owned(),
        ("LOGIT_NORMAL", false, _) if bias == 0.0 => {
            out.imply("sigmoid_scale", weight + 1.0);
            if is_dynamic { by_size } else { "shift" }.to_owned()
        }
        ("HEAVY_TAIL", false, false) => {
            out.set("weighting_scheme", "mode");
            out.set("mode_scale", weight);
            "sigma".to_owned()
        }
        _ => {
            if is_dynamic {
                out.warn(
                    "dynamic_timestep_shifting",
                    &format!("shifts {kind} as for an image of 1024x1024, whatever its size"),
                );
            }
            let shift = if is_dynamic { usual_shift } else { shift };
            return match stretches(&kind, weight, bias, shift) {
                Some(density) => out.set("timestep_density", density),
                None => config.refuse_for("timestep_distribution", &kind, "timestep_sampling"),
            };
        }
    };
    out.set("timestep_sampling", sampling);
    out.imply("discrete_flow_shift", shift);
}

/// How likely each stretch of the timesteps is, from clean to noisy.
fn stretches(kind: &str, weight: f64, bias: f64, shift: f64) -> Option<Vec<f64>> {
    let unshifted = |place: f64| place / (shift - shift * place + place);
    let density = |place: f64| {
        let plain = unshifted(place);
        let own = match kind {
            "UNIFORM" => 1.0,
            "LOGIT_NORMAL" => {
                let deviations = ((plain / (1.0 - plain)).ln() - bias) / (weight + 1.0);
                (-deviations * deviations / 2.0).exp() / (plain * (1.0 - plain))
            }
            "BETA" => plain.powf(weight.max(1e-4) - 1.0) * (1.0 - plain).powf(bias.max(1e-4) - 1.0),
            "COS_MAP" => 2.0 / (PI * (1.0 - 2.0 * plain + 2.0 * plain * plain)),
            "SIGMOID" => (1.0 + (-weight * (unshifted(plain) - bias - 0.5)).exp()).recip(),
            "INVERTED_PARABOLA" => (2.0 - weight * (plain - bias - 0.5).powi(2)).max(0.0),
            _ => return None,
        };
        Some(own * shift / (shift - shift * place + place).powi(2))
    };
    let count = STRETCHES * POINTS;
    let points = (0..count).map(|point| density((point as f64 + 0.5) / count as f64)).collect::<Option<Vec<_>>>()?;
    let mean = points.iter().sum::<f64>() / STRETCHES as f64;
    Some(points.chunks(POINTS).map(|own| (own.iter().sum::<f64>() / mean * 1e3).round() / 1e3).collect())
}
