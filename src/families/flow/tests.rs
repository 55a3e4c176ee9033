//! Sigmas and losses are kohya's, and schedules and ancestral steps are ComfyUI's.

use serde_json::Value;

use super::FlowSchedule;
use super::loss::{level, loss_shape, target};
use crate::config::LossType;
use crate::testing::{assert_close, fixture_path, options, step_plan};
use crate::weights::read_json;

fn expected() -> Value {
    read_json(&fixture_path("flow.json")).unwrap()
}

fn numbers(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn sigmas_and_losses_are_kohyas() {
    let clean = 0.7;
    let noise = -0.4;
    let predicted = 0.25;
    for case in expected()["kohya"].as_array().unwrap() {
        let toml = toml::to_string(&case["options"]).unwrap();
        let plan = step_plan(&toml).loss;
        let samples = [(0.0304, -1.3), (0.4107, 0.2), (0.9702, 1.9)];
        let sigmas = samples.map(|(uniform, normal)| level(&plan.flow, 24 * 24, uniform, normal) as f32);
        assert_close(&toml, &sigmas, &numbers(&case["sigmas"]), 1e-6);
        let losses = sigmas.map(|sigma| {
            let input = (1.0 - sigma) * clean + sigma * noise;
            let miss = predicted - target(plan.flow.prediction, sigma, input, noise - clean);
            let [weight, huber_delta] = loss_shape(sigma, &plan);
            weight * lorakiln_shaders::loss::loss_and_gradient(miss, huber_delta, plan.kind != LossType::L2).0
        });
        assert_close(&toml, &losses, &numbers(&case["losses"]), 1e-5);
    }
}

#[test]
fn each_schedule_has_comfyuis_sigmas() {
    for (name, levels) in expected()["levels"].as_object().unwrap() {
        let (model, schedule) = name.split_once(' ').unwrap();
        let schedule =
            options(&format!("sample_schedule = '{schedule}'")).usual_prompt((0, 0), &mut Default::default()).schedule;
        let own = if model == "dev" { FlowSchedule::BY_SIZE } else { FlowSchedule::UNSHIFTED };
        let sigmas: Vec<_> = own.sigmas(100, 7, schedule).steps.iter().map(|step| step.from.sigma).collect();
        assert_close(name, &sigmas, &numbers(levels), 1e-6);
    }
}
