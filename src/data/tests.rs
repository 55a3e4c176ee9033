//! What the program's output cannot show: buckets beside kohya's, the examples of a step, and readers on any input.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use image::{Rgb, RgbImage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::batches::Moment;
use super::buckets::Bucketer;
use super::shard::Shard;
use super::{Dataset, Encoding, Latents, Order, caption, manifest, tags};
use crate::cache::Cache;
use crate::config::{CaptionPlan, Given, PreviewPlan};
use crate::device::Device;
use crate::error::Problems;
use crate::families::{Checkpoint, Example};
use crate::networks::Size;
use crate::nn::Loader;
use crate::precision::Policy;
use crate::progress::Silent;
use crate::random::Key;
use crate::replicas::Replicas;
use crate::weights::Weights;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parity/fixtures");

fn plan(options: &Value) -> PreviewPlan {
    let mut given = Given::default();
    given.add_toml("train_data_dir = 'img'\nresolution = 32", "defaults").unwrap();
    given.add_toml(&toml::to_string(options).unwrap(), "options").unwrap();
    PreviewPlan::new(&given, &Silent).unwrap()
}

fn captions(options: &Value) -> CaptionPlan {
    plan(options).data.datasets[0].subsets[0].handling.captions.clone()
}

/// What `written` becomes in each step of a run of `steps`, an epoch each.
fn seen(written: &str, options: &Value, steps: usize) -> Vec<String> {
    let plan = captions(options);
    let caption = caption::read(&caption::Source::Text(written.into()), &plan).unwrap().text;
    let moment = |done: usize| Moment { key: Key::new(1, done + 1, 0), epoch: done + 1, steps_done: done, steps };
    (0..steps).map(|done| tags::vary(&caption, &plan, moment(done))).collect()
}

#[test]
fn buckets_are_kohyas() {
    let mut fixture: Value = serde_json::from_slice(&fs::read(format!("{FIXTURES}/buckets.json")).unwrap()).unwrap();
    let sizes: Vec<(usize, usize)> = serde_json::from_value(fixture["sizes"].take()).unwrap();
    assert_eq!(sizes.len(), 200);
    for case in fixture["cases"].as_array_mut().unwrap() {
        case["options"]["enable_bucket"] = true.into();
        let bucketer = Bucketer::choose(&plan(&case["options"]).data.datasets[0], [].into_iter()).0;
        for (index, &(width, height)) in sizes.iter().enumerate() {
            let fit = bucketer.fit(Size { width, height }).unwrap();
            let own = [fit.framing.target, fit.resized].map(|size| [size.width, size.height]);
            assert_eq!(json!(own), case["fits"][index], "{width}x{height} under {}", case["options"]);
        }
    }
}

#[test]
fn captions_take_every_form_that_kohya_allows_and_no_other() {
    for (written, options, forms) in [
        ("a,b , c", json!({"shuffle_caption": true, "keep_tokens": 1}), &["a, b, c", "a, c, b"][..]),
        (
            "a, b ||| c, d ||| e",
            json!({"shuffle_caption": true, "keep_tokens_separator": "|||"}),
            &["a, b, c, d, e", "a, b, d, c, e"],
        ),
        ("a;;;b, c", json!({"shuffle_caption": true, "secondary_separator": ";;;"}), &["a,b, c", "c, a,b"]),
        ("a b", json!({"shuffle_caption": true, "caption_separator": " "}), &["a, b", "b, a"]),
        (
            "b, c",
            json!({"caption_tag_dropout_rate": 0.5, "keep_tokens": 1, "caption_prefix": "a,"}),
            &["a", "a, b", "a, b, c", "a, c"],
        ),
        ("a\nb", json!({"caption_dropout_rate": 0.5, "caption_suffix": "z"}), &["", "a b z"]),
        ("{a|b|} {{c}}\r\n\r\nd|{} {e|f", json!({"enable_wildcard": true}), &[" {c}", "a {c}", "b {c}", "d|{} {e|f"]),
    ] {
        let found = BTreeSet::from_iter(seen(written, &options, 100));
        assert_eq!(Vec::from_iter(&found), Vec::from_iter(forms), "{options}");
    }
    assert_eq!(seen("a", &json!({"caption_dropout_every_n_epochs": 2}), 4), ["a", "", "a", ""]);
    for warm_up in [2.0, 0.5] {
        let options = json!({"token_warmup_step": warm_up, "keep_tokens": 1});
        assert_eq!(seen("k, a, b, c", &options, 4), ["k, a", "k, a, b", "k, a, b, c", "k, a, b, c"]);
    }
    let dropped = seen("a", &json!({"caption_dropout_rate": 0.1}), 2000).iter().filter(|seen| seen.is_empty()).count();
    assert!((160..240).contains(&dropped), "{dropped}");
}

