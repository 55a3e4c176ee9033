//! `lorakiln queue`.

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

fn queue(studio: &Studio, action: &str) -> Ran {
    studio.run(&format!("queue {action} --workspace work --json"))
}

fn listed(studio: &Studio, keys: &[&str]) -> Value {
    let runs = queue(studio, "list").json();
    runs["runs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|run| Value::from_iter(keys.iter().map(|&key| run[key].clone())))
        .collect()
}

#[test]
fn runs_are_added_listed_removed_and_trained_from_any_folder() {
    let studio = Studio::new();
    assert_eq!(queue(&studio, "add run.toml").json()["id"], 1);
    studio.configure("output_name = 'removed'");
    queue(&studio, "add run.toml").ok();
    // The queue has its own copy.
    studio.write("run.toml", "network_dim = 'many'");
    queue(&studio, "add run.toml").refuses(&["network_dim"]);
    let command = "python sdxl_train_network.py --pretrained_model_name_or_path model.safetensors --train_data_dir img \
        --resolution 32 --network_dim 2 --max_train_steps 1 --output_name pasted --backend cpu";
    studio.write("run.sh", command);
    queue(&studio, "add run.sh").ok();
    queue(&studio, "remove 2").ok();
    queue(&studio, "remove 2").refuses(&["no run 2"]);
    assert_eq!(listed(&studio, &["id", "state", "step", "steps"]), json!([[1, "queued", 0, 2], [3, "queued", 0, 1]]));

    let elsewhere = Ran::of(studio.command("queue --workspace ../work run").current_dir(studio.path("img"))).ok();
    assert_eq!(elsewhere.stdout.matches("finished").count(), 2, "{}", elsewhere.stdout);
    assert!(
        ["out/last.safetensors", "work/runs/3-pasted/output/pasted.safetensors"]
            .iter()
            .all(|file| studio.path(file).is_file())
    );
    assert!(!studio.path("out/removed.safetensors").exists());
}

#[test]
fn a_run_that_fails_fails_the_command_after_the_others_have_trained() {
    let studio = Studio::new();
    fs::copy(studio.path("model.safetensors"), studio.path("other.safetensors")).unwrap();
    queue(&studio, "add run.toml").ok();
    studio.configure("pretrained_model_name_or_path = 'other.safetensors'\noutput_name = 'other'");
    queue(&studio, "add run.toml").ok();
    fs::rename(studio.path("model.safetensors"), studio.path("moved")).unwrap();
    queue(&studio, "run").exits(1, &["Run 1", "model.safetensors does not exist"]);
    assert_eq!(listed(&studio, &["state"]), json!([["failed"], ["finished"]]));

    fs::rename(studio.path("moved"), studio.path("model.safetensors")).unwrap();
    queue(&studio, "resume 1").ok();
    queue(&studio, "run").ok();
}

#[cfg(unix)]
#[test]
fn two_programs_share_a_queue_and_ctrl_c_saves_the_run() {
    let studio = Studio::new();
    studio.configure("max_train_steps = 1000000");
    queue(&studio, "add run.toml").ok();
    let mut workers = [(); 2].map(|()| {
        studio.command("queue run --workspace work").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    });
    within_patience(|| (listed(&studio, &["step"])[0][0].as_u64() > Some(1)).then_some(())).unwrap();
    Ran::of(std::process::Command::new("kill").args(["-INT", &workers[0].id().to_string()])).ok();
    assert_eq!(workers.each_mut().map(|worker| worker.wait().unwrap().code()), [Some(130), Some(0)]);
    assert_eq!(listed(&studio, &["state"]), json!([["stopped"]]));
    assert_eq!(
        fs::read_to_string(studio.path("work/runs/1-last/log.txt")).unwrap().matches("Loading the model").count(),
        1
    );
    assert!(studio.path("out/last-state").is_dir());
}

#[test]
fn a_queue_of_format_1_still_opens_and_a_later_or_damaged_one_is_left_alone() {
    let studio = Studio::new();
    let stored = fs::read(repository("tests/formats/queue-1.sqlite")).unwrap();
    studio.write("work/queue.sqlite", &stored);
    let expected = json!([
        [1, "finished", "finished", 2, 2],
        [2, "failed", "failed", 0, 2],
        [4, "waiting", "queued", 0, 2],
        [3, "died", "stopped", 0, 2],
    ]);
    assert_eq!(listed(&studio, &["id", "name", "state", "step", "steps"]), expected);
    assert_eq!(queue(&studio, "add run.toml").json()["id"], 5);

    // SQLite keeps a file's own version in these bytes.
    let mut later = stored;
    later[60..64].copy_from_slice(&99_u32.to_be_bytes());
    for (bytes, part) in [(later, "later lorakiln"), (vec![7; 4096], "Move it away")] {
        studio.write("work/queue.sqlite", &bytes);
        queue(&studio, "list").refuses(&["queue.sqlite", part]);
        assert!(fs::read(studio.path("work/queue.sqlite")).unwrap() == bytes);
    }
}

#[test]
fn a_new_queue_leaves_the_folders_of_a_lost_one_alone_and_an_import_keeps_its_warnings() {
    let studio = Studio::new();
    studio.write("work/runs/1-last/config.toml", "mine");
    let job = "{job: extension, config: {process: [{network: {linear: 2}, train: {steps: 1, bogus: 1}, \
        model: {name_or_path: model.safetensors, arch: sdxl}, datasets: [{folder_path: img/2_cat, resolution: 32}]}]}}";
    studio.write("job.yaml", job);
    assert_eq!(queue(&studio, "add job.yaml").exits(0, &["train.bogus"]).json()["id"], 2);
    assert_eq!(fs::read(studio.path("work/runs/1-last/config.toml")).unwrap(), b"mine");
    Ran::of(studio.command("train runs/2-last/config.toml --dry_run").current_dir(studio.path("work"))).ok();
}
