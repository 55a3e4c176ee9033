//! The kinds of adapter, their layers and learning rates, and going on from a file.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::sample::{SAMPLE, assert_samples};
use crate::support::*;

const LYCORIS: &str = "--network_module lycoris.kohya --network_dim 2 --network_args";
const KINDS: [&str; 4] = ["algo=locon", "algo=loha use_tucker=True", "algo=lokr", "dora_wd=True wd_on_output=False"];

/// Those that change a weight by its own values, and changes to norms.
const LATER_KINDS: [&str; 5] =
    ["algo=diag-oft rescaled=True", "algo=boft", "algo=ia3 preset=ia3", "algo=glora", "algo=locon train_norm=True"];

fn sd15_studio() -> Studio {
    let studio = Studio::new();
    studio.write("model.safetensors", fs::read(fixture("sd15.safetensors")).unwrap());
    studio
}

fn modules(adapter: &Tensors) -> BTreeSet<&str> {
    adapter.tensors.keys().filter_map(|name| name.strip_suffix(".alpha")).collect()
}

on_each_backend! {
    fn each_kind_learns_in_fp16(backend) {
        let studio = Studio::new();
        // The same seed draws the same noise, so a run that cannot learn shows what the loss would have been.
        let loss = |flags: &str| {
            studio.train(&format!("--mixed_precision fp16 --initial_loss_scale 256 --max_train_steps 8 --network_train_unet_only {flags}"));
            mean(&studio.metric("out/last.metrics.jsonl", "loss")[4..])
        };
        let idle = loss("--learning_rate 1e-12");
        for kind in KINDS {
            let trained = loss(&format!("--backend {backend} --learning_rate 0.02 --network_alpha 4 {LYCORIS} preset=unet-convblock-only {kind}"));
            assert!(trained < 0.95 * idle, "{kind}: {trained} against {idle}");
        }
    }

    fn sd15_and_sd2_generate_diffusers_images(backend) {
        for name in ["sd15", "sd2"] {
            let studio = Studio::new();
            studio.copy_folder(&fixture(name), "folder");
            studio.write("model.safetensors", fs::read(fixture(&format!("{name}.safetensors"))).unwrap());
            studio.write("lora.safetensors", fs::read(fixture(&format!("{name}-lora.safetensors"))).unwrap());
            assert_samples(&studio, &format!("--backend {backend} --model folder"), &format!("{name}-base.png"));
            assert_samples(&studio, &format!("--backend {backend} --model model.safetensors --adapter lora.safetensors"), &format!("{name}-adapted.png"));
        }
    }
}

#[test]
fn the_later_kinds_learn_and_load_on_every_family() {
    for (folder, length) in crate::families::FAMILIES {
        let studio = crate::families::studio(folder, length);
        let run = "--overwrite --mixed_precision fp16 --initial_loss_scale 256 --validation_split 0.25 --validate_every_n_steps 1";
        for kind in LATER_KINDS {
            let rank = if kind.contains("boft") { 44 } else { 4 };
            let flags = format!("{run} --network_module lycoris.kohya --network_dim {rank} --network_args {kind}");
            let adapter = studio.train(&format!("{flags} --max_train_steps 12 --learning_rate 2e-3"));
            let losses = studio.metric("out/last.metrics.jsonl", "validation_loss");
            assert!(losses[11] < losses[0], "{folder} {kind}: {losses:?}");
            assert_eq!(adapter.values("w_norm").iter().any(|&value| value != 0.0), kind.contains("norm"), "{folder}");

            let unmoved =
                "--network_weights out/last.safetensors --output_name again --learning_rate 1e-12 --max_train_steps 1";
            studio.train(&format!("{flags} {unmoved}"));
            let again = studio.metric("out/again.metrics.jsonl", "validation_loss")[0];
            assert!((again / losses[11] - 1.0).abs() < 1e-4, "{folder} {kind}: {again} after {losses:?}");
        }
    }
}

