//! Concept sliders, from prompts and from images.

use std::fs;

use image::{Rgb, RgbImage};

use crate::support::*;

const PROMPTS: &str = "--slider_target a+white+circle+on+a+green+background --slider_positive a+white+circle+on+a+red+background --slider_negative a+white+circle+on+a+blue+background";

/// It trains the demo's model, and has no images.
fn demo_studio() -> Studio {
    let studio = Studio::new();
    studio.write("model.safetensors", fs::read(repository("examples/demo/base.safetensors")).unwrap());
    studio.unset("train_data_dir");
    studio.configure("resolution = 64\nnetwork_alpha = 4\nnetwork_train_unet_only = true");
    studio
}

/// The mean of red less blue, at each strength from -2 to 2.
fn redness(studio: &Studio) -> Vec<f64> {
    let at = |strength: i32| {
        let sample = "sample --model model.safetensors --prompt a+white+circle+on+a+green+background --width 64 --height 64 --steps 12 --cfg 1 --seed 3 --backend cpu";
        studio.run(&format!("{sample} --adapter out/last.safetensors:{strength} --out at{strength}.png")).ok();
        let pixels = studio.pixels(&format!("at{strength}.png"));
        mean(&Vec::from_iter(pixels.pixels().map(|&Rgb([red, _, blue])| f64::from(red) - f64::from(blue))))
    };
    (-2..=2).map(at).collect()
}

#[test]
fn prompts_alone_move_a_colour_steadily() {
    let studio = demo_studio();
    studio.write("prompts.txt", "a circle --s 2");
    let flags = format!("{PROMPTS} --slider_guidance 0.25 --max_train_steps 100 --learning_rate 2e-3");
    assert_eq!(studio.dry_run(&flags)["class_images_to_draw"], 16);
    let adapter = studio.train(&format!(
        "{flags} --sample_prompts prompts.txt --sample_at_first false --save_every_n_steps 98 --save_state"
    ));
    assert!(adapter.tensors.keys().all(|name| name.contains(".lora_") || name.ends_with(".alpha")));
    let samples =
        Vec::from_iter(studio.files("out/sample").iter().map(|name| studio.pixels(&format!("out/sample/{name}"))));
    assert!(samples.len() == 3 && samples[0] != samples[1] && samples[1] != samples[2]);

    let redness = redness(&studio);
    assert!(redness.is_sorted() && redness[4] - redness[0] > 10.0, "{redness:?}");
    assert!(studio.train(&format!("{flags} --resume out/last-step00000098-state")).tensors == adapter.tensors);
}

#[test]
fn two_folders_of_images_do_too() {
    let studio = demo_studio();
    for (folder, colour) in [("red", [200, 90, 60]), ("blue", [60, 90, 200])] {
        for size in [12, 16, 20, 24] {
            let is_inside = |x: u32, y: u32| x.abs_diff(32).pow(2) + y.abs_diff(32).pow(2) < size * size;
            let image = RgbImage::from_fn(64, 64, |x, y| Rgb(if is_inside(x, y) { [250; 3] } else { colour }));
            image.save(studio.place(&format!("{folder}/{size}.png"))).unwrap();
            studio.write(&format!("{folder}/{size}.txt"), "a white circle on a green background");
        }
    }
    studio.train("--train_data_dir red --slider_negative_dir blue --max_train_steps 80 --learning_rate 2e-3");
    let redness = redness(&studio);
    assert!(redness.is_sorted() && redness[4] - redness[0] > 10.0, "{redness:?}");
}

#[test]
fn a_flow_model_learns_one_on_given_images() {
    let studio = crate::families::studio("flow/z-image", 48);
    let run = "--validation_split 0.25 --validate_every_n_steps 1 --max_train_steps 8 --learning_rate 0.01";
    studio.run(&format!("train run.toml {PROMPTS} {run}")).exits(0, &["take the place of the images' captions"]);
    let losses = studio.metric("out/last.metrics.jsonl", "validation_loss");
    assert!(losses[7] < losses[0], "{losses:?}");
}

#[test]
fn what_makes_no_slider_is_refused() {
    let studio = Studio::new();
    for (flags, part) in [
        ("--slider_positive old".to_owned(), "slider_negative 0"),
        ("--slider_positive old --slider_negative old --slider_target person".to_owned(), "nothing to learn"),
        (format!("{PROMPTS} --network_module full"), "networks.lora"),
        (format!("{PROMPTS} --slider_negative_dir img"), "slider_negative_dir"),
        ("--slider_negative_dir missing".to_owned(), "slider_negative_dir"),
    ] {
        studio.run(&format!("train run.toml {flags}")).refuses(&[part]);
    }
}
