//! What holds for every family, and what is particular to those after Flux.1.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const SAMPLE: &str = "sample --prompt a+photo+of+a+cat --width 64 --height 48 --steps 4 --cfg 2.5 --seed 7 --backend cpu --out sampled.png";

/// Each family's fixture, and the most tokens of a text in what diffusers made of it.
pub const FAMILIES: [(&str, usize); 18] = [
    ("sd15", 0),
    ("sdxl", 0),
    ("sd2", 0),
    ("flux/dev", 24),
    ("flow/klein", 48),
    ("flow/flux2", 96),
    ("flow/z-image", 48),
    ("flow/qwen-image", 48),
    ("flow/hidream", 24),
    ("flow/krea2", 12),
    ("flow/qwen-image-2.1", 128),
    ("flow/qwen-image-edit", 128),
    ("flow/anima", 24),
    ("flow/flux3", 96),
    ("flow/chroma", 24),
    ("flow/ernie-image", 128),
    ("flow/ideogram4", 128),
    ("flow/sd3", 24),
];

/// Those whose fixtures were made with two references.
const EDITING: [&str; 4] = ["flux2", "qwen-image-2.1", "qwen-image-edit", "flux3"];

fn flow_families() -> impl Iterator<Item = (&'static str, usize)> {
    FAMILIES.into_iter().filter_map(|(folder, length)| Some((folder.strip_prefix("flow/")?, length)))
}

/// Its `run.toml` trains a copy of that fixture, in `model`.
pub fn studio(folder: &str, length: usize) -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&fixture(folder), "model");
    let config = fs::read_to_string(studio.path("run.toml")).unwrap().replace("model.safetensors", "model");
    studio.write("run.toml", format!("{config}\nnetwork_train_unet_only = true\nmax_sequence_length = {length}"));
    studio
}

fn edit_json(studio: &Studio, file: &str, key: &str, value: Value) {
    let mut config: Value = serde_json::from_slice(&fs::read(studio.path(file)).unwrap()).unwrap();
    config[key] = value;
    studio.write(file, config.to_string());
}

on_each_backend! {
    fn every_family_learns_in_fp16_whether_watched_or_resumed(backend) {
        // On a GPU, dreambooth.rs and resume.rs do this for the U-Nets, which are the slowest there.
        for (folder, length) in FAMILIES.into_iter().filter(|(folder, _)| backend == "cpu" || !folder.starts_with("sd")) {
            let studio = studio(folder, length);
            let run = format!(
                "--backend {backend} --mixed_precision fp16 --initial_loss_scale 1024 --max_train_steps 6 --learning_rate 0.01 \
                 --network_alpha 4 --validation_split 0.25"
            );
            studio.write("prompts.txt", "a cat --s 2");
            let watched = studio.train(&format!(
                "{run} --sample_prompts prompts.txt --sample_every_n_steps 3 --validate_every_n_steps 1 --save_every_n_steps 4 --save_state"
            ));
            assert_eq!(studio.files("out/sample").len(), 3, "{folder}");
            let losses = studio.metric("out/last.metrics.jsonl", "validation_loss");
            assert!(losses[5] < losses[0], "{folder}: {losses:?}");
            assert!(studio.train(&format!("{run} --resume out/last-step00000004-state")).tensors == watched.tensors, "{folder}");
            assert!(studio.train(&format!("{run} --output_dir alone")).tensors == watched.tensors, "{folder}");
        }
    }
}

#[test]
fn flow_families_generate_diffusers_images() {
    for (name, length) in flow_families() {
        let studio = studio(&format!("flow/{name}"), length);
        studio.write("lora.safetensors", fs::read(fixture(&format!("flow/{name}-lora.safetensors"))).unwrap());
        studio.write("edited.png", fs::read(fixture("flux/dev.png")).unwrap());
        studio.write("upright.png", fs::read(fixture("flow/upright.png")).unwrap());
        let edited = if EDITING.contains(&name) { "--image edited.png --image upright.png" } else { "" };
        let alone = if name == "qwen-image-edit" { "--image edited.png" } else { "" };
        for (ending, flags) in [("", alone.to_owned()), ("-lora", format!("--adapter lora.safetensors {edited}"))] {
            studio.run(&format!("{SAMPLE} --model model --t5xxl_max_token_length {length} {flags}")).ok();
            let psnr = psnr(&studio.path("sampled.png"), &fixture(&format!("flow/{name}{ending}.png")));
            println!("{name}{ending}: {psnr:.1} dB");
            assert!(psnr > 60.0, "{name}{ending}: {psnr}");
        }
    }
}

