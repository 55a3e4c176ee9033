//! Chroma, which was made from Flux.1 schnell and is guided by a second pass, as diffusers' `ChromaPipeline`.

mod transformer;

use super::flow::{FlowConventions, FlowSchedule, Pipeline};
use super::{FamilySpec, PublishedSize, Registration, TextSource, flux};
use crate::components::{Component, Components};
use crate::config::AdapterLayout;
use crate::error::Result;
use crate::networks::layerwise::{Embeddings, Layerwise, Text};
use crate::networks::t5::LayerwiseT5;
use crate::nn::Loader;
use crate::weights::KeyMap;
use transformer::Transformer;

pub const FAMILY: Registration = Registration {
    name: "Chroma",
    pipelines: &["ChromaPipeline", "ChromaImg2ImgPipeline", "ChromaInpaintPipeline"],
    is_in: |file| TRANSFORMER.inside(file).is_some(),
    components: &[TRANSFORMER, flux::VAE, T5],
    open: |components| Ok(Box::new(open(components)?)),
    sizes: &[PublishedSize::folder("chroma", include_str!("../../../configs/chroma-lora-12gb.toml"))],
};

const TRANSFORMER: Component = flux::CHROMAS;
const T5: Component = Component { folder: "text_encoder", ..Component::T5 };

/// The transformer sees the words, their end mark, and one token of padding.
struct Encoder(LayerwiseT5);

impl Layerwise for Encoder {
    fn encode(&self, loader: &Loader, texts: &[Text]) -> Result<Vec<Embeddings>> {
        let seen = texts.iter().zip(self.0.encode(loader, texts)?).map(|(text, tokens)| {
            let rows =
                if loader.device.is_meta() { tokens.rows } else { self.0.tokenizer.words(text.words)?.len() + 2 };
            Ok(vec![tokens.rows(0..rows.min(tokens.rows))])
        });
        seen.collect()
    }

    fn truncates(&self, text: &str) -> bool {
        self.0.truncates(text)
    }
}

fn with_approximator(mut map: KeyMap, layers: usize) -> KeyMap {
    map.add("distilled_guidance_layer", "distilled_guidance_layer");
    for index in 0..layers {
        let [layer, norm] = ["layers", "norms"].map(|list| format!("distilled_guidance_layer.{list}.{index}"));
        map.add_block(&layer, &layer, &[("linear_1", "in_layer"), ("linear_2", "out_layer")]);
        map.add_block(&norm, &norm, &[("weight", "scale")]);
    }
    map
}

pub(super) fn open(components: &Components) -> Result<Pipeline> {
    let found = components.get(TRANSFORMER);
    let own = flux::names::ours(found.weights.clone());
    let names = flux::names::map(own.count("transformer_blocks"), own.count("single_transformer_blocks"));
    let layers = own.count("distilled_guidance_layer.layers");
    let of_approximator = with_approximator(KeyMap::default(), layers);
    let own = own.renamed(|name| of_approximator.ours(name).or(Some(name.to_owned())));
    let names = with_approximator(names, layers);
    let axes = flux::rotary_axes(found, &own)?;

    let (weights, tokenizer) = components.get(T5).t5()?;
    let text_width = weights.get("text_encoder.encoder.final_layer_norm.weight")?.count();
    let length = components.plan.text_length.unwrap_or(512);
    let encoder = Encoder(LayerwiseT5 { weights, path: T5.folder, tokenizer, length });
    let vae = components.get(Component::VAE).vae(flux::USUAL_VAE)?;
    let spec = FamilySpec {
        usual_steps: 35,
        usual_layers: flux::USUAL_LAYERS,
        usual_layout: AdapterLayout::Kohya,
        ..FamilySpec::usual(FAMILY.name, "chroma", "https://huggingface.co/lodestones/Chroma1-HD", &vae)
    };
    let splits_layers = components.plan.splits_layers;
    Ok(Pipeline {
        spec,
        conventions: FlowConventions::usual(components, FlowSchedule::shifted_by(3.0), 1.0, 1e3)?,
        vae,
        text: vec![TextSource::layerwise(&[components.get(T5)], length, encoder)],
        weights: found.placed(own),
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, spec.latent_channels, text_width, &axes)?))),
        targets: Box::new(move |weights, site| flux::targets::target(weights, &names, splits_layers, site)),
    })
}