fn write_image(path: &Path, white_columns: u32) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    RgbImage::from_fn(48, 32, |x, _| Rgb([if x < white_columns { 255 } else { 0 }, 99, 0])).save(path).unwrap();
}

/// The examples of the steps after `skipped`.
fn examples(options: &Value, skipped: usize) -> Vec<Example> {
    let PreviewPlan { data, length, seed, .. } = plan(options);
    let cache = cache();
    let dataset = Dataset::check(&data, &cache, &Silent).unwrap();
    let checkpoint = Checkpoint::open(&Path::new(FIXTURES).join("sdxl.safetensors").into(), &Silent).unwrap();
    let loader = Loader::new(&Device::cpu(), Policy::FULL);
    let family = &*checkpoint.family;
    let replicas = &Replicas::alone();
    let encoding = Encoding { family, loader: &loader, replicas, cache: &cache };
    let latents = Latents::prepare(&dataset, &encoding, &Silent).unwrap();
    let order = Order::new(&dataset, &data, length, seed);
    latents
        .feed(order.iter().skip(skipped), replicas.place)
        .flat_map(|fed| fed.unwrap().1)
        .flat_map(|batch| batch.examples)
        .collect()
}

#[test]
fn masks_follow_their_images_and_skipping_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let [images, masks, class] = ["3_cat", "masks", "1_class"].map(|name| folder.path().join(name));
    [&images, &masks, &class].into_iter().for_each(|folder| write_image(&folder.join("a.png"), 20));
    let options = json!({
        "train_data_dir": images, "conditioning_data_dir": masks, "masked_loss": true, "reg_data_dir": class,
        "prior_loss_weight": 0.25, "flip_aug": true, "random_crop": true, "color_aug": true, "max_train_steps": 24,
        "caption_dropout_rate": 0.5,
    });
    let all = examples(&options, 0);
    assert_eq!(all.iter().filter(|example| example.loss_weight == 0.25 && example.loss_mask.is_none()).count(), 12);
    let mut sides = BTreeSet::new();
    for Example { loss_mask, framing, .. } in all.iter().filter(|example| example.loss_weight == 1.0) {
        let mask = loss_mask.as_ref().unwrap();
        let is_mirrored = mask[0] < mask[3];
        let is_white = |x: &usize| if is_mirrored { x + framing.crop.0 >= 28 } else { x + framing.crop.0 < 20 };
        let row = [0, 8, 16, 24].map(|start| (start..start + 8).filter(is_white).count() as f32 / 8.0);
        assert_eq!(*mask, row.repeat(4));
        sides.insert(is_mirrored);
    }
    assert_eq!(sides.len(), 2);

    let content = |example: &Example| (example.distribution.values.clone(), example.caption.clone(), example.framing);
    assert!(examples(&options, 15).iter().map(content).eq(all[15..].iter().map(content)));

    let PreviewPlan { data, length, .. } = plan(&json!({"train_data_dir": images, "max_train_steps": 1_000_000_000}));
    let order = Order::new(&Dataset::check(&data, &cache(), &Silent).unwrap(), &data, length, 1);
    let last: Vec<_> = order.iter().skip(999_999_998).map(|step| (step.number, step.epoch, step.ends_epoch)).collect();
    assert_eq!(last, [(999_999_999, 333_333_333, true), (1_000_000_000, 333_333_334, false)]);
}

