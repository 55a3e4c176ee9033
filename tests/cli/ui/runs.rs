//! The queue of runs, through the API.

use std::fs;

use serde_json::{Value, json};

use super::server::*;
use crate::support::*;

const ENDLESS: &str = "max_train_steps = 1000000";

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn output_file(run: &Value, ending: &str) -> std::path::PathBuf {
    format!("{}{ending}", run["output"].as_str().unwrap()).into()
}

fn steps_in_metrics(studio: &Studio, run: &Value) -> Vec<f64> {
    studio.metric(output_file(run, ".metrics.jsonl").to_str().unwrap(), "step")
}

fn command(server: &Server, run: &str, verb: &str) -> Answer {
    server.send("POST", &format!("{run}/{verb}"), "")
}

#[test]
fn a_queued_run_gives_the_adapter_that_train_gives() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let route = server.queue(&format!("# Mine\n{}", config(&studio, "output_name = 'cat'")));
    let run = server.ends(&route, "finished");
    assert_eq!([&run["name"], &run["step"], &run["steps"]], [&json!("cat"), &json!(2), &json!(2)]);
    assert_eq!(server.get("runs"), json!([run]));
    assert!(Tensors::read(&output_file(&run, ".safetensors")).tensors == studio.train("").tensors);

    let download = server.fetch(&format!("{route}/checkpoint?name=cat.safetensors"));
    assert!(download.bytes == fs::read(output_file(&run, ".safetensors")).unwrap());
    assert!(server.get(&format!("{route}/log"))["text"].as_str().unwrap().contains("after 2 steps"));
    assert_eq!(server.fetch(&format!("{route}/events")).text().matches(r#""event":"step""#).count(), 2);
    // Its config is an ordinary one, which works from any folder.
    let stored = studio.path("work/runs/1-cat/config.toml");
    assert!(fs::read_to_string(&stored).unwrap().starts_with("# Mine\n"));
    Ran::of(studio.command("train --dry_run").arg(&stored).current_dir(studio.path("work"))).ok();

    server.send("DELETE", &route, "").json();
    server.fetch(&route).refuses(404, &["no run 1"]);
    assert!(output_file(&run, ".safetensors").is_file());
}

#[test]
fn a_bad_config_is_refused_with_its_options_and_nothing_is_queued() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let add = |config: String| server.post("runs", json!({"config": config}));
    let problems = add(config(&studio, "network_dim = 'many'")).refuses(422, &["In the config, network_dim"]);
    assert_eq!(problems[0]["option"], "network_dim");
    add(config(&studio, "train_data_dir = 'nowhere'")).refuses(422, &["nowhere"]);
    add("network_dim = ".into()).refuses(422, &["not valid TOML"]);
    add(String::new()).refuses(422, &["pretrained_model_name_or_path"]);
    add(config(&studio, "huggingface_repo_id = 'a/b'\nhuggingface_token = 'hf_secret'")).refuses(422, &["HF_TOKEN"]);
    server.post("runs", json!({"confg": ""})).refuses(422, &["confg"]);
    server.send("POST", "runs", "{").refuses(422, &["JSON"]);
    let sweep = |sweep| server.post("runs", json!({"config": config(&studio, ""), "sweep": sweep}));
    sweep(json!({"network_dim": [4, "many"]})).refuses(422, &["network_dim"]);
    sweep(json!({"rank": [4]})).refuses(422, &["no option rank"]);
    sweep(json!({"seed": Vec::from_iter(0..26)})).refuses(422, &["25 runs"]);
    assert_eq!(server.get("runs"), json!([]));
    assert!(!studio.path("work/runs").exists() && studio.files("work/.scratch").is_empty());
    for verb in ["stop", "resume", "sample", "save"] {
        command(&server, "runs/7", verb).refuses(404, &["no run 7"]);
    }
}

