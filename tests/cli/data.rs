//! Folders, captions, buckets and caches.

use std::fs;

use serde_json::json;

use crate::support::{Studio, Tensors};

#[test]
fn folders_give_repeats_and_what_is_left_out_is_named() {
    let studio = Studio::new();
    for name in ["img/3_dog/a.jpg", "img/0_off/a.png", "img/notes/a.png", "img/loose.png", "img/2_cat/._0.png"] {
        studio.picture(name, 40, 40);
    }
    let plan = studio.dry_run("");
    assert_eq!([&plan["images"], &plan["image_files"]], [11, 5]);
    let warnings = plan["warnings"].to_string();
    assert!(
        ["0_off", "notes", "directly in img", "no caption"].iter().all(|part| warnings.contains(part)),
        "{warnings}"
    );
    assert_eq!(studio.dry_run("--train_data_dir img/2_cat")["images"], 8);
    assert_eq!(studio.dry_run("--train_data_dir img/notes")["images"], 1);
}

#[test]
fn pictures_go_to_the_bucket_nearest_their_shape() {
    let studio = Studio::new();
    for (index, (width, height)) in [(300, 200), (200, 300), (100, 100), (900, 30)].into_iter().enumerate() {
        studio.picture(&format!("shapes/{index}.png"), width, height);
    }
    let plan = studio.dry_run("--train_data_dir shapes --resolution 512 --enable_bucket");
    let bucket = |width: u32, height: u32| json!({"width": width, "height": height, "images": 1});
    assert_eq!(plan["buckets"], json!([bucket(384, 640), bucket(512, 512), bucket(640, 384), bucket(1024, 256)]));
    studio
        .run("train run.toml --train_data_dir shapes --resolution 512 --enable_bucket --bucket_no_upscale")
        .refuses(&["3.png", "too small"]);
}

#[test]
fn no_cache_option_changes_the_adapter() {
    let studio = Studio::new();
    let in_memory = studio.train("").tensors;
    for flags in ["--cache_latents false", "--cache_latents_to_disk", "--cache_latents_to_disk"] {
        assert!(studio.train(flags).tensors == in_memory, "{flags}");
    }
    assert!(studio.files("out").iter().all(|name| name.starts_with("last.")), "a temporary file was left");
}

#[test]
fn the_disk_cache_follows_the_content() {
    let studio = Studio::new();
    let reuses = |count: usize, flags: &str| {
        studio
            .run(&format!("train run.toml --cache_latents_to_disk {flags}"))
            .exits(0, &[&format!("{count} of 4 were already")])
    };
    reuses(0, "");
    reuses(4, "");
    studio.write(&format!("cache/latents/{}", studio.files("cache/latents")[0]), "damaged");
    reuses(3, "");
    fs::rename(studio.path("img/2_cat/1.png"), studio.path("img/2_cat/renamed.png")).unwrap();
    studio.picture("img/2_cat/0.png", 50, 41);
    reuses(3, "");
    reuses(0, "--resolution 40");
    Tensors::edit(&studio.path("model.safetensors"), |model| {
        model.tensors.get_mut("first_stage_model.encoder.conv_in.bias").unwrap().bytes[0] ^= 1
    });
    reuses(0, "");
}