#[test]
fn flow_families_need_nothing_of_their_own_to_save_memory_or_to_share_work() {
    for (name, length) in flow_families() {
        let studio = studio(&format!("flow/{name}"), length);
        let usual = studio.train("--quantize nf4 --recompute none").tensors;
        let least = studio.dry_run("--quantize nf4 --recompute all")["peak_bytes"].as_u64().unwrap();
        assert!(studio.train(&format!("--quantize nf4 --max_memory {}B", least - 1000)).tensors == usual, "{name}");
        assert!(studio.train("").tensors != usual, "{name}");
        // One tag cannot be shuffled, but the run does not know that, and encodes it at each step.
        (0..4).for_each(|index| studio.write(&format!("img/2_cat/{index}.txt"), format!("cat {index}")));
        assert!(studio.train("--shuffle_caption").tensors == studio.train("").tensors, "{name}");

        let [alone, shared] = ["--train_batch_size 2", "--device 0,0"].map(|flags| {
            studio.train(&format!("--optimizer_type SGD --learning_rate 0.1 {flags}")).values(if name == "chroma" {
                "lora_up"
            } else {
                "lora_B"
            })
        });
        assert!(relative_error(&shared, &alone) < 1e-3, "{name}");
    }
}

#[test]
fn flow_families_save_the_layers_and_the_names_of_diffusers_scripts() {
    for ((name, length), modules) in flow_families().zip([12, 12, 16, 8, 16, 24, 8, 8, 20, 32, 18, 8, 4, 15]) {
        let studio = studio(&format!("flow/{name}"), length);
        studio.unset("network_dim");
        let own = studio.train("--rank 4").tensors;
        let theirs = Tensors::read(&fixture(&format!("flow/{name}-lora.safetensors")));
        // ComfyUI knows these only by their own paths, which diffusers translates.
        let has_own_paths = ["anima", "flux3", "ideogram4"].contains(&name);
        let is_named = |key: &String| match name {
            "chroma" => key.starts_with("lora_unet_"),
            _ if has_own_paths => key.starts_with("diffusion_model."),
            _ => theirs.tensors.contains_key(key),
        };
        // Chroma has kohya's layout, as Flux.1 has, and so an alpha too.
        let each = if name == "chroma" { 3 } else { 2 };
        assert!(own.len() == each * modules && own.keys().all(is_named), "{name}: {:?}", own.keys());

        // diffusers' layout cannot hold this kind.
        let other = studio
            .train("--network_module networks.lokr --network_dim 4 --learning_rate 0.05 --network_alpha 4")
            .tensors;
        let prefix = if has_own_paths || ["chroma", "ernie-image"].contains(&name) { "lora_unet_" } else { "lycoris_" };
        // ComfyUI has the halves of one of SD3's layers swapped, under its own path.
        assert!(other.keys().all(|key| key.starts_with(prefix) || key.contains("context_block_adaLN")), "{name}");
        studio
            .run(&format!("{SAMPLE} --model model --t5xxl_max_token_length {length} --adapter out/last.safetensors"))
            .ok();
        assert!(psnr(&studio.path("sampled.png"), &fixture(&format!("flow/{name}.png"))) < 55.0, "{name}");
    }
}

#[test]
fn ideogram_is_guided_by_its_second_transformer_and_less_at_the_end() {
    let studio = studio("flow/ideogram4", 128);
    let sample =
        "sample --model model --prompt a+photo+of+a+cat --width 64 --height 48 --steps 20 --seed 7 --backend cpu";
    let psnr = |image: &str| psnr(&studio.path(image), &fixture("flow/ideogram4-eased.png"));
    studio.run(&format!("{sample} --out both.png")).ok();
    assert!(psnr("both.png") > 50.0, "{}", psnr("both.png"));
    let trained = studio.train("").tensors;

    fs::rename(studio.path("model/unconditional_transformer"), studio.path("second")).unwrap();
    studio.run(&format!("{sample} --out alone.png")).exits(0, &["no unconditional transformer", "unconditional_dit"]);
    studio.run(&format!("{sample} --out given.png --unconditional_dit second")).ok();
    assert!(psnr("alone.png") < 40.0 && psnr("given.png") == psnr("both.png"));
    assert!(studio.train("").tensors == trained);
}

