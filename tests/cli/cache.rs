//! The cache of latents and text embeddings, and `lorakiln cache`.

use std::fs;
use std::process::Stdio;

use serde_json::Value;

use crate::families;
use crate::resume::start;
use crate::support::*;

fn z_image() -> Studio {
    families::studio("flow/z-image", 48)
}

fn adapter(studio: &Studio) -> Tensors {
    Tensors::read(&studio.path("out/last.safetensors"))
}

fn train_within(studio: &Studio, limit: &str, flags: &str) -> Ran {
    Ran::of(studio.command(&format!("train run.toml {flags}")).env("LORAKILN_CACHE_SIZE", limit))
}

/// `key` of one kind in `lorakiln cache --json`.
fn usage(studio: &Studio, kind: &str, key: &str) -> u64 {
    let kinds: Value = studio.run("cache --json").json()["kinds"].take();
    kinds.as_array().unwrap().iter().find(|usage| usage["kind"] == kind).unwrap()[key].as_u64().unwrap()
}

#[test]
fn a_second_run_loads_no_encoder_and_gives_the_same_bits() {
    let studio = z_image();
    studio.run("train run.toml --save_state").exits(0, &["Encoding images", "Encoding the captions"]);
    let first = adapter(&studio);
    for flags in ["", "--resume out/last-state --max_train_steps 3 --output_name resumed"] {
        let ran = studio.run(&format!("train run.toml {flags}"));
        let said = ran.exits(0, &["Latents: 4 of 4", "Text embeddings: 4 of 4"]).stderr;
        assert!(!said.contains("Encoding"), "{said}");
    }
    assert!(adapter(&studio).tensors == first.tensors);

    studio.write("img/2_cat/0.txt", "a dog");
    studio.run("train run.toml").exits(0, &["Latents: 4 of 4", "Text embeddings: 3 of 4"]);
    assert_eq!(usage(&studio, "text", "entries"), 5);
}

#[test]
fn every_family_trains_the_same_from_the_cache() {
    for (folder, length) in families::FAMILIES {
        let studio = families::studio(folder, length);
        let first = studio.train("");
        let said = studio.run("train run.toml").exits(0, &["Text embeddings: 4 of 4"]).stderr;
        assert!(!said.contains("Encoding") && adapter(&studio).tensors == first.tensors, "{folder}: {said}");
    }
}

#[test]
fn latents_follow_the_content() {
    let studio = Studio::new();
    let reuses = |count: usize, flags: &str| {
        studio.run(&format!("train run.toml {flags}")).exits(0, &[&format!("Latents: {count} of 4 were already")])
    };
    reuses(0, "");
    reuses(4, "");
    studio.write(&format!("cache/latents/{}", studio.files("cache/latents")[0]), "damaged");
    reuses(3, "");
    fs::rename(studio.path("img/2_cat/1.png"), studio.path("img/2_cat/renamed.png")).unwrap();
    studio.image("img/2_cat/0.png", 50, 41);
    reuses(3, "");
    reuses(0, "--resolution 40");
    reuses(0, "--resize_interpolation area");
    Tensors::edit(&studio.path("model.safetensors"), |model| {
        model.tensors.get_mut("first_stage_model.encoder.conv_in.bias").unwrap().bytes[0] ^= 1
    });
    reuses(0, "");
}

#[test]
fn text_embeddings_follow_the_encoder_and_its_settings() {
    let studio = z_image();
    let reuses = |count: usize, flags: &str| {
        studio.run(&format!("train run.toml {flags}")).exits(0, &[&format!("Text embeddings: {count} of 4")])
    };
    reuses(0, "");
    reuses(4, "--seed 2 --network_dim 2");
    studio.write(&format!("cache/text/{}", studio.files("cache/text")[0]), "damaged");
    reuses(3, "");
    reuses(0, "--max_sequence_length 24");
    reuses(0, "--mixed_precision fp16");
    Tensors::edit(&studio.path("model/text_encoder/model.safetensors"), |model| {
        model.tensors.values_mut().for_each(|tensor| tensor.bytes[2] ^= 1)
    });
    reuses(0, "");
}

