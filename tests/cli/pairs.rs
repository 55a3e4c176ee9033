//! Images with their controls, and `dataset_name`: folders, Parquet files and the Hub.

use std::fs;

use image::codecs::png::PngEncoder;
use image::{ImageEncoder, RgbImage, imageops};
use serde_json::json;

use crate::data::{column, preview};
use crate::hub::serve;
use crate::images::TURNED_BY_A_QUARTER;
use crate::support::{Ran, Studio, Tensors, fixture};

const PARQUET: &str = "--train_data_dir= --dataset_name parquet --image_column original_image";
const FOLDER: &str = "--train_data_dir= --dataset_name imagefolder";
const POSE: &str = "--conditioning_image_column pose";

/// Each control in `poses` is the negative of its image.
fn poses() -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&fixture("poses"), ".");
    studio
}

/// Each image of a preview, and its control.
fn seen(studio: &Studio, flags: &str) -> Vec<[RgbImage; 2]> {
    let open = |stem: &str, ending| image::open(studio.path(&format!("seen/{stem}{ending}.png"))).unwrap().into_rgb8();
    let stems = column(&preview(studio, flags), "stem");
    stems
        .as_array()
        .unwrap()
        .iter()
        .map(|stem| ["", ".control"].map(|ending| open(stem.as_str().unwrap(), ending)))
        .collect()
}

fn refuses(studio: &Studio, flags: &str, parts: &[&str]) {
    studio.run(&format!("dataset run.toml --out seen {flags}")).refuses(parts);
}

#[test]
fn every_form_of_a_dataset_gives_the_same_pairs_with_the_same_crop_and_flip() {
    let studio = poses();
    let varied = "--flip_aug --random_crop --resize_interpolation nearest";
    let pairs = seen(&studio, &format!("{PARQUET} {POSE} {varied}"));
    assert_eq!(pairs.len(), 6, "the test split must stay out");
    for [image, control] in &pairs {
        assert!(image.iter().zip(control.iter()).all(|(own, other)| *own == 255 - other));
    }
    assert!(pairs != seen(&studio, &format!("{PARQUET} {POSE} --resize_interpolation nearest")));

    let subset = "image_dir = 'imagefolder/train'\nconditioning_data_dir = 'imagefolder/train/pose'";
    studio.write("data.toml", format!("[[datasets]]\n[[datasets.subsets]]\n{subset}"));
    for flags in [
        &format!("{FOLDER} {POSE}"),
        &format!("--train_data_dir imagefolder/train {POSE}_file_name"),
        "--train_data_dir imagefolder/train --conditioning_data_dir imagefolder/train/pose",
        "--dataset_config data.toml",
    ] {
        assert!(seen(&studio, &format!("{flags} {varied}")) == pairs, "{flags}");
    }

    let tinted = seen(&studio, &format!("{PARQUET} {POSE} {varied} --color_aug"));
    let same = |side: usize| tinted.iter().zip(&pairs).all(|(tinted, plain)| tinted[side] == plain[side]);
    assert!(!same(0) && same(1));
}

#[test]
fn a_control_is_turned_as_its_photo_is() {
    let studio = Studio::new();
    let lying = image::open(fixture("poses/imagefolder/train/0.png")).unwrap().into_rgb8();
    let mut encoder = PngEncoder::new(fs::File::create(studio.place("photos/a.png")).unwrap());
    encoder.set_exif_metadata(TURNED_BY_A_QUARTER.to_vec()).unwrap();
    lying.write_with_encoder(encoder).unwrap();
    let flags = "--train_data_dir photos --conditioning_data_dir controls --enable_bucket --bucket_no_upscale --bucket_reso_steps 1 --resolution 512";
    // With the photo's own EXIF; with none and lying as its pixels do; and with none and upright.
    studio.copy_folder(&studio.path("photos"), "controls");
    let [upright, control] = seen(&studio, flags).remove(0);
    assert!(control == upright && upright == imageops::rotate90(&lying));
    for control in [lying, upright.clone()] {
        control.save(studio.path("controls/a.png")).unwrap();
        assert!(seen(&studio, flags)[0][1] == upright);
    }
    let larger = imageops::resize(&upright, 2 * upright.width(), 2 * upright.height(), imageops::Nearest);
    larger.save(studio.path("controls/a.png")).unwrap();
    assert!(seen(&studio, &format!("{flags} --resize_interpolation nearest"))[0][1] == upright);
}