#[test]
fn ideograms_q_k_and_v_are_saved_as_the_one_layer_that_comfyui_knows() {
    let studio = studio("flow/ideogram4", 128);
    let of_attention =
        |file: &Tensors| Vec::from_iter(file.tensors.keys().filter(|key| key.contains("layers.0.attention")).cloned());
    let names = ["o.lora_A", "o.lora_B", "qkv.lora_A", "qkv.lora_B"];
    let names = names.map(|name| format!("diffusion_model.layers.0.attention.{name}.weight"));
    assert_eq!(of_attention(&studio.train("")), names);

    let mut apart = Tensors::read(&fixture("flow/ideogram4-lora.safetensors"));
    apart.tensors.retain(|name, _| name.contains(".attention."));
    apart.write(&studio.path("apart.safetensors"));
    assert_eq!(of_attention(&studio.train("--network_weights apart.safetensors --dim_from_weights")), names);
    studio.run("convert apart.safetensors --model model --layout diffusers --out joined.safetensors").ok();
    assert_eq!(of_attention(&Tensors::read(&studio.path("joined.safetensors"))), names);
    for name in ["apart", "joined"] {
        studio.run(&format!("{SAMPLE} --model model --adapter {name}.safetensors --out {name}.png")).ok();
    }
    assert!(psnr(&studio.path("apart.png"), &studio.path("joined.png")) > 60.0);
}

#[test]
fn sd3_trains_its_three_text_encoders_and_refuses_sides_past_its_positions() {
    let studio = studio("flow/sd3", 24);
    let text = "--network_train_unet_only false --network_module networks.lora_sd3 --network_args train_t5xxl=True";
    let trained = studio.train(&format!("{text} --text_encoder_lr 0.01 0 0.01"));
    let is_trained = |encoder: &str| {
        let ups = trained.tensors.keys().filter(|key| key.starts_with(encoder) && key.contains("lora_up"));
        ups.flat_map(|key| trained.values(key)).any(|value| value != 0.0)
    };
    assert_eq!(["lora_te1_", "lora_te2_", "lora_te3_"].map(is_trained), [true, false, true]);
    studio.run(&format!("{SAMPLE} --model model --adapter out/last.safetensors")).ok();
    Studio::new().run("train run.toml --text_encoder_lr 1e-4 1e-4 1e-4").refuses(&["text_encoder_lr", "one or two"]);

    studio.run(&format!("{SAMPLE} --model model --width 160")).refuses(&["160", "at most 144"]);
    studio.run("train run.toml --resolution 160 --enable_bucket false").refuses(&["160x160", "at most 144"]);
}

#[test]
fn an_sd2_file_tells_its_prediction_as_it_does_in_comfyui() {
    let studio = Studio::new();
    let mut model = Tensors::read(&fixture("sd2.safetensors"));
    model.write(&studio.path("model.safetensors"));
    let told = |flags: &str| {
        let header = studio.train(flags).metadata;
        ["modelspec.prediction_type", "modelspec.architecture", "ss_v2"].map(|key| header[key].clone())
    };
    assert_eq!(told("--v2 --v_parameterization"), ["v", "stable-diffusion-v2-768-v/lora", "True"]);
    assert_eq!(told("")[0], "v");
    let bias = "model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias";
    model.tensors.get_mut(bias).unwrap().bytes.fill(0);
    model.write(&studio.path("model.safetensors"));
    assert_eq!(told("--v2"), ["epsilon", "stable-diffusion-v2-512/lora", "True"]);
}

#[test]
fn flux2_trains_on_pairs_with_the_flags_of_diffusers() {
    for (name, length) in flow_families().take(2) {
        let studio = studio(&format!("flow/{name}"), length);
        let mut lines = String::new();
        for index in 0..4 {
            ["after", "before"]
                .iter()
                .for_each(|kind| studio.image(&format!("edits/{kind}{index}.png"), 48 + 4 * index, 40));
            image::RgbImage::new(48 + 4 * index, 40).save(studio.path(&format!("edits/dark{index}.png"))).unwrap();
            let [after, before, dark] = ["after", "before", "dark"].map(|kind| format!("{kind}{index}.png"));
            lines += &format!("{}\n", json!({"file_name": after, "before": before, "dark": dark, "text": "add a cat"}));
        }
        studio.write("edits/metadata.jsonl", lines);
        let config = fs::read_to_string(studio.path("run.toml")).unwrap();
        studio.write("run.toml", config.replace("train_data_dir = \"img\"", "dataset_name = \"edits\""));
        let usual =
            studio.train("--cond_image_column before --validation_prompt a+cat --validation_image edits/dark0.png");
        assert!(studio.train("--cond_image_column dark").tensors != usual.tensors, "{name}");
    }
}

