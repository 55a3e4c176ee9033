//! The families that come as folders, at their published sizes and with random weights.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::Value;

use super::{Pipeline, Source, TextEncoders};
use crate::config::ModelPlan;
use crate::error::{Error, Result};
use crate::models::layerwise::Tokens;
use crate::nn::Loader;
use crate::progress::Silent;
use crate::random::{Key, Purpose};
use crate::weights::{Folder, Network, Weights, unpack};

#[derive(Deserialize)]
struct Size {
    networks: BTreeMap<String, Outline>,
}

#[derive(Deserialize)]
struct Outline {
    config: Value,
    shapes: BTreeMap<String, Vec<usize>>,
}

/// The size `name`, as `open` reads it.
pub fn random(name: &str, open: fn(&Source) -> Result<Pipeline>) -> Result<Pipeline> {
    let sizes = serde_json::from_str::<BTreeMap<String, Size>>(&unpack(include_bytes!("published.json.gz")));
    let size = sizes.ok().and_then(|mut sizes| sizes.remove(name));
    let size = size.ok_or_else(|| Error::Run(format!("This build lacks the sizes of {name}.")))?;
    let origin = format!("the random {name}");
    let networks = size.networks.into_iter().map(|(component, Outline { config, shapes })| {
        (component, Network { config, weights: Weights::random_of_shapes(&origin, shapes) })
    });
    let folder = Folder::in_memory(&origin, networks.collect());
    let pipeline = open(&Source { folder: &folder, plan: &ModelPlan::default(), progress: &Silent })?;
    Ok(Pipeline { encoders: Rc::new(Noise(pipeline.encoders.clone())), ..pipeline })
}

/// Noise in the shapes of the longest text. The encoders would take minutes to make it, and are no part of a step.
struct Noise(Rc<dyn TextEncoders>);

impl TextEncoders for Noise {
    fn encode(&self, loader: &Loader, texts: &[&str]) -> Result<Vec<Vec<Tokens>>> {
        let mut outputs = self.0.encode(&Loader::new(&loader.device.rehearsal(), loader.policy), texts)?;
        for (index, tokens) in outputs.iter_mut().flatten().enumerate().filter(|_| !loader.device.is_rehearsal()) {
            tokens.values = Key::new(0, 0, index).normal(Purpose::StandIn, tokens.rows * tokens.width);
        }
        Ok(outputs)
    }

    fn truncates(&self, _: &str) -> bool {
        false
    }
}