#[test]
fn runs_wait_for_their_device_in_the_order_that_they_are_given() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let first = server.queue(&config(&studio, ENDLESS));
    let sweep = json!({"learning_rate": ["1e-3", 0.002], "network_dim": [2, 4]});
    let unseeded = config(&studio, "output_name = 'cat'").replace("seed = 1\n", "");
    assert_eq!(server.post("runs", json!({"config": unseeded, "sweep": sweep})).json()["ids"], json!([2, 3, 4, 5]));
    server.passes_step(&first, 0);
    server.post("runs/5/move", json!({"place": 0})).json();
    command(&server, "runs/3", "stop").json();
    let runs = server.get("runs");
    assert_eq!(column(&runs, "name"), json!(["last", "cat_0.002_4", "cat_1e-3_2", "cat_1e-3_4", "cat_0.002_2"]));
    assert_eq!(column(&runs, "state"), json!(["running", "queued", "queued", "stopped", "queued"]));
    command(&server, "runs/2", "sample").refuses(409, &["only while it trains"]);
    server.send("DELETE", &first, "").refuses(409, &["Stop it first"]);

    command(&server, &first, "stop").json();
    server.wait("runs", |runs| {
        let in_state = |state: &str| runs.as_array().unwrap().iter().filter(|run| run["state"] == state).count();
        assert!(in_state("running") <= 1, "{runs}");
        in_state("finished") == 3
    });
    let started = [5, 2, 4]
        .map(|id| output_file(&server.get(&format!("runs/{id}")), ".toml").metadata().unwrap().modified().unwrap());
    assert!(started.is_sorted() && server.get("runs/3")["step"] == 0);
    let comparison = server.get("comparison?runs=2,4,5");
    assert_eq!(column(&comparison["options"], "name"), json!(["learning_rate", "network_dim"]));
    assert_eq!(comparison["options"][1]["values"], json!(["2", "2", "4"]));
    assert!(comparison["html"].as_str().unwrap().contains("cat_0.002_4 #5"));
}

#[test]
fn a_run_samples_saves_stops_resumes_and_is_extended_as_if_it_had_never_stopped() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let route = server
        .queue(&config(&studio, &format!("{ENDLESS}\nsample_prompts = ['a cat --s 1']\nsample_at_first = false")));
    server.passes_step(&route, 0);
    command(&server, &route, "sample").json();
    command(&server, &route, "save").json();
    server.wait(&format!("{route}/files"), |files| {
        files["samples"][0].is_object() && files["checkpoints"][0].is_object()
    });
    command(&server, &route, "resume").refuses(409, &["running"]);
    command(&server, &route, "stop").json();
    let run = server.ends(&route, "stopped");
    let step = run["step"].as_u64().unwrap();
    assert_eq!([&run["last_state_step"], &run["problems"]], [&json!(step), &json!([])]);

    let extend = |steps: u64| server.post(&format!("{route}/extend"), json!({"steps": steps}));
    extend(step).refuses(409, &["more than"]);
    extend(step + 2).json();
    server.ends(&route, "finished");
    command(&server, &route, "resume").refuses(409, &["extend"]);
    extend(step + 4).json();
    let run = server.ends(&route, "finished");
    assert_eq!(steps_in_metrics(&studio, &run), Vec::from_iter((1..=step + 4).map(|step| step as f64)));
    assert!(
        Tensors::read(&output_file(&run, ".safetensors")).tensors
            == studio.train(&format!("--max_train_steps {}", step + 4)).tensors
    );
    // The end of the shorter run is still there to choose.
    let steps = column(&server.get(&format!("{route}/files"))["checkpoints"], "step");
    assert!(steps.as_array().unwrap().ends_with(&[json!(step + 2), json!(step + 4)]), "{steps}");
}

