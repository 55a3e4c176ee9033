//! Models, and the making of a config, through the API.

use serde_json::{Value, json};

use super::server::*;
use crate::hub::serve;
use crate::support::*;

fn table(answer: &Answer) -> toml::Table {
    answer.json()["config"].as_str().unwrap().parse().unwrap()
}

#[test]
fn an_edit_keeps_the_rest_of_the_text_as_it_is() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let config = "# Mine\nlearning_rate = 1e-4 # slow\nmax_train_epochs = 3\nseed = 1\n\n[network]\nnetwork-dim = 8\nnetwork_alpha = 4\n";
    let set = json!({
        "learning_rate": "2e-4", "max_train_steps": "50", "seed": null, "network_dim": "16", "flip_aug": "true",
        "trigger_word": "1\"\nseed = 2", "network_args": ["conv_dim=4"], "resolution": "512,768",
    });
    let edited = server.post("configs/edit", json!({"config": config, "set": set}));
    let expected = toml::toml! {
        learning_rate = 2e-4
        flip_aug = true
        max_train_steps = 50
        network_args = ["conv_dim=4"]
        network_dim = 16
        resolution = "512,768"
        trigger_word = "1\"\nseed = 2"
        [network]
        network_alpha = 4
    };
    assert_eq!(table(&edited), expected);
    let edited = edited.json();
    assert!(edited["config"].as_str().unwrap().starts_with("# Mine\nlearning_rate = 2e-4 # slow\n"), "{edited}");
    assert_eq!([&edited["values"]["learning_rate"], &edited["values"]["network_alpha"]], ["2e-4", "4"]);
}

#[test]
fn every_option_is_offered_with_its_help() {
    let studio = Studio::new();
    let options = Server::start(&studio).get("options");
    let page = std::fs::read_to_string(repository("docs/options.md")).unwrap();
    let documented = page
        .split("## Other names")
        .next()
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(
        Vec::from_iter(options.as_array().unwrap().iter().map(|option| &option["name"])),
        Vec::from_iter(documented)
    );
    assert!(options.as_array().unwrap().iter().all(|option| option["help"].as_str().unwrap().len() > 5));
}

#[test]
fn a_purpose_and_a_datasets_layout_give_a_config_that_trains() {
    let studio = Studio::new();
    studio.copy_folder(&fixture("flow/klein"), "klein");
    for (folder, extra) in [("pairs", "control"), ("masked", "masks")] {
        studio.image(&format!("{folder}/a.png"), 64, 64);
        studio.image(&format!("{folder}/{extra}/a.png"), 64, 64);
        studio.write(&format!("{folder}/a.txt"), "a cat");
    }
    let server = Server::start(&studio);
    let draft = |folder: &str, model: &str, purpose: &str| {
        let dataset = &server.post("datasets", json!({"path": folder})).json()["id"];
        let mut wishes =
            json!({"dataset": dataset, "model": model, "purpose": purpose, "trigger_word": "-ohwx", "device": cpu()});
        wishes["distilled"] = if model == "klein" { false.into() } else { Value::Null };
        server.post("configs/draft", wishes)
    };
    let subject = table(&draft("img", "model.safetensors", "subject"));
    assert_eq!([&subject["output_name"], &subject["trigger_word"]], [&"img".into(), &"-ohwx".into()]);
    let style = table(&draft("masked", "model.safetensors", "style"));
    assert!(
        style["masked_loss"] == true.into() && style["network_dim"].as_integer() > subject["network_dim"].as_integer()
    );
    draft("img", "klein", "edit").refuses(422, &["pairs", "control"]);
    draft("img", "model.safetensors", "fun").refuses(422, &["subject"]);

    let mut edit = table(&draft("pairs", "klein", "edit"));
    assert!(edit["conditioning_data_dir"].as_str().unwrap().ends_with("control"));
    edit.insert("max_train_steps".into(), 1.into());
    let run = server.queue(&edit.to_string());
    server.ends(&run, "finished");
    assert_eq!(server.get(&format!("{run}/files"))["samples"].as_array().unwrap().len(), 2);
}

#[test]
fn another_trainers_config_and_an_adapter_are_imported() {
    let studio = Studio::new();
    studio.train("--network_dim 6");
    let server = Server::start(&studio);
    let adapter = std::fs::read(studio.path("out/last.safetensors")).unwrap();
    assert_eq!(table(&server.send("POST", "configs/import?name=cat.safetensors", adapter))["network_dim"], 6.into());
    let command = "accelerate launch sdxl_train_network.py --network_dim 12 --learning_rate 3e-4";
    assert_eq!(table(&server.send("POST", "configs/import?name=run.sh", command))["network_dim"], 12.into());
    let problems =
        server.send("POST", "configs/import?name=run.json", "{").refuses(422, &["run.json is not a valid JSON"]);
    assert!(!problems.to_string().contains(".scratch"), "{problems}");
}

#[test]
fn models_are_found_with_their_family_and_missing_parts_and_are_downloaded() {
    let studio = Studio::new();
    studio.copy_folder(&fixture("sdxl"), "served");
    studio.copy_folder(&fixture("flux/dev"), "ComfyUI/models/diffusers/flux");
    std::fs::remove_dir_all(studio.path("ComfyUI/models/diffusers/flux/text_encoder_2")).unwrap();
    std::fs::copy(fixture("sd15.safetensors"), studio.place("ComfyUI/models/checkpoints/old/sd.safetensors")).unwrap();
    studio.write("ComfyUI/models/checkpoints/broken.safetensors", "half");
    studio.write("ComfyUI/models/loras/style.safetensors", "not read");
    let (hub, _) = serve(studio.path("served"));
    let server = Server::with(&studio, Server::command(&studio, "--port 0").env("HF_ENDPOINT", &hub));
    server.post("folders", json!({"path": "nowhere"})).refuses(422, &["nowhere"]);
    let folder = server.post("folders", json!({"path": "ComfyUI"})).json();

    let download = |id: &str| format!("jobs/{}", server.post("downloads", json!({"id": id})).json()["id"]);
    assert!(
        server.ends(&download("owner/other"), "failed")["problems"][0].as_str().unwrap().contains("Check the name")
    );
    assert!(
        server.ends(&download("https://hub.example/owner/tiny/tree/main"), "finished")["phase"]
            .as_str()
            .unwrap()
            .starts_with("Downloading")
    );
    server.post("downloads", json!({"id": "--help"})).refuses(422, &["no Hub id"]);

    let found = server.get("models");
    let listed = found["models"]
        .as_array()
        .unwrap()
        .iter()
        .map(|model| json!([model["name"], model["family"], model["parts"][0]["option"]]));
    assert_eq!(
        Value::from_iter(listed),
        json!([["sd.safetensors", "SD 1.5", null], ["flux", "Flux", "t5xxl"], ["owner/tiny", "SDXL", null]])
    );
    assert!(
        found["others"].as_array().unwrap().len() == 1
            && found["others"][0].as_str().unwrap().contains("broken.safetensors")
    );
    server.send("DELETE", &format!("folders/{}", folder["id"]), "").json();
    assert_eq!(server.get("models")["models"].as_array().unwrap().len(), 1);
}
