//! Whatever a config holds, reading it ends in a plan or in problems.

use std::fs;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

use super::{ALIASES, FOREIGN, Given, Plan, definitions};
use crate::error::Result;
use crate::progress::Silent;

const OTHER_KEYS: &str = "LoRA_type optimizer max_resolution epoch lr_warmup additional_parameters noise_offset_type \
    conv_dim unit datasets subsets general image_dir num_repeats batch_size class_tokens is_reg metadata_file";
const RUN: &str =
    "pretrained_model_name_or_path = 'm'\ntrain_data_dir = 'i'\noutput_dir = 'o'\nresolution = 512\nnetwork_dim = 4";

fn key() -> impl Strategy<Value = String> {
    let own: Vec<_> = definitions().map(|definition| definition.name).collect();
    let foreign: Vec<_> = FOREIGN.iter().flat_map(|group| group.names()).collect();
    let other: Vec<_> = OTHER_KEYS.split_whitespace().chain(ALIASES.iter().map(|alias| alias.name)).collect();
    prop_oneof![4 => select(own), 1 => select(foreign), 3 => select(other)].prop_map(str::to_owned)
}

fn value() -> impl Strategy<Value = Value> {
    let words = ["", "0", "Standard", "LyCORIS/LoKr", "1,2", "~", "a=b", "nan", "--seed 1 --x='", "é\\"];
    let simple = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (0..2000).prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        select(words.to_vec()).prop_map(Value::from),
        ".{0,8}".prop_map(Value::from),
    ];
    simple.prop_recursive(2, 8, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            object(inner).prop_map(Value::from)
        ]
    })
}

fn object(value: impl Strategy<Value = Value>) -> impl Strategy<Value = Map<String, Value>> {
    prop::collection::vec((key(), value), 0..4).prop_map(Map::from_iter)
}

fn plan(name: &str, bytes: &[u8]) -> Result<Plan> {
    plan_over(RUN, name, bytes)
}

fn plan_over(run: &str, name: &str, bytes: &[u8]) -> Result<Plan> {
    let folder = tempfile::tempdir().unwrap();
    let mut given = Given::default();
    fs::write(folder.path().join(name), bytes).unwrap();
    given.add_toml(run, "run")?;
    given.add_file(&folder.path().join(name))?;
    Plan::new(&given, &Silent)
}

/// A plan's resolved config gives that plan again; a refusal says something.
fn is_sound(outcome: Result<Plan>) -> bool {
    match outcome {
        Ok(first) => plan_over("", "again.toml", first.resolved(1).as_bytes())
            .is_ok_and(|again| again.resolved(1) == first.resolved(1)),
        Err(error) => !error.to_string().is_empty(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes(bytes in prop_oneof![any::<Vec<u8>>(), r#"[\[\]{}=:,."'\\\n a1é]{0,40}"#.prop_map(String::into_bytes)]) {
        prop_assert!(is_sound(plan("a.toml", &bytes)) && is_sound(plan("a.json", &bytes)));
    }

    #[test]
    fn any_values(config in object(value())) {
        prop_assert!(is_sound(plan("a.json", json!(config).to_string().as_bytes())));
        prop_assert!(is_sound(plan("a.toml", toml::to_string(&config).unwrap_or_default().as_bytes())));
    }

    #[test]
    fn any_preset(mut preset in object(value())) {
        preset.entry("LoRA_type").or_insert("Standard".into());
        prop_assert!(is_sound(plan("a.json", json!(preset).to_string().as_bytes())));
    }

    #[test]
    fn any_dataset_config(general in object(value()), mut dataset in object(value()), mut subset in object(value())) {
        subset.entry("image_dir").or_insert("img".into());
        dataset.entry("subsets").or_insert(json!([subset]));
        let config = json!({"dataset_config": {"general": general, "datasets": [dataset]}});
        prop_assert!(is_sound(plan("a.json", config.to_string().as_bytes())));
    }
}

#[test]
fn a_preset_gives_the_options_that_the_gui_would() {
    let translated = |preset: Value| {
        let document = serde_json::from_value::<toml::Table>(preset).unwrap().into_iter().collect();
        let out = super::import::Translation::new("preset".into());
        super::import::gui_preset::translate(document, &out).unwrap();
        json!(toml::Table::from_iter(out.finish().0.into_iter().map(|entry| (entry.place.key, entry.value))))
    };
    assert_eq!(
        translated(json!({
            "LoRA_type": "LyCORIS/LoKr", "LyCORIS_preset": "full", "conv_dim": 8.0, "conv_alpha": 1, "factor": -1,
            "dora_wd": true, "use_cp": false, "unit": 1, "down_lr_weight": "sine",
            "noise_offset_type": "Multires", "noise_offset": 0.05, "multires_noise_iterations": 6,
            "lr_warmup": "5", "unet_lr": 1e-4, "text_encoder_lr": 0, "max_timestep": 0,
            "optimizer_args": "\"weight_decay=0.1\" betas=0.9,0.99",
            "additional_parameters": "--max_grad_norm=0 --lr_scheduler_args \"T_max=30\" eta_min=0 --flip_aug",
        })),
        json!({
            "network_module": "lycoris.kohya",
            "network_args": ["algo=lokr", "conv_dim=8", "conv_alpha=1", "preset=full", "dora_wd=True", "factor=-1"],
            "multires_noise_iterations": 6, "lr_warmup_steps": 0.05, "unet_lr": 1e-4, "network_train_unet_only": true,
            "optimizer_args": ["weight_decay=0.1", "betas=0.9,0.99"],
            "max_grad_norm": "0", "lr_scheduler_args": ["T_max=30", "eta_min=0"], "flip_aug": true,
        })
    );
    assert_eq!(
        translated(
            json!({"LoRA_type": "Standard", "conv_dim": 8, "noise_offset": 0.05, "multires_noise_iterations": 6})
        ),
        json!({"network_module": "networks.lora", "network_args": [], "noise_offset": 0.05})
    );
}
