//! Compares the gradients of new tokens with those of diffusers and transformers.

use crate::adapters::Network;
use crate::config::Precision;
use crate::device::Device;
use crate::families::Checkpoint;
use crate::families::parity::{backward, compare_gradients, denoiser, family, images, loader};
use crate::nn::Step;
use crate::ops::Tape;
use crate::testing::{assert_close, fixture, fixture_path, on_each_device, step_plan};
use crate::weights::Weights;

/// A family's step in `fixtures/pivotal`, with a network that starts from its tokens.
pub struct Case {
    pub expected: Weights,
    pub prompts: Vec<String>,
    pub network: Network,
}

impl Case {
    pub fn new(name: &str, checkpoint: &Checkpoint, device: &Device) -> Self {
        let expected = fixture(&format!("pivotal/{name}-step.safetensors"));
        let tokens = checkpoint.open_tokens(&fixture_path(&format!("pivotal/{name}_emb.safetensors"))).unwrap();
        let network = Network::new(device, &checkpoint.targets, &step_plan("train_text_encoder_ti = true").network, 0);
        let prompts = serde_json::from_str(&expected.metadata["prompts"]).unwrap();
        Self { expected, prompts, network: network.unwrap().with_tokens(device, Some(tokens)) }
    }

    pub fn compare_gradients(&self, loss_scale: f32, bounds: [f64; 2]) {
        let chunks = Vec::from_iter(self.network.parameters.chunks().iter().flat_map(|own| own.gradients().cloned()));
        let mut gradients = self.network.tokens.as_ref().unwrap().export(&chunks).unwrap();
        gradients.retain(|saved| saved.name != "t5xxl");
        compare_gradients(&self.expected, gradients, loss_scale, bounds);
    }
}

fn compare_step(device: &Device, precision: Precision, loss_scale: f32, bounds: [f64; 2]) {
    for (name, inputs) in [("sdxl", "step.safetensors"), ("sd15", "sd15-step.safetensors")] {
        let family = family(&format!("{name}.safetensors"), "");
        let inputs = fixture(inputs);
        let model = denoiser(&family, &loader(device, precision));
        let case = Case::new(name, &Checkpoint::check(Box::new(family)).unwrap(), device);
        let [timesteps, sizes] =
            ["timesteps", "sizes"].map(|key| inputs.get(key).map_or(Vec::new(), |own| own.to_vec()));

        let tape = Tape::recording(usize::MAX);
        let step = Step::plain(&tape, &case.network.adapters);
        let text = model.encode_text(&step, &[&case.prompts[0], &case.prompts[1]]).unwrap();
        let predicted = model.predict(&step, &images(&inputs, "noisy"), &timesteps, &text, sizes.as_chunks().0).pixels;
        let loss = backward(tape, predicted, &inputs, loss_scale);
        assert_close("loss", &[loss], &case.expected.get("loss").unwrap().to_vec(), bounds[0]);
        case.compare_gradients(loss_scale, bounds);
    }
}

on_each_device! {
    fn new_tokens_gradients_match_in_fp32(device) {
        compare_step(&device, Precision::Fp32, 1.0, [1e-4, 1e-4]);
    }

    fn new_tokens_gradients_match_in_fp16(device) {
        compare_step(&device, Precision::Fp16, 1024.0, [2e-2, 1e-1]);
    }
}