#[test]
fn captions_are_whole_picked_from_lists_and_dropped() {
    let studio = poses();
    for source in [PARQUET, FOLDER] {
        let captions = |flags: &str| column(&preview(&studio, &format!("{source} {flags}")), "caption");
        assert_eq!(captions("--max_train_samples 2"), json!(["a man, pose 0", "a man, pose 1"]));
        assert_eq!(captions("--max_train_samples 1 --proportion_empty_prompts 1"), json!([""]));
        assert_eq!(captions("--max_train_samples 1 --instance_prompt sks"), json!(["sks"]));
        let generated = captions("--caption_column choices");
        assert!((0..6).all(|row| ["first", "second"].iter().any(|word| generated[row] == format!("{word} of {row}"))));
        assert!(generated.to_string().contains("first") && generated.to_string().contains("second"));
    }
}

#[test]
fn a_lora_trains_the_same_from_parquet_and_from_its_resolved_config() {
    let studio = poses();
    let flags = "--caption_column choices --network_train_unet_only --cache_text_encoder_outputs --max_train_steps 3";
    let adapter = studio.train(&format!("{PARQUET} {flags}"));
    assert_eq!(adapter.metadata["ss_dataset_dirs"], r#"{"1_subset1":{"n_repeats":1,"img_count":6}}"#);
    Ran::of(studio.command("train ../out/last.toml --output_name again").current_dir(studio.path("img"))).ok();
    assert!(Tensors::read(&studio.path("out/again.safetensors")).tensors == adapter.tensors);
    assert!(studio.train(&format!("{FOLDER} {flags}")).tensors == adapter.tensors);
}

#[test]
fn parquet_is_unpacked_once_and_again_when_anything_changed() {
    let studio = poses();
    let long_ago = std::time::UNIX_EPOCH + std::time::Duration::from_secs(9);
    for name in studio.files("parquet/data") {
        let file = fs::File::options().write(true).open(studio.path(&format!("parquet/data/{name}")));
        file.unwrap().set_modified(long_ago).unwrap();
    }
    let check = |flags: &str| {
        let ran = studio.run(&format!("dataset run.toml --out seen --json {PARQUET} {POSE} {flags}"));
        (ran.stderr.matches("Unpacking").count(), ran.json())
    };
    assert_eq!(check("--max_train_samples 2").0, 2);
    let (unpacked, first) = check("");
    assert_eq!((unpacked, check("")), (4, (0, first.clone())));
    fs::write(first["pictures"][5]["control"].as_str().unwrap(), "").unwrap();
    assert_eq!(check(""), (1, first.clone()));
    assert_ne!(preview(&studio, PARQUET)["fingerprint"], first["fingerprint"], "controls count");

    let [other, second] = ["test-00000-of-00001", "train-00001-of-00002"]
        .map(|name| studio.path(&format!("parquet/data/{name}.parquet")));
    fs::rename(other, second).unwrap();
    let changed = check("").1;
    assert_eq!([&changed["image_files"], &changed["pictures"][4]["caption"]], [&json!(5), &json!("a man, pose 0")]);
}

#[test]
fn a_hub_datasets_train_split_is_downloaded_and_then_works_offline() {
    let studio = poses();
    for config in ["near", "far"] {
        studio.copy_folder(&studio.path("parquet/data"), &format!("served/{config}"));
    }
    let (address, requests) = serve(studio.path("served"));
    let hub = format!("{PARQUET} {POSE} --dataset_name owner/tiny");
    let online = |flags: &str| {
        Ran::of(
            studio.command(&format!("dataset run.toml --out seen --json {hub} {flags}")).env("HF_ENDPOINT", &address),
        )
    };
    let downloaded = || {
        let mut files: Vec<_> =
            requests.try_iter().filter_map(|path| Some(path.split_once("/resolve/c0ffee/")?.1.to_owned())).collect();
        files.dedup();
        files
    };
    online("").refuses(&["dataset_config_name", "far, near"]);
    refuses(&studio, &format!("{hub} --dataset_config_name near"), &["dataset owner/tiny", "connection"]);
    assert_eq!(online("--dataset_config_name near --max_train_samples 4").json()["image_files"], 4);
    assert_eq!(downloaded(), ["near/train-00000-of-00002.parquet", "near/train-00001-of-00002.parquet"]);
    assert!(seen(&studio, &format!("{hub} --dataset_config_name near")) == seen(&studio, &format!("{FOLDER} {POSE}")));

    online("--dataset_name owner/other").refuses(&["owner/other", "HF_TOKEN"]);
    ["served", "hub"].into_iter().for_each(|folder| fs::remove_dir_all(studio.path(folder)).unwrap());
    studio.image("served/a.png", 8, 8);
    online("").refuses(&["no Parquet files"]);
}

#[test]
fn bad_columns_and_rows_are_listed_with_what_exists() {
    let studio = poses();
    let wrong = "--image_column photo --conditioning_image_column edges --caption_column title";
    let options =
        ["\"photo\". Set image_column", "\"edges\". Set conditioning_image_column", "\"title\". Set caption_column"];
    refuses(
        &studio,
        &format!("{PARQUET} {wrong}"),
        &[&options[..], &["original_image, pose, text, choices, label"]].concat(),
    );
    refuses(&studio, &format!("{FOLDER} {wrong}"), &[&options[..], &["choices, image, label, pose, text"]].concat());
    studio
        .run(&format!("train run.toml {PARQUET} --image_column label --caption_column pose"))
        .refuses(&["no images in", "no text in"]);

    let paths = "--train_data_dir= --dataset_name paths.parquet";
    assert_eq!(column(&preview(&studio, &format!("{paths} --max_train_samples 1")), "caption"), json!(["by its path"]));
    refuses(&studio, paths, &["Row 1 of paths.parquet holds no image"]);
    refuses(&studio, "--dataset_name parquet --train_data_dir img", &["dataset_name and train_data_dir both"]);
    refuses(&studio, &format!("{PARQUET} --dataset_name gone"), &["dataset_name (gone) does not exist"]);
    refuses(&studio, &format!("{PARQUET} --conditioning_data_dir img"), &["conditioning_image_column instead"]);
    refuses(&studio, POSE, &["has no metadata.jsonl"]);

    let shard = fs::read(studio.path("parquet/data/train-00000-of-00002.parquet")).unwrap();
    studio.write("parquet/data/train-00000-of-00002.parquet", &shard[..shard.len() / 2]);
    refuses(&studio, PARQUET, &["train-00000-of-00002.parquet", "Download it again"]);
    studio.write("only/test.parquet", shard);
    refuses(&studio, &format!("{PARQUET} --dataset_name only"), &["no train split", "test.parquet"]);
}

#[test]
fn every_missing_or_misshapen_control_is_listed() {
    let studio = poses();
    fs::remove_file(studio.path("imagefolder/train/pose/0.png")).unwrap();
    studio.image("imagefolder/train/pose/1.png", 40, 56);
    studio.write("imagefolder/train/pose/2.png", "no image");
    let both = ["1.png is 40x56, but", "2.png cannot be decoded"];
    let controlnet = format!("{FOLDER} --network_module controlnet");
    refuses(&studio, &format!("{controlnet} {POSE}"), &[&both[..], &["0.png, which does not exist"]].concat());
    let folders = format!("{controlnet} --conditioning_data_dir imagefolder/train/pose");
    refuses(&studio, &folders, &[&both[..], &["0.png has no control"]].concat());
    refuses(&studio, &format!("{folders} {POSE}"), &["both give the controls"]);
    refuses(&studio, &format!("{folders} --reg_data_dir img"), &["reg_data_dir have no controls"]);
    studio.write(
        "imagefolder/train/metadata.jsonl",
        "{\"image\": \"3.png\", \"pose\": \"pose/3.png\"}\n{\"image\": \"4.png\"}",
    );
    refuses(&studio, &format!("{FOLDER} {POSE}"), &["Line 2 of", "names no control"]);
}
