//! The tiny language models are compared with transformers' as parts of their families. This is a real one.

use super::*;
use crate::device::Device;
use crate::networks::layerwise::Layerwise;
use crate::precision::Policy;
use crate::testing::{assert_close, fixture};
use crate::weights::{CONFIG, Weights, read_json};

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM2-135M-Instruct, in the folder LORAKILN_SMOLLM2"]
fn the_real_smollm2_matches() {
    let folder = std::path::PathBuf::from(
        std::env::var_os("LORAKILN_SMOLLM2").expect("LORAKILN_SMOLLM2 names the model's folder"),
    );
    let reading = Reading {
        llm: Llm::new(
            super::ours(Weights::all_at(&folder).unwrap()).unwrap(),
            &read_json(&folder.join(CONFIG)).unwrap(),
        )
        .unwrap(),
        tokenizer: Tokenizer::open(&folder).unwrap(),
        chat: Some(|text| {
            format!("<|im_start|>system\nDraw.<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
        }),
        dropped: 0,
        closing: 0,
        length: 64,
        padding: Padding::WithItsToken,
        depths: vec![1, 15, 30],
    };
    reading.check().unwrap();
    let file = fixture("flow/smollm2.safetensors");
    for (text, ids) in serde_json::from_str::<Vec<(String, Vec<u32>)>>(&file.metadata["ids"]).unwrap() {
        let framed = reading.frame(&text, false).unwrap();
        assert_eq!(framed.ids[framed.words], ids, "{text:?}");
    }
    let layers = reading
        .encode(
            &Loader::new(&Device::cpu(), Policy::FULL),
            &[crate::networks::layerwise::Text::plain(&file.metadata["prompt"])],
        )
        .unwrap();
    for (depth, tokens) in reading.depths.iter().map(usize::to_string).zip(&layers[0]) {
        let every_seventh = Vec::from_iter(tokens.values.iter().copied().step_by(7));
        assert_close(&depth, &every_seventh, &file.get(&depth).unwrap().to_vec(), 1e-4);
    }
}

#[test]
fn qwens_built_in_tokenizer_gives_the_ids_of_transformers() {
    let tokenizer = super::Tokenizer::qwens(true).unwrap();
    let cases: Vec<(String, Vec<u32>)> = read_json(&crate::testing::fixture_path("flow/qwen-tokens.json")).unwrap();
    assert!(cases.len() > 20);
    for (text, ids) in cases {
        assert_eq!(tokenizer.ids(&text, false).unwrap(), ids, "{text}");
    }
}