#[test]
fn runs_outlive_a_killed_server_and_the_next_one_goes_on_with_the_queue() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let first = server.queue(&config(&studio, ENDLESS));
    let second = server.queue(&config(&studio, ""));
    let before = server.passes_step(&first, 1);
    server.kill();

    let lines = || fs::read_to_string(output_file(&before, ".metrics.jsonl")).unwrap().lines().count();
    let done = lines();
    within_patience(|| (lines() > done + 3).then_some(())).expect("the run must go on alone");
    let server = Server::start(&studio);
    let after = server.get(&first);
    assert!(
        after["state"] == "running" && after["pid"] == before["pid"] && after["step"].as_u64() > Some(done as u64),
        "{after}"
    );
    assert_eq!(server.get(&second)["state"], "queued");

    // It also ends while no server is there.
    server.kill();
    studio.run("queue stop 1 --workspace work").ok();
    within_patience(|| (!output_file(&before, "").with_file_name(".last.lock").exists()).then_some(())).unwrap();
    let server = Server::start(&studio);
    server.ends(&second, "finished");
    let run = server.ends(&first, "stopped");
    assert_eq!(
        steps_in_metrics(&studio, &run),
        Vec::from_iter((1..=run["step"].as_u64().unwrap()).map(|step| step as f64))
    );
    assert_eq!(run["last_state_step"], run["step"]);
}

#[cfg(unix)]
#[test]
fn a_killed_run_shows_as_stopped_and_resumes_from_its_last_state() {
    let kill = |run: &Value| Ran::of(std::process::Command::new("kill").args(["-9", &run["pid"].to_string()])).ok();
    let studio = Studio::new();
    let server = Server::start(&studio);
    let route = server.queue(&config(&studio, &format!("{ENDLESS}\nsave_state_every_minutes = 0.001")));
    let next = server.queue(&config(&studio, ""));
    kill(&server.wait(&route, |run| run["last_state_step"].as_u64() > Some(1)));
    let run = server.ends(&route, "stopped");
    assert!(run["problems"][0].as_str().unwrap().contains("ended with no warning") && run["pid"].is_null(), "{run}");
    server.ends(&next, "finished");

    // With the server gone too, as in a power cut.
    assert_eq!(command(&server, &route, "resume").json()["problems"], json!([]));
    let resumed = server.passes_step(&route, run["step"].as_u64().unwrap() + 2);
    server.kill();
    kill(&resumed);
    let server = Server::start(&studio);
    let steps = server.ends(&route, "stopped")["step"].as_u64().unwrap() + 3;
    server.post(&format!("{route}/extend"), json!({"steps": steps})).json();
    let run = server.ends(&route, "finished");
    assert_eq!(steps_in_metrics(&studio, &run), Vec::from_iter((1..=steps).map(|step| step as f64)));
    assert!(
        Tensors::read(&output_file(&run, ".safetensors")).tensors
            == studio.train(&format!("--max_train_steps {steps}")).tensors
    );
}

#[test]
fn a_failed_run_tells_its_cause_and_the_queue_goes_on() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let diverging =
        server.queue(&config(&studio, "optimizer_type = 'SGD'\nlearning_rate = 1e30\nmax_train_steps = 50"));
    let next = server.queue(&config(&studio, ""));
    let run = server.ends(&diverging, "failed");
    assert!(run["problems"][0].as_str().unwrap().contains("learning_rate"), "{run}");
    server.ends(&next, "finished");
}

#[test]
fn a_run_never_shows_or_resumes_the_files_of_a_later_one_with_its_name() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let [first, second] =
        ["out", "img/../out"].map(|folder| server.queue(&config(&studio, &format!("output_dir = '{folder}'"))));
    server.ends(&second, "finished");
    assert_eq!(server.get(&first)["replaced_by"], 2);
    assert_eq!(server.get(&format!("{first}/files"))["checkpoints"], json!([]));
    server.post(&format!("{first}/extend"), json!({"steps": 9})).refuses(409, &["Run 2", "Clone"]);
    assert!(studio.path("out/last.previous-1/last.safetensors").is_file());
    assert!(!server.get(&format!("{first}/config"))["clone"].as_str().unwrap().contains("output_dir"));
}