#[test]
fn the_later_kinds_are_baked_and_converted_whole() {
    let studio = Studio::new();
    Tensors::edit(&studio.path("model.safetensors"), |model| {
        // In fp32, so that baking rounds nothing.
        for tensor in model.tensors.values_mut() {
            let bytes = bytemuck::cast_slice(&tensor.values()).to_vec();
            *tensor = Tensor { dtype: safetensors::Dtype::F32, shape: tensor.shape.clone(), bytes };
        }
    });
    let generate = |flags: &str, out: &str| {
        let sample = "sample --prompt cat --width 32 --height 32 --steps 2 --seed 1 --backend cpu";
        studio.run(&format!("{sample} {flags} --out {out}")).ok();
        studio.path(out)
    };
    let base = generate("--model model.safetensors", "base.png");
    for kind in LATER_KINDS {
        studio.train(&format!(
            "--overwrite --learning_rate 0.02 --network_module lycoris.kohya --network_dim 12 --network_args {kind}"
        ));
        let adapted = generate("--model model.safetensors --adapter out/last.safetensors:0.7", "adapted.png");
        assert!(psnr(&adapted, &base) < 40.0, "{kind}");

        studio.run("merge out/last.safetensors:0.7 --model model.safetensors --out baked.safetensors --overwrite").ok();
        assert!(psnr(&generate("--model baked.safetensors", "baked.png"), &adapted) > 60.0, "{kind}");
        studio.run("convert out/last.safetensors --model model.safetensors --layout kohya --out converted.safetensors --overwrite").ok();
        let converted = generate("--model model.safetensors --adapter converted.safetensors:0.7", "converted.png");
        assert!(psnr(&converted, &adapted) > 60.0, "{kind}");
    }
    studio.run("extract out/last.safetensors --rank 2 --out lora.safetensors").exits(0, &["also changes norms"]);
}

#[test]
fn a_saved_adapter_goes_on_as_it_was_and_generates() {
    let studio = Studio::new();
    for kind in KINDS.into_iter().chain(["algo=lokr decompose_both=True factor=4 dora_wd=True use_cp=True"]) {
        let flags = format!("--learning_rate 0.02 {LYCORIS} {kind}");
        studio.train(&format!("--max_train_steps 3 {flags}"));
        let third_loss = studio.metric("out/last.metrics.jsonl", "loss")[2];
        let first = studio.train(&format!("--output_name first {flags}"));

        // At a learning rate too small to move anything, the third step sees what two steps had made.
        let again = studio.train(
            "--max_train_steps 3 --learning_rate 1e-30 --network_weights out/first.safetensors --dim_from_weights",
        );
        assert_eq!(studio.metric("out/last.metrics.jsonl", "loss")[2], third_loss, "{kind}");
        assert!(relative_error(&again.values(""), &first.values("")) < 1e-7, "{kind}");

        let generate = format!("{SAMPLE} --backend cpu --model model.safetensors --adapter out/first.safetensors");
        studio.run(&generate).ok();
        assert!(psnr(&studio.path("sampled.png"), &fixture("base.png")) < 40.0, "{kind}");
        assert_samples(&studio, "--model model.safetensors --adapter out/first.safetensors:0", "base.png");
    }
    studio
        .run("train run.toml --network_weights out/first.safetensors")
        .refuses(&["first.safetensors", "dim_from_weights"]);
}

#[test]
fn presets_adapt_the_layers_that_kohya_and_lycoris_adapt() {
    let expected: Value = serde_json::from_slice(&fs::read(fixture("targets.json")).unwrap()).unwrap();
    for (family, studio) in [("sdxl", Studio::new()), ("sd15", sd15_studio())] {
        for (preset, numbers) in expected[family]["targets"].as_object().unwrap() {
            let flags = if preset == "networks.lora" {
                "--network_args conv_dim=2".to_owned()
            } else {
                format!("{LYCORIS} preset={preset}")
            };
            let names = numbers
                .as_array()
                .unwrap()
                .iter()
                .map(|number| expected[family]["modules"][number.as_u64().unwrap() as usize].as_str().unwrap());
            // LyCORIS's transformer presets reach the time embedding only through a class meant for another family.
            let by_accident = |name: &str| {
                name.contains("time_embedding") && ["attn-mlp", "unet-transformer-only"].contains(&preset.as_str())
            };
            let adapter = studio.train(&format!("--max_train_steps 1 {flags}"));
            assert_eq!(modules(&adapter), names.filter(|name| !by_accident(name)).collect(), "{family} {preset}");
        }
    }
}

