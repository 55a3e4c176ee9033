//! `doctor`, `bench` and the memory plan. Nothing here is timed.

use serde_json::{Value, json};

use crate::support::{Ran, Studio, on_each_backend, sdxl_layout, write_hollow_model};

const BENCH: &str = "bench --json --model model.safetensors --resolution 64 --steps 1 --mixed_precision no";

fn number(result: &Value, key: &str) -> u64 {
    result[key].as_u64().expect(key)
}

const BUCKETS: &str =
    "--train_data_dir shapes --resolution 48 --enable_bucket --bucket_reso_steps 8 --min_bucket_reso 16";

fn studio_with_three_shapes() -> Studio {
    let studio = Studio::new();
    [(48, 48), (72, 32), (24, 88)]
        .into_iter()
        .for_each(|(width, height)| studio.image(&format!("shapes/{width}.png"), width, height));
    studio
}

on_each_backend! {
    fn the_doctor_passes(backend) {
        let report = Studio::new().run(&format!("doctor --json --backend {backend}")).json();
        assert_eq!((&report["passed"], &report["device"]["backend"]), (&json!(true), &json!(backend)));
        let checks = report["checks"].as_array().unwrap();
        assert!(checks.iter().any(|check| check["name"] == "two training steps" && check["dtype"] == "fp16"));
        assert!(checks.iter().any(|check| check["name"].as_str().unwrap().ends_with("past fp16") && check["dtype"] == "fp16"));
    }

    fn the_plan_recomputes_only_what_the_budget_demands(backend) {
        let studio = Studio::new();
        let bench = |flags: &str| studio.run(&format!("{BENCH} --backend {backend} {flags}")).json();
        let none = bench("");
        let all = bench("--recompute all");
        let budget = number(&none, "peak_bytes").midpoint(number(&all, "peak_bytes"));
        let some = bench(&format!("--max_memory {budget}B"));
        assert_eq!((number(&none, "recomputed_segments"), &all["recomputed_segments"]), (0, &all["segments"]));
        assert!((1..number(&all, "segments")).contains(&number(&some, "recomputed_segments")));
        for result in [&none, &some, &all] {
            let ratio = number(result, "peak_bytes") as f64 / number(result, "estimated_peak_bytes") as f64;
            assert!((0.98..=1.02).contains(&ratio), "{result}");
        }
        assert!(number(&some, "peak_bytes") <= number(&some, "allocated_bytes") && number(&some, "allocated_bytes") <= budget, "{some}");
        assert!(some["host_seconds"].as_f64() <= some["seconds_per_step"].as_f64());
    }

    fn memory_stays_level_across_mixed_buckets(backend) {
        let studio = studio_with_three_shapes();
        // The first encoder alone keeps 60 steps short on a software driver; its gradient still crosses the U-Net.
        studio.train(&format!("{BUCKETS} --backend {backend} --max_train_steps 60 --unet_lr 0 --text_encoder_lr 1e-3 0"));
        let peaks = studio.metric("out/last.metrics.jsonl", "peak_bytes");
        let [early, late] = [&peaks[..20], &peaks[40..]].map(|peaks| peaks.iter().copied().fold(0.0, f64::max));
        assert!(peaks.iter().any(|&peak| peak < early) && (late / early - 1.0).abs() < 0.02, "{peaks:?}");
    }

    fn a_step_at_full_depth_takes_few_launches_and_one_read(backend) {
        let studio = Studio::new();
        let narrow = |side: usize| if side >= 128 && side != 49408 { side / 16 } else { side };
        let layout: Vec<_> = sdxl_layout().into_iter().map(|(name, shape)| (name, shape.into_iter().map(narrow).collect())).collect();
        let sizes = json!({"lorakiln.norm_groups": "4", "lorakiln.unet_head_width": "40", "lorakiln.text_head_width": "16"});
        write_hollow_model(&studio.path("model.safetensors"), &layout, sizes);
        let result = studio.run(&format!("{BENCH} --backend {backend} --recompute all")).json();
        println!("{result}");
        assert_eq!((number(&result, "recomputed_segments"), number(&result, "read_backs_per_step")), (87, 1));
        assert!(number(&result, "launches_per_step") <= 6_000);
    }
}

#[test]
fn the_doctor_gives_up_on_a_check_that_does_not_end() {
    Studio::new().run("doctor --backend cpu --timeout 0.000001").exits(1, &["gave no answer", "--timeout"]);
    Studio::new().run("doctor --backend cpu --timeout 0").refuses(&["--timeout", "above 0"]);
}

