//! Each kind of adapter against LyCORIS's own modules, on one Linear, one convolution and two norms.

use std::collections::BTreeMap;

use super::{Network, Target};
use crate::config::{Layer, Part};
use crate::device::DType;
use crate::nn::{Builder, Conv, FeatureMaps, GroupNorm, LayerNorm, Linear, Loader, Step};
use crate::ops::{Activation, Grid, Tape, Var};
use crate::precision::{Policy, Role};
use crate::testing::{assert_close, fixture, on_each_device, step_plan};
use crate::weights::{Export, Saved, Stored};

#[derive(serde::Deserialize)]
struct Case {
    layer: String,
    network_dim: usize,
    network_alpha: f32,
    network_args: Vec<String>,
}

enum Tested {
    Linear(Linear),
    Conv(Conv),
    LayerNorm(LayerNorm),
    GroupNorm(GroupNorm),
}

impl Tested {
    fn new(name: &str, builder: &Builder) -> Self {
        match name {
            "linear" => Self::Linear(Linear::new(builder, 32, 24).unwrap()),
            "conv" => Self::Conv(Conv::new(builder, 16, 24, 3).unwrap()),
            "layer_norm" => Self::LayerNorm(LayerNorm::new(builder, 32).unwrap()),
            _ => Self::GroupNorm(GroupNorm::new(builder, 16, 4, 1e-5, Activation::Identity).unwrap()),
        }
    }

    fn forward<'m>(&'m self, step: &Step<'_, 'm>, x: &Var) -> Var {
        let maps = FeatureMaps { pixels: x.clone(), grid: Grid { samples: 2, height: 5, width: 3 } };
        match self {
            Self::Linear(own) => own.forward(step, x),
            Self::Conv(own) => own.forward(step, &maps).pixels,
            Self::LayerNorm(own) => own.forward(step, x),
            Self::GroupNorm(own) => own.forward(step, &maps).pixels,
        }
    }
}

/// `[samples, channels, ...]` as a row for each pixel.
fn channels_last(stored: &Stored) -> Vec<f32> {
    let values = stored.to_vec();
    let channels = stored.shape[1];
    let pixels = stored.shape[2..].iter().product::<usize>();
    (0..values.len())
        .map(|i| values[(i / channels / pixels * channels + i % channels) * pixels + i / channels % pixels])
        .collect()
}

on_each_device! {
    fn outputs_and_gradients_match_lycoris(device) {
        let file = fixture("adapters.safetensors");
        let folder = tempfile::tempdir().unwrap();
        for (name, case) in serde_json::from_str::<BTreeMap<String, Case>>(&file.metadata["cases"]).unwrap() {
            let loader = Loader::new(&device, Policy::FULL);
            let builder = loader.builder(&file, &case.layer, Role::Ordinary);
            let adapted = Tested::new(&case.layer, &builder);
            let site = loader.into_sites().remove(0);
            let targets = [Target { naming: crate::adapters::Naming::Usual, original: None, site, name: name.clone(), part: Part::Denoiser, layer: Some(Layer::Resnet), block: None }];

            // Starting from the file also shows that the options make the shapes that LyCORIS made.
            let prefix = format!("{name}.");
            let factors = file.under(&prefix).filter(|(name, _)| ![".y", ".dx"].iter().any(|end| name.ends_with(end)) && !name.contains(".grad."));
            let factors = factors.map(|(name, stored)| Saved { name: name.clone(), shape: stored.shape.clone(), values: stored.to_vec() });
            let path = folder.path().join("start.safetensors");
            Export::new(factors.collect(), DType::F32).write(&path, Default::default()).unwrap();
            let Case { network_dim, network_alpha, network_args, layer } = case;
            let options = format!("network_dim = {network_dim}\nnetwork_alpha = {network_alpha}\nnetwork_args = {network_args:?}\nnetwork_weights = {path:?}");
            let network = Network::new(&device, &targets, &step_plan(&format!("network_module = 'lycoris.kohya'\n{options}")).network, 0).unwrap();

            let tensor = |name: String| file.get(&name).unwrap();
            let upload = |stored: &Stored| device.upload(&channels_last(stored), stored.shape[1], DType::F32);
            let tape = Tape::recording(0);
            let x = Var::leaf(upload(tensor(format!("{layer}.x"))));
            let step = Step::plain(&tape, &network.adapters);
            let y = adapted.forward(&step, &x);
            assert_close(&name, &y.value.to_vec().unwrap(), &channels_last(tensor(format!("{name}.y"))), 1e-5);
            tape.backward(y, upload(tensor(format!("{layer}.dy"))));
            assert_close(&format!("{name}.dx"), &x.take_gradient().unwrap().to_vec().unwrap(), &channels_last(tensor(format!("{name}.dx"))), 1e-5);
            if name.ends_with("_limited") {
                continue;
            }
            let gradients = network.export_gradients().unwrap();
            assert_eq!(gradients.len(), file.under(&format!("{name}.grad.")).count());
            for gradient in gradients {
                let expected = tensor(gradient.name.replacen('.', ".grad.", 1));
                assert_eq!(gradient.shape, expected.shape);
                assert_close(&gradient.name, &gradient.values, &expected.to_vec(), 1e-4);
            }
        }
    }
}