#[test]
fn lora_plus_and_block_weights_multiply_the_learning_rate() {
    let studio = Studio::new();
    let arguments = "loraplus_lr_ratio=4 loraplus_text_encoder_lr_ratio=2 down_lr_weight=1,1,1,1,0.5,0 mid_lr_weight=1,0.25 up_lr_weight=linear+0.5";
    let adapter = studio.train(&format!("--max_train_steps 1 --network_args {}", arguments.replace('+', "%2B")));
    // Adam's first step moves each value by its learning rate, which here is 0.001 before the factors.
    let factor = |part: &str| {
        let ups = adapter.tensors.iter().filter(|(name, _)| name.contains(part) && name.contains("lora_up"));
        ups.flat_map(|(_, tensor)| tensor.values()).reduce(f32::max).map(|step| (step * 1e5).round() / 100.0)
    };
    let parts = [
        "te2",
        "input_blocks_4",
        "input_blocks_5",
        "input_blocks_7",
        "middle_block",
        "output_blocks_0",
        "output_blocks_4",
    ];
    assert_eq!(parts.map(factor), [Some(2.0), Some(2.0), None, Some(4.0), Some(1.0), Some(2.0), Some(4.0)]);
}

#[test]
fn dropout_changes_training_and_recompute_drops_the_same() {
    let studio = Studio::new();
    for (kind, dropout) in
        [("locon", "rank_dropout"), ("locon", "module_dropout"), ("loha", "rank_dropout"), ("lokr", "module_dropout")]
    {
        let train = |flags: &str| {
            studio.train(&format!("--train_batch_size 2 {LYCORIS} preset=attn-only algo={kind} {flags}")).tensors
        };
        let dropped = train(&format!("{dropout}=0.5"));
        assert!(
            dropped != train("") && dropped == train(&format!("{dropout}=0.5 --recompute all")),
            "{kind} {dropout}"
        );
    }
    let of_neurons = studio.train("--network_dropout 0.5").tensors;
    assert!(of_neurons == studio.train("--network_dropout 0.5 --recompute all").tensors);
    let adapter = studio.train("--max_train_steps 1 --resolution 64 --network_args module_dropout=0.25");
    let idle = modules(&adapter)
        .into_iter()
        .filter(|module| adapter.values(&format!("{module}.lora_up")).iter().all(|&value| value == 0.0));
    assert!((40..=80).contains(&idle.count()), "about a quarter of 222 modules");
}

#[test]
fn a_dylora_gives_convolutions_the_same_share_of_their_rank() {
    let studio = Studio::new();
    let adapter = studio.train("--max_train_steps 1 --seed 2 --network_module networks.dylora --network_dim 8 --network_args unit=2 conv_dim=3");
    let rank = studio.metric("out/last.metrics.jsonl", "rank")[0] as usize;
    assert!(rank < 6, "this seed must draw a low rank");
    let moved = |module: &str, components: usize| {
        let up = adapter.values(&format!("lora_unet_input_blocks_4_{module}.lora_up"));
        (0..components)
            .filter(|&component| up.iter().skip(component).step_by(components).any(|&value| value != 0.0))
            .count()
    };
    assert_eq!((moved("1_proj_in", 8), moved("0_in_layers_2", 3)), (rank, (3 * rank).div_ceil(8)));
}

#[test]
fn scale_weight_norms_limits_a_lokr() {
    let studio = Studio::new();
    // The norm of a Kronecker product is the product of the norms.
    let largest_norm = |flags: &str| {
        let adapter = studio.train(&format!("--learning_rate 0.05 {flags} {LYCORIS} algo=lokr full_matrix=True"));
        let norm = |name: String| adapter.tensors[&name].values().iter().map(|value| value * value).sum::<f32>().sqrt();
        modules(&adapter)
            .into_iter()
            .map(|module| norm(format!("{module}.lokr_w1")) * norm(format!("{module}.lokr_w2")))
            .fold(0.0, f32::max)
    };
    assert!(largest_norm("") > 0.2 && (largest_norm("--scale_weight_norms 0.1") - 0.1).abs() < 1e-5);
}