#[test]
fn the_full_report_says_why_a_bench_did_not_run() {
    let studio = Studio::new();
    studio.write("report/notes.txt", "mine");
    studio.run("doctor --backend cpu --full --out report --max_memory 1MiB").ok();
    assert_eq!(studio.files("report"), ["doctor.json", "notes.txt", "summary.md"]);
    let summary = std::fs::read_to_string(studio.path("report/summary.md")).unwrap();
    assert!(summary.contains("checks passed on") && summary.matches("Not timed: Training at 1024x1024").count() == 2);
    studio.run("doctor --backend cpu --full --out run.toml").refuses(&["--out run.toml"]);
    studio.run("doctor --backend cpu --full").refuses(&["--out"]);
}

/// Only a model whose every tensor was found is refused for its memory.
#[test]
fn every_family_can_be_timed_without_a_folder() {
    let studio = Studio::new();
    for family in [
        "sd15",
        "sdxl",
        "flux1",
        "flux2",
        "klein-4b",
        "klein-9b",
        "z-image",
        "qwen-image",
        "hidream",
        "krea2",
        "qwen-image-2.1",
        "qwen-image-edit",
        "anima",
        "flux3",
        "chroma",
        "ernie-image",
        "ideogram4",
        "sd35-large",
        "sd35-medium",
        "sd2",
    ] {
        let flags = format!("--family {family} --backend cpu --resolution 512 --max_memory 1MiB");
        studio.run(&format!("bench {flags}")).refuses(&["Training at 512x512", "--max_memory is 1.00 MiB"]);
    }
    studio.run("bench --family flux").refuses(&["--family", "flux1"]);
    studio.run("bench --family sdxl --blocks 1 1").refuses(&["--blocks", "flux1"]);
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs Vulkan"]
fn translated_shaders_are_kept_in_the_cache_folder() {
    let studio = Studio::new();
    let mut run =
        studio.command("bench --model model.safetensors --resolution 32 --steps 1 --mixed_precision no --backend wgpu");
    Ran::of(run.env("LORAKILN_CACHE_DIR", studio.path("own"))).ok();
    let files = std::fs::read_dir(studio.path("own/shaders")).unwrap();
    assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() > 200_000);
}

#[test]
fn results_are_compared_side_by_side() {
    let studio = Studio::new();
    let ours = studio.run(&format!("{BENCH} --backend cpu --ops")).json();
    assert!(ours["tflops"].as_f64().unwrap() > 0.0 && number(&ours["ops"]["convolution"], "flops") > 0);
    studio.write("ours.json", ours.to_string());
    studio.write("theirs.json", r#"{"seconds_per_step": 1000.5, "peak_bytes": 2147483648, "device": "a|b"}"#);
    let text = studio.run("bench --compare theirs.json ours.json").ok().stdout;
    assert!(
        text.find("| ours") < text.find("| theirs")
            && text.contains("a\\|b")
            && text.contains("█ 1000.500")
            && text.contains("█ 2.00 GiB"),
        "{text}"
    );
    studio.run("bench --compare ours.json run.toml").refuses(&["run.toml", "bench --json"]);
}

/// Mesa writes each shader that it is given to a folder, under a hash of its code.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs Mesa's Vulkan"]
fn a_new_bucket_size_compiles_no_new_shader() {
    let studio = studio_with_three_shapes();
    let shaders = |folder: &str, flags: &str| {
        std::fs::create_dir(studio.path(folder)).unwrap();
        let mut run = studio.command(&format!("train run.toml --backend wgpu --max_train_steps 3 {flags}"));
        Ran::of(run.env("MESA_SPIRV_DUMP_PATH", studio.path(folder))).ok();
        studio.files(folder)
    };
    let of_one_size = shaders("one", "");
    let of_three_more = shaders("three", BUCKETS);
    let is_mesa = studio.run("devices").ok().stdout.contains("Mesa");
    assert_eq!((of_one_size.len() > 20, &of_one_size), (is_mesa, &of_three_more));
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_memory_exits_1_with_the_cause() {
    let line = format!(
        "ulimit -v 1500000; exec '{}' bench --backend cpu --resolution 64 --max_memory 64GiB",
        env!("CARGO_BIN_EXE_lorakiln")
    );
    Ran::of(std::process::Command::new("sh").args(["-c", &line]).env("RAYON_NUM_THREADS", "2"))
        .exits(1, &["Out of memory", "--max_memory"]);
}
