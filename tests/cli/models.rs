//! The forms in which people have a model.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::sample::assert_samples;
use crate::support::{Studio, Tensor, Tensors, fixture};

fn studio_with_folder() -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&fixture("sdxl"), "folder");
    studio
}

fn rename_tensors(studio: &Studio, file: &str, rename: impl Fn(&str) -> String) {
    Tensors::edit(&studio.path(file), |file| {
        file.tensors = file.tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
    });
}

#[test]
fn a_folder_generates_and_trains_as_the_single_file_does() {
    let studio = studio_with_folder();
    assert_samples(&studio, "--model folder", "base.png");
    assert!(studio.train("--pretrained_model_name_or_path folder").tensors == studio.train("").tensors);
}

#[test]
fn a_sharded_fp16_variant_loads_and_a_missing_shard_is_named() {
    let studio = studio_with_folder();
    let whole = studio.path("folder/unet/diffusion_pytorch_model.safetensors");
    let shard = |number: usize| {
        studio.path(&format!("folder/unet/diffusion_pytorch_model.fp16-0000{number}-of-00002.safetensors"))
    };
    for number in [1, 2] {
        let mut part = Tensors::read(&whole);
        part.tensors.retain(|name, _| name.starts_with("up_") == (number == 1));
        part.write(&shard(number));
    }
    fs::remove_file(whole).unwrap();
    fs::rename(
        studio.path("folder/text_encoder/model.safetensors"),
        studio.path("folder/text_encoder/model.fp16.safetensors"),
    )
    .unwrap();
    assert_samples(&studio, "--model folder", "base.png");

    fs::remove_file(shard(2)).unwrap();
    studio.run("train run.toml --pretrained_model_name_or_path folder").refuses(&["unet", "1 of its 2"]);
}

#[test]
fn old_and_new_folders_are_the_same() {
    let studio = studio_with_folder();
    rename_tensors(&studio, "folder/text_encoder/model.safetensors", |name| name.replace("text_model.", ""));
    rename_tensors(&studio, "folder/vae/diffusion_pytorch_model.safetensors", |name| {
        name.replace("to_q", "query").replace("to_k", "key").replace("to_v", "value").replace("to_out.0", "proj_attn")
    });
    let [vocabulary, merges] = ["vocab.json", "merges.txt"]
        .map(|name| fs::read_to_string(studio.path(&format!("folder/tokenizer/{name}"))).unwrap());
    let merges: Vec<Vec<_>> = merges.lines().skip(1).map(|line| line.split(' ').collect()).collect();
    fs::remove_dir_all(studio.path("folder/tokenizer")).unwrap();
    let vocabulary: Value = serde_json::from_str(&vocabulary).unwrap();
    studio.write(
        "folder/tokenizer/tokenizer.json",
        json!({"model": {"vocab": vocabulary, "merges": merges}}).to_string(),
    );

    assert_samples(&studio, "--model folder", "base.png");
    assert!(studio.train("--pretrained_model_name_or_path folder").tensors == studio.train("").tensors);
}

#[test]
fn a_single_file_may_mix_dtypes_and_spellings() {
    let studio = Studio::new();
    Tensors::edit(&studio.path("model.safetensors"), |file| {
        let widened = |values: Vec<f32>, shape| Tensor {
            dtype: Dtype::F32,
            shape,
            bytes: bytemuck::cast_slice(&values).to_vec(),
        };
        for (_, tensor) in
            file.tensors.iter_mut().filter(|(name, _)| name.starts_with("first_stage") || name.contains("to_k"))
        {
            *tensor = widened(tensor.values(), tensor.shape.clone());
        }
        let projection = file.tensors.remove("conditioner.embedders.1.model.text_projection").unwrap();
        let values = projection.values();
        let side = projection.shape[0];
        let transposed = (0..values.len()).map(|index| values[index % side * side + index / side]).collect();
        file.tensors.insert(
            "conditioner.embedders.1.model.text_projection.weight".into(),
            widened(transposed, projection.shape),
        );
        let positions = Tensor { dtype: Dtype::I64, shape: vec![1, 77], bytes: vec![0; 77 * 8] };
        file.tensors.insert("conditioner.embedders.0.transformer.text_model.embeddings.position_ids".into(), positions);
    });
    // Older writers left the header unpadded, so that no tensor is aligned.
    let bytes = fs::read(studio.path("model.safetensors")).unwrap();
    let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    studio.write("model.safetensors", [&(header.len() as u64 + 1).to_le_bytes(), header, b" ", data].concat());
    assert_samples(&studio, "--model model.safetensors", "base.png");
}