#[test]
fn caption_variants_are_cached_in_place_of_every_shuffle() {
    let studio = z_image();
    for index in 0..4 {
        studio.write(&format!("img/2_cat/{index}.txt"), format!("cat, pose {index}, red, day, grass, near"));
    }
    let plain = studio.train("");
    studio.run("cache --clear").ok();
    studio.run("train run.toml --shuffle_caption --dry_run").exits(0, &["caption_variants"]);

    let flags = "--shuffle_caption --caption_variants 3";
    let varied = studio.train(flags);
    assert_eq!(usage(&studio, "text", "entries"), 12);
    let said = studio.run(&format!("train run.toml {flags}")).exits(0, &["Text embeddings: 12 of 12"]).stderr;
    assert!(!said.contains("Encoding"), "{said}");
    assert!(adapter(&studio).tensors == varied.tensors && varied.tensors != plain.tensors);
    studio.run(&format!("train run.toml {flags} --token_warmup_step 5")).refuses(&["caption_variants"]);
}

#[test]
fn the_least_recently_used_entries_go_first() {
    let studio = Studio::new();
    studio.train("");
    let two_runs = format!("{}B", 2 * usage(&studio, "latents", "bytes"));
    let reuses = |count: usize, how: &str| {
        train_within(&studio, &two_runs, how).exits(0, &[&format!("Latents: {count} of 4")]);
    };
    reuses(0, "--resize_interpolation area");
    reuses(4, "");
    reuses(0, "--resize_interpolation nearest");
    assert_eq!(usage(&studio, "latents", "entries"), 8);
    reuses(4, "");
    reuses(0, "--resize_interpolation area");
}

#[test]
fn a_run_that_is_larger_than_the_limit_trains_the_same() {
    let studio = z_image();
    let usual = studio.train("");
    studio.run("cache --clear").ok();
    train_within(&studio, "0", "").ok();
    assert!(adapter(&studio).tensors == usual.tensors);
    assert_eq!(usage(&studio, "latents", "bytes") + usage(&studio, "text", "bytes"), 0);
    train_within(&studio, "20", "").refuses(&["LORAKILN_CACHE_SIZE", "unit"]);
}

#[test]
fn unpacked_parquet_images_count_towards_the_limit() {
    let studio = Studio::new();
    studio.copy_folder(&fixture("poses"), "poses");
    let flags = "--train_data_dir= --dataset_name poses/parquet --image_column original_image";
    studio.train(flags);
    assert!(usage(&studio, "datasets", "bytes") > 0);
    train_within(&studio, "0", flags).ok();
    assert_eq!(usage(&studio, "datasets", "bytes"), 0);
}

#[test]
fn two_runs_fill_one_cache_at_once() {
    let studio = z_image();
    let spawn = |name| studio.command(&format!("train run.toml --output_name {name}")).stderr(Stdio::null()).spawn();
    for mut run in ["first", "second"].map(|name| spawn(name).unwrap()) {
        assert!(run.wait().unwrap().success());
    }
    let alone = studio.train("");
    for name in ["first", "second"] {
        assert!(Tensors::read(&studio.path(&format!("out/{name}.safetensors"))).tensors == alone.tensors);
    }
    assert_eq!(usage(&studio, "text", "entries"), 4);
}

#[test]
fn clearing_spares_a_running_run_and_files_that_are_not_ours() {
    let studio = z_image();
    let others = ["cache/notes.txt", "cache/text/essay.safetensors", "cache/datasets/cats/0.png"];
    others.iter().for_each(|name| studio.write(name, "mine"));
    let mut run = start(&studio, "--max_train_steps 100000", 1);
    studio.run("cache --clear").ok();
    let kept = [usage(&studio, "latents", "entries"), usage(&studio, "text", "entries")];
    run.kill().and_then(|()| run.wait()).unwrap();
    assert_eq!(kept, [4, 4]);

    let cleared = studio.run("cache --clear --json").json();
    assert!(cleared["freed_bytes"].as_u64().unwrap() > 0 && cleared["bytes"] == 0, "{cleared}");
    assert!(others.iter().all(|name| studio.path(name).exists()));
}

#[test]
fn a_cache_that_cannot_be_written_is_done_without() {
    let studio = z_image();
    let usual = studio.train("");
    let mut command = studio.command("train run.toml");
    Ran::of(command.env("LORAKILN_CACHE_DIR", studio.path("run.toml/cache"))).exits(0, &["Nothing is cached"]);
    assert!(adapter(&studio).tensors == usual.tensors);
    assert!(studio.files("out").iter().all(|name| !name.starts_with('.')), "a temporary file was left");
}