#[test]
fn a_control_reaches_its_example_as_the_encoder_would_take_it() {
    let folder = tempfile::tempdir().unwrap();
    let [images, controls] = ["8_cat", "controls"].map(|name| folder.path().join(name));
    [&images, &controls].into_iter().for_each(|folder| write_image(&folder.join("a.png"), 20));
    let mut options = json!({"train_data_dir": images, "flip_aug": true, "random_crop": true, "max_train_steps": 8});
    assert!(examples(&options, 6).iter().all(|example| example.controls.is_empty()));
    options["conditioning_data_dir"] = json!(controls);
    let mut sides = BTreeSet::new();
    for Example { mut controls, framing, .. } in examples(&options, 0) {
        let control = controls.remove(0);
        let is_mirrored = control.values[0] < 0.0;
        let is_white = |x: usize| if is_mirrored { x + framing.crop.0 >= 28 } else { x + framing.crop.0 < 20 };
        let row = (0..32).flat_map(|x| [if is_white(x) { 1.0 } else { -1.0 }, 99.0 / 127.5 - 1.0, -1.0, 0.0]);
        assert_eq!((control.size, control.values), (framing.target, Vec::from_iter(row).repeat(32)));
        sides.insert(is_mirrored);
    }
    assert_eq!(sides.len(), 2);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_caption(
        bytes in prop_oneof![any::<Vec<u8>>(), "[{}|,; aé\r\n]{0,30}".prop_map(String::into_bytes)],
        separators in prop::array::uniform3("[|,; é]{0,2}"),
        counts in prop::array::uniform3(prop_oneof![0..4_i64, Just(i64::MAX)]),
        (chance, wildcards) in (0.0..=1.0, any::<bool>()),
    ) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        let plan = captions(&json!({
            "caption_separator": separators[0], "keep_tokens_separator": separators[1], "secondary_separator": separators[2],
            "keep_tokens": counts[0], "token_warmup_min": counts[1], "token_warmup_step": counts[2],
            "caption_tag_dropout_rate": chance, "enable_wildcard": wildcards, "shuffle_caption": true,
        }));
        match caption::read(&caption::Source::File(file.path().into()), &plan) {
            Ok(caption::Caption { text: caption, .. }) => {
                let moment = Moment { key: Key::new(1, 2, 0), epoch: 1, steps_done: 1, steps: 9 };
                prop_assert!(!tags::vary(&caption, &plan, moment).contains(['\r', '\n']));
            }
            Err(error) => prop_assert!(error.to_string().contains("save it as UTF-8")),
        }
    }

    #[test]
    fn any_manifest(text in r#"(\{("(file_name|caption|text|tags)":(1|null|"[a\\/.]{0,3}"|\["a",1?\]|\["a"\]|\{"tags":"a"\}),){0,3}"a":\{\}\}\n?){0,2}"#) {
        for ending in [".json", ".jsonl"] {
            let file = tempfile::NamedTempFile::with_suffix(ending).unwrap();
            let mut problems = Problems::default();
            fs::write(&file, &text).unwrap();
            let entries = manifest::read(file.path(), &plan(&json!({})).data.datasets[0].subsets[0], &mut problems);
            prop_assert!(text.is_empty() || !entries.is_empty() || problems.finish().is_err());
        }
    }

    #[test]
    fn any_damage_to_parquet(damage in any::<[(prop::sample::Index, u8); 3]>()) {
        let mut bytes = fs::read(format!("{FIXTURES}/poses/parquet/data/train-00001-of-00002.parquet")).unwrap();
        damage.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        let read = Shard::open(file.path().into()).and_then(|shard| {
            shard.images("", "pose")?.bytes.iter().try_for_each(|&leaf| shard.read(leaf, shard.rows(), |_| Ok(())))?;
            Ok((shard.read_texts(shard.texts("", "choices")?, shard.rows())?.len(), shard.rows()))
        });
        match read {
            Ok((texts, rows)) => prop_assert_eq!(texts, rows),
            Err(error) => prop_assert!(error.to_string().contains(&*file.path().to_string_lossy())),
        }
    }

    /// Cached latents and models are read by the same code.
    #[test]
    fn any_safetensors_header(
        dtype in prop::sample::select(vec!["F32", "F16", "BF16", "I8", "F4", "?"]),
        shape in prop::collection::vec(prop_oneof![4 => 0..3_u64, 1 => any::<u64>()], 0..3),
        end in prop_oneof![4 => (0..5_u64).prop_map(|words| 4 * words), 1 => any::<u64>()],
        damage in prop::option::weighted(0.3, any::<(prop::sample::Index, u8)>()),
    ) {
        let header = json!({"t": {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}}).to_string();
        let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; end.min(16) as usize]].concat();
        if let Some((place, byte)) = damage {
            *place.get_mut(&mut bytes) = byte;
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        match Weights::open(file.path()).and_then(|weights| weights.get("t").map(|tensor| tensor.to_vec())) {
            Ok(values) => prop_assert!(values.len() <= 8),
            Err(error) => prop_assert!(error.to_string().contains(&*file.path().to_string_lossy())),
        }
    }
}

fn cache() -> Cache {
    Cache::open(&std::env::temp_dir(), &Silent).unwrap()
}
