//! Samplers follow diffusers' schedulers, and the schedules are ComfyUI's.

use std::fs;

use serde_json::{Map, Value};

use super::{Request, denoise};
use crate::config::{LossPlan, SamplePrompt, Sampler, Schedule};
use crate::device::Device;
use crate::error::Result;
use crate::families::{Checkpoint, Conditions, Example, FamilySpec, Model, Predictor, SigmaSchedule};
use crate::networks::{Image, Size};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::Loss;
use crate::precision::Policy;
use crate::progress::Silent;
use crate::testing::{assert_close, copy_folder, fixture, fixture_path, options};
use crate::weights::read_json;

fn request(toml: &str, spec: FamilySpec) -> Request {
    let usual = options(toml).usual_prompt((72, 56), &mut Default::default());
    Request::new(&SamplePrompt { text: "a photo of a cat".into(), steps: Some(7), ..usual }, 7, spec)
}

#[test]
fn each_sampler_follows_diffusers_scheduler() {
    let file = fixture("samplers.safetensors");
    let folder = tempfile::tempdir().unwrap();
    let changes: Vec<Map<String, Value>> = serde_json::from_str(&file.metadata["configs"]).unwrap();
    for (index, changes) in changes.into_iter().enumerate() {
        let model = folder.path().join(index.to_string());
        copy_folder(&fixture_path("sdxl"), &model);
        let path = model.join("scheduler/scheduler_config.json");
        let config: Map<_, _> = read_json::<Map<_, _>>(&path).unwrap().into_iter().chain(changes).collect();
        fs::write(path, Value::from(config).to_string()).unwrap();

        let family = Checkpoint::open(&model.into(), &Silent).unwrap().family;
        let model = family.whole_model(&Loader::new(&Device::cpu(), Policy::FULL)).unwrap();
        for sampler in ["euler", "euler_a", "ddim", "dpmpp_2m"] {
            let name = format!("{sampler}.{index}");
            let request = request(&format!("sample_sampler = '{sampler}'"), family.spec());
            let latents = denoise(&*model, &Adapters::default(), family.spec(), &request, &Silent).unwrap();
            let expected = Image::from_planes(latents.size, &file.get(&name).unwrap().to_vec());
            // From a sigma of 4096, the first step cancels three of fp32's digits.
            assert_close(&name, &latents.values, &expected.values, if index == 1 { 1e-3 } else { 1e-5 });
        }
    }
}

#[test]
fn each_schedule_has_comfyuis_sigmas() {
    let file = fixture("samplers.safetensors");
    assert_eq!(file.under("levels.").count(), 18);
    for (name, expected) in file.under("levels.") {
        let [_, schedule, steps, zero_snr] = name.split('.').collect::<Vec<_>>()[..] else { panic!("{name}") };
        let toml = format!("sample_schedule = '{schedule}'\nzero_terminal_snr = {zero_snr}");
        let plan = options(&toml).model(fixture_path("sdxl.safetensors"), &mut Default::default());
        let loader = Loader::new(&Device::cpu().meta(), Policy::FULL);
        let family = Checkpoint::open(&plan, &Silent).unwrap().family;
        let model = family.whole_model(&loader).unwrap();
        let request = request(&toml, family.spec());
        let expected = expected.to_vec();
        let steps_taken = model.sigmas(request.size, steps.parse().unwrap(), request.sampler, request.schedule).steps;
        let (sigmas, timesteps) = expected.split_at(expected.len() / 2);
        assert_eq!(steps_taken.len(), sigmas.len());
        for ((step, sigma), &timestep) in steps_taken.iter().zip(sigmas).zip(timesteps) {
            assert!((step.from.sigma / sigma - 1.0).abs() < 1e-4, "{name}: {step:?} is not at {sigma}");
            // Halfway between two timesteps, rounding decides.
            let is_tie = schedule == "normal" && steps == "7" && (step.from.timestep - timestep).abs() == 1.0;
            assert!(step.from.timestep == timestep || is_tie, "{name}: {step:?} is not at {timestep}");
        }
    }
}

/// A model's sigmas, with the sine of the latents for its prediction.
struct Sine(Box<dyn Model>);

impl Model for Sine {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss> {
        self.0.loss(step, batch, plan)
    }

    fn sigmas(&self, latents: Size, steps: usize, sampler: Sampler, schedule: Option<Schedule>) -> SigmaSchedule {
        self.0.sigmas(latents, steps, sampler, schedule)
    }

    fn predictor<'m>(&'m self, _: &'m Adapters, _: Conditions) -> Result<Predictor<'m>> {
        Ok(Box::new(|latents, _, _| Ok(latents.values.iter().map(|value| value.sin()).collect())))
    }
}

#[test]
fn a_flow_models_ancestral_steps_are_comfyuis() {
    let family = Checkpoint::open(&fixture_path("flux/dev").into(), &Silent).unwrap().family;
    let model = Sine(family.whole_model(&Loader::new(&Device::cpu().meta(), Policy::FULL)).unwrap());
    let request = request("sample_sampler = 'euler_a'\nsample_schedule = 'simple'", family.spec());
    let request = Request { size: Size { width: 16, height: 16 }, ..request };
    let latents = denoise(&model, &Adapters::default(), family.spec(), &request, &Silent).unwrap();
    let expected: Vec<f32> =
        serde_json::from_value(read_json::<Value>(&fixture_path("flow.json")).unwrap()["euler_a"].take()).unwrap();
    assert_close("latents", &latents.values, &Image::from_planes(latents.size, &expected).values, 1e-5);
}