#[test]
fn an_edit_takes_several_references_of_any_shape() {
    for (name, length) in flow_families().filter(|(name, _)| EDITING.contains(name)) {
        let studio = studio(&format!("flow/{name}"), length);
        studio.unset("resolution");
        studio.configure("resolution = 64\nflip_aug = true");
        for index in 0..4 {
            let [first, second] = [0, 1].map(|number| format!("numbered/{index}_{number}.png"));
            studio.write(&first, fs::read(studio.path(&format!("img/2_cat/{}.png", 3 - index))).unwrap());
            studio.image(&second, 30, 120 + index);
            for (file, folder) in [(first, "first"), (second, "second")] {
                studio.write(&format!("{folder}/{index}.png"), fs::read(studio.path(&file)).unwrap());
            }
        }
        studio.write("prompts.txt", "a cat --s 2 --ci first/0.png --ci second/0.png");
        let run = "train run.toml --conditioning_data_dir numbered --sample_prompts prompts.txt";
        studio.run(run).exits(0, &["another shape than their images"]);
        let numbered = Tensors::read(&studio.path("out/last.safetensors")).tensors;
        assert!(
            studio.train("--conditioning_data_dir first --reference_data_dirs second").tensors == numbered,
            "{name}"
        );
        assert!(
            studio.train("--conditioning_data_dir second --reference_data_dirs first").tensors != numbered,
            "{name}"
        );

        let peak = |flags: &str| studio.dry_run(&format!("--recompute none {flags}"))["peak_bytes"].as_u64();
        assert!(peak("--conditioning_data_dir first") < peak("--conditioning_data_dir numbered"), "{name}");
        fs::remove_file(studio.path("second/2.png")).unwrap();
        let lacking = studio.run("train run.toml --conditioning_data_dir first --reference_data_dirs second");
        lacking.refuses(&["2.png has no control", "reference_data_dirs"]);
    }
}

#[test]
fn the_earlier_versions_of_qwen_image_edit_generate_diffusers_images() {
    let studio = studio("flow/qwen-image-edit", 128);
    studio.write("edited.png", fs::read(fixture("flux/dev.png")).unwrap());
    edit_json(&studio, "model/transformer/config.json", "zero_cond_t", false.into());
    for (class, version) in [("QwenImageEditPlusPipeline", "2509"), ("QwenImageEditPipeline", "first")] {
        edit_json(&studio, "model/model_index.json", "_class_name", class.into());
        studio.run(&format!("{SAMPLE} --model model --image edited.png")).ok();
        let psnr = psnr(&studio.path("sampled.png"), &fixture(&format!("flow/qwen-image-edit-{version}.png")));
        assert!(psnr > 60.0, "{version}: {psnr}");
    }
}

#[test]
fn a_language_model_may_lie_elsewhere() {
    let studio = studio("flow/hidream", 24);
    let usual = studio.train("").tensors;
    fs::rename(studio.path("model/text_encoder_4"), studio.path("llama")).unwrap();
    fs::rename(studio.path("model/tokenizer_4"), studio.path("words")).unwrap();
    studio.run("train run.toml").refuses(&["no Llama (text_encoder_4)", "text_encoder is not set"]);
    assert!(studio.train("--text_encoder llama --tokenizer words").tensors == usual);
    studio.copy_folder(&studio.path("words"), "llama");
    assert!(studio.train("--pretrained_text_encoder_4_name_or_path llama").tensors == usual);
}

#[test]
fn a_distilled_klein_takes_no_guidance() {
    let studio = studio("flow/klein", 48);
    let generate =
        |flags: &str| studio.run(&format!("{SAMPLE} --model model --t5xxl_max_token_length 48 {flags}")).ok().stderr;
    generate("--cfg 1 --out unguided.png");
    edit_json(&studio, "model/model_index.json", "is_distilled", true.into());
    assert!(generate("").contains("--cfg does nothing"));
    assert_eq!(studio.pixels("sampled.png").into_raw(), studio.pixels("unguided.png").into_raw());
}

