//! Bad input exits with 2, names the file or option, and says what to do, before any weight is read.

use std::fs;

use safetensors::Dtype;

use crate::support::{Ran, Studio, Tensor, Tensors, fixture};

#[test]
fn a_bad_model_file_is_told_for_what_it_is() {
    let studio = Studio::new();
    let model = fs::read(studio.path("model.safetensors")).unwrap();
    for (bytes, told) in [
        (&model[..model.len() / 2], "incomplete"),
        (&model[..100], "incomplete"),
        (b"", "empty"),
        (b"PK\x03\x04 archive", "pickle"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (&[0xff; 64], "not a safetensors file"),
        (&fs::read(fixture("lora.safetensors")).unwrap(), "an adapter"),
    ] {
        studio.write("bad.safetensors", bytes);
        studio
            .run("train run.toml --pretrained_model_name_or_path bad.safetensors")
            .refuses(&["bad.safetensors", told]);
    }
    studio
        .run("train run.toml --pretrained_model_name_or_path models/gone.safetensors")
        .refuses(&["gone.safetensors", "does not exist"]);
    studio.run("train run.toml --pretrained_model_name_or_path img").refuses(&["img", "model_index.json"]);
}

#[test]
fn a_model_with_a_wrong_tensor_is_refused() {
    const NAME: &str = "model.diffusion_model.out.2.weight";
    type Change = fn(&mut Tensors);
    let changes: [(Change, &str); 5] = [
        (|model| drop(model.tensors.remove(NAME)), "has no tensor unet.conv_out.weight"),
        (|model| model.tensors.get_mut(NAME).unwrap().shape.swap(0, 1), "is needed"),
        (|model| model.tensors.get_mut(NAME).unwrap().dtype = Dtype::I16, "I16"),
        (|model| model.tensors.retain(|name, _| !name.starts_with("first_stage")), "no VAE"),
        (
            |model| {
                drop(model.tensors.insert(
                    "model.diffusion_model.extra".into(),
                    Tensor { dtype: Dtype::F32, shape: vec![1], bytes: vec![0; 4] },
                ))
            },
            "does not know",
        ),
    ];
    for (change, told) in changes {
        let studio = Studio::new();
        Tensors::edit(&studio.path("model.safetensors"), change);
        studio.run("train run.toml").refuses(&["model.safetensors", told]);
    }
}

#[test]
fn wrong_options_are_named() {
    let studio = Studio::new();
    for (flags, told) in [
        ("--network_dimm 4", "--network_dim"),
        ("--network_dim four", "--network_dim is \"four\", but must be a whole number"),
        ("--learning_rate -1", "--learning_rate"),
        ("--mixed_precision fp8", "one of: no, fp16, bf16"),
        ("--max_memory 8", "8GiB"),
        ("--network_module networks.dylora --network_args unit=3", "multiple of the unit"),
        ("--network_args colour=red", "colour=red"),
        ("--optimizer_args betas=2,3", "betas"),
        ("--learning_rate 0", "Nothing would train"),
        ("--save_model_as ckpt", "safetensors"),
        ("--output_dir run.toml/out", "output_dir"),
        ("--device 3", "--device 3"),
        ("--v2", "the model is SDXL"),
        ("--caption_dropout_rate 5", "from 0 to 1"),
        ("--conditioning_data_dir img", "masked_loss = true"),
        ("--reg_data_dir gone", "reg_data_dir"),
    ] {
        studio.run(&format!("train run.toml {flags}")).refuses(&[told]);
    }
    studio.run("train").refuses(&["pretrained_model_name_or_path", "train_data_dir", "output_dir", "resolution"]);
    studio.run("train gone.toml").refuses(&["gone.toml"]);
    studio.write("broken.toml", "seed = 1\noutput_dir = \"C:\\Users\\me\"");
    studio.run("train broken.toml").refuses(&["broken.toml", "line 2", "single quotes"]);
}

#[test]
fn flags_may_be_written_in_many_ways() {
    let studio = Studio::new();
    for line in [
        "train --config_file run.toml --max-train-steps=7 --dry-run",
        "train --dry_run --xformers --enable_bucket false run.toml --max_train_steps 3 --max_train_steps 7.0",
        "train run --dry_run true --lr_scheduler constant --noise_offset 0 --max_train_epochs 0 --max_train_steps 7",
    ] {
        assert_eq!(studio.run(&format!("{line} --json")).json()["steps"], 7, "{line}");
    }
}

#[test]
fn every_bad_file_is_listed_at_once() {
    let studio = Studio::new();
    studio.image("img/2_cat/cut.jpg", 200, 200);
    for name in ["img/2_cat/cut.jpg", "img/2_cat/1.png"] {
        let bytes = fs::read(studio.path(name)).unwrap();
        studio.write(name, &bytes[..bytes.len() * 2 / 3]);
    }
    studio.write("img/2_cat/2.txt", b"caf\xe9");
    let ran = studio.run("train run.toml --pretrained_model_name_or_path gone.safetensors");
    ran.refuses(&["cut.jpg", "1.png", "2.txt", "save it as UTF-8", "gone.safetensors"]);
}

#[test]
fn an_empty_dataset_is_refused() {
    let studio = Studio::new();
    studio.write("empty/10_cat/only.txt", "a caption");
    studio.run("train run.toml --train_data_dir empty").refuses(&["empty", "no images"]);
    studio.run("train run.toml --train_data_dir gone").refuses(&["gone", "train_data_dir"]);
}

#[test]
fn input_past_a_limit_is_refused_unread() {
    let studio = Studio::new();
    // Each file is too large to be read in the test's time, and takes no room on the disk.
    let hollow = |name: &str, start: &[u8]| {
        studio.write(name, start);
        fs::File::options().write(true).open(studio.path(name)).unwrap().set_len(8 << 30).unwrap();
    };
    let words = [0, 0, 54, 40, 20_000, 20_000, 24 << 16 | 1].map(u32::to_le_bytes);
    hollow("img/2_cat/huge.bmp", &[b"BM", words.as_flattened()].concat());
    studio.image("small.jpg", 16, 16);
    let mut jpeg = fs::read(studio.path("small.jpg")).unwrap();
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].fill(0x60);
    hollow("img/2_cat/huge.jpg", &jpeg);
    hollow("img/2_cat/0.txt", b"a cat");
    hollow("huge.safetensors", &[&(101_u64 << 20).to_le_bytes()[..], b"{"].concat());
    hollow("huge.toml", b"seed = 1");
    hollow("huge.json", b"{");
    studio.run("train run.toml --pretrained_model_name_or_path huge.safetensors").refuses(&[
        "huge.bmp is 20000x20000, and the limit is 200 megapixels",
        "huge.jpg is 24672x24672",
        "0.txt is over 1 MB",
        "huge.safetensors",
    ]);
    studio.run("train huge.toml").refuses(&["huge.toml is over 16 MB"]);
    studio.run("train run.toml --dataset_config huge.json").refuses(&["huge.json is over 16 MB"]);
    studio.run("train run.toml --in_json huge.json").refuses(&["huge.json is over 128 MB"]);
}

#[test]
fn a_preview_never_replaces_the_images() {
    let studio = Studio::new();
    studio.run("dataset run.toml --out img/../img/2_cat").refuses(&["--out", "would replace"]);
    studio.run("dataset run.toml --out run.toml").refuses(&["--out", "run.toml"]);
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_gpu_train_stops_and_the_demo_goes_on() {
    let studio = Studio::new();
    let without_driver =
        |line: &str| Ran::of(studio.command(line).env("VK_ICD_FILENAMES", "none").env("VK_DRIVER_FILES", "none"));
    for backend in ["auto", "wgpu"] {
        without_driver(&format!("train run.toml --backend {backend}")).refuses(&["no usable GPU", "--backend cpu"]);
    }
    without_driver("demo --max_train_steps 1").exits(0, &["runs on the CPU"]);
    assert_eq!(without_driver("devices --json").json()["devices"][0]["backend"], "cpu");
}