#[test]
fn a_checkpoint_is_tried_as_sample_would_and_copied_without_replacing_anything() {
    let studio = Studio::new();
    studio.write("ComfyUI/models/loras/last.safetensors", "another");
    let server = Server::start(&studio);
    let route =
        server.queue(&config(&studio, "learning_rate = 0.05\nsave_every_n_steps = 1\nv_parameterization = true"));
    let run = server.ends(&route, "finished");
    let generate = |checkpoints: Value| {
        let trial = json!({
            "checkpoints": checkpoints, "strengths": [-0.5], "prompts": ["--a cat"], "seed": 3,
            "width": 32, "height": 32, "steps": 2, "device": cpu(),
        });
        let job = format!("jobs/{}", server.post(&format!("{route}/try"), trial).json()["id"]);
        server.ends(&job, "finished");
        image::load_from_memory(&server.fetch(&format!("{job}/image")).bytes).unwrap().into_rgb8()
    };
    let adapter = output_file(&run, ".safetensors");
    let flags = "--prompt=--a+cat --seed 3 --width 32 --height 32 --steps 2 --backend cpu --v_parameterization";
    studio
        .run(&format!("sample --model model.safetensors --adapter {}:-0.5 {flags} --out own.png", adapter.display()))
        .ok();
    assert!(generate(json!(["last.safetensors"])) == studio.pixels("own.png"));
    assert!(generate(json!(["last-step00000001.safetensors", "last.safetensors"])).width() >= 3 * 32);

    server.post("folders", json!({"path": "ComfyUI"})).json();
    let folder = &server.get("models")["lora_folders"][0];
    for _ in 0..2 {
        server.post(&format!("{route}/copy"), json!({"name": "last.safetensors", "folder": folder})).json();
    }
    let expected =
        [("last-2.safetensors".into(), fs::read(adapter).unwrap()), ("last.safetensors".into(), b"another".to_vec())];
    assert!(studio.contents("ComfyUI/models/loras") == expected.into());
}

#[test]
fn a_resumed_run_follows_its_config_and_takes_no_other_runs_state() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let route = server
        .queue(&config(&studio, "output_dir = 'out'\nmax_train_steps = 4\nsave_every_n_steps = 2\nsave_state = true"));
    server.ends(&route, "finished");
    let edit = |old: &str, new: &str| {
        let config = fs::read_to_string(studio.path("work/runs/1-last/config.toml")).unwrap();
        studio.write("work/runs/1-last/config.toml", config.replace(old, new));
    };
    let resumed_after = |steps: u64| {
        server.post(&format!("{route}/extend"), json!({"steps": steps})).json();
        server.ends(&route, "finished");
        let log = server.get(&format!("{route}/log"))["text"].take();
        log.as_str().unwrap().rsplit("resuming after step ").next().unwrap().lines().next().unwrap().to_owned()
    };
    fs::remove_dir_all(studio.path("out/last-state")).unwrap();
    assert_eq!(resumed_after(5), "4");
    edit("seed = 1", "seed = 1\nresume = 'out/last-step00000002-state'");
    assert_eq!([resumed_after(3), resumed_after(4)], ["2", "3"]);
    edit("output_dir", "output_dir = 'moved' # ");
    assert_eq!(resumed_after(6), "4");
    assert_eq!(server.get(&format!("{route}/files"))["checkpoints"][0]["step"], 6);

    studio.run("train run.toml --output_dir moved --max_train_steps 7").ok();
    server.post(&format!("{route}/extend"), json!({"steps": 9})).refuses(409, &["another run"]);
}

#[test]
fn an_extended_controlnet_keeps_its_last_save() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let controlnet =
        "network_module = 'controlnet'\nconditioning_data_dir = 'img/2_cat'\noutput_name = 'cn'\noverwrite = true";
    let route = server.queue(&config(&studio, controlnet));
    server.ends(&route, "finished");
    server.post(&format!("{route}/extend"), json!({"steps": 3})).json();
    server.ends(&route, "finished");
    assert_eq!(column(&server.get(&format!("{route}/files"))["checkpoints"], "name"), json!(["cn-step00000002", "cn"]));
}