#[test]
fn bad_input_is_named_before_loading() {
    let studio = studio("flow/z-image", 48);
    studio.copy_folder(&fixture("flow"), "all");
    let model = "--pretrained_model_name_or_path";
    for (flags, parts) in [
        (
            format!("{model} model/transformer/diffusion_pytorch_model.safetensors"),
            &["vae is not set", "text_encoder is not set"][..],
        ),
        (format!("{model} all/klein --text_encoder model/text_encoder"), &["only 3 layers"]),
        (
            format!("{model} model.safetensors --text_encoder model/text_encoder"),
            &["text_encoder is set", "is SDXL", "Remove it"],
        ),
        ("--text_encoder all/qwen-image".into(), &["cap_embedder"]),
        ("--text_encoder all/hidream/text_encoder_3".into(), &["no language model"]),
        ("--tokenizer all/flux2".into(), &["tokens", "tokenizer"]),
        ("--vae all/klein".into(), &["all/klein/vae", "32 channels"]),
        ("--vae model.safetensors".into(), &["model.safetensors", "4 channels"]),
        ("--t5xxl model.safetensors".into(), &["t5xxl is set", "is Z-Image"]),
        ("--network_weights all/qwen-image-lora.safetensors".into(), &["for Qwen-Image", "Z-Image"]),
        ("--network_module networks.lora --conditioning_data_dir img/2_cat".into(), &["no second image"]),
        ("--network_train_unet_only false --network_train_text_encoder_only".into(), &["Only the transformer"]),
        ("--network_module networks.loha --adapter_layout diffusers".into(), &["adapter_layout"]),
    ] {
        studio.run(&format!("train run.toml {flags}")).refuses(parts);
    }
    assert_eq!(studio.dry_run("")["warnings"], json!([]));
    let warnings =
        studio.dry_run("--guidance_scale 1 --text_encoder_lr 1e-4 --network_train_unet_only false")["warnings"]
            .to_string();
    assert!(
        warnings.contains("guidance_scale does nothing") && warnings.contains("text_encoder_lr does nothing"),
        "{warnings}"
    );

    edit_json(&studio, "model/text_encoder/config.json", "rope_parameters", json!({"rope_type": "yarn"}));
    studio.run("train run.toml").refuses(&["config.json", "yarn"]);
    edit_json(&studio, "model/model_index.json", "_class_name", "SanaPipeline".into());
    studio
        .run("train run.toml")
        .refuses(&["SanaPipeline", "SDXL, SD 1.5, Flux, Flux.2, Flux.2 Klein, Z-Image, Qwen-Image, HiDream"]);
}

/// A dry run refuses a tensor that is missing, has another shape, or is one that no layer takes.
#[test]
fn each_published_size_has_the_expected_tensors_and_its_preset_fits_11_gib() {
    let sizes: Value = serde_json::from_str(&unpack(&repository("src/components/published.json.gz"))).unwrap();
    for (size, published) in sizes.as_object().unwrap() {
        let studio = Studio::new();
        studio.copy_folder(&fixture("flow").join(published["family"].as_str().unwrap()), "model");
        for (name, network) in published["networks"].as_object().unwrap() {
            fs::remove_dir_all(studio.path(&format!("model/{name}"))).unwrap();
            studio.write(&format!("model/{name}/config.json"), network["config"].to_string());
            let shape =
                |(name, shape): (&String, &Value)| (name.clone(), serde_json::from_value(shape.clone()).unwrap());
            let layout = Vec::from_iter(network["shapes"].as_object().unwrap().iter().map(shape));
            write_hollow_model(&studio.path(&format!("model/{name}/model.safetensors")), &layout, json!({}));
        }
        if size == "krea2" {
            edit_json(&studio, "model/model_index.json", "text_encoder_select_layers", Value::Null);
        }
        studio.copy_folder(&studio.path("img/2_cat"), "control");
        studio.write("run.toml", fs::read(repository(&format!("configs/{size}-lora-12gb.toml"))).unwrap());
        let llama = if size == "hidream" { "--text_encoder model" } else { "" };
        let flags = format!(
            "--pretrained_model_name_or_path model {llama} --backend cpu --resolution 1024 --enable_bucket false \
            --assistant_lora none"
        );
        let plan = studio.dry_run(&format!("{flags} --max_memory 11GiB"));
        println!("{size}: {} bytes, and {} offloaded", plan["peak_bytes"], plan["offloaded_bytes"]);
        assert!(plan["peak_bytes"].as_u64().unwrap() <= 11 << 30, "{size}");
    }
}
