//! The events for TensorBoard and wandb, read without the program's own code.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use prost::encoding::decode_varint;
use serde_json::Value;

use crate::support::*;

/// A protocol buffer's fields, by number. A number is its bytes, the lowest first.
struct Message(Vec<(u64, Vec<u8>)>);

impl Message {
    fn new(mut bytes: &[u8]) -> Self {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = decode_varint(&mut bytes).unwrap();
            let number = matches!(key & 7, 0 | 2).then(|| decode_varint(&mut bytes).unwrap());
            let value = match (key & 7, number) {
                (0, Some(number)) => &number.to_le_bytes(),
                (_, Some(length)) => bytes.split_off(..length as usize).unwrap(),
                (kind, None) => bytes.split_off(..if kind == 1 { 8 } else { 4 }).unwrap(),
            };
            fields.push((key >> 3, value.to_vec()));
        }
        Self(fields)
    }

    fn all(&self, field: u64) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |(number, _)| *number == field).map(|(_, bytes)| &bytes[..])
    }

    fn number<T: bytemuck::Pod>(&self, field: u64) -> T {
        self.all(field).next().map_or(T::zeroed(), bytemuck::pod_read_unaligned)
    }
}

#[derive(Debug, Default, PartialEq)]
struct Log {
    version: Vec<u8>,
    /// The steps at which sessions start.
    starts: Vec<usize>,
    scalars: BTreeMap<String, Vec<(usize, f32)>>,
    /// The step, the height, width and channels, and the file.
    images: BTreeMap<String, Vec<DatasetImage>>,
}

type DatasetImage = (usize, [usize; 3], Vec<u8>);

/// Holds each record to its checksums, and to the order of steps and times.
fn read(path: &Path) -> Log {
    let file = fs::read(path).unwrap();
    let mut log = Log::default();
    let mut latest = (0, 0.0);
    let mut rest = &file[..];
    while !rest.is_empty() {
        let mut checked = |length: usize| {
            let (bytes, sum) = rest.split_off(..length + 4).unwrap().split_at(length);
            assert_eq!(
                bytemuck::pod_read_unaligned::<u32>(sum).wrapping_sub(0xa282_ead8).rotate_left(15),
                crc32c::crc32c(bytes)
            );
            bytes
        };
        let length = bytemuck::pod_read_unaligned(checked(8));
        let event = Message::new(checked(length));
        let time = event.number::<f64>(1);
        let step = event.number(2);
        assert!(step >= latest.0 && time >= latest.1 && time > 0.0, "step {step} at {time} follows {latest:?}");
        latest = (step, time);
        log.version.extend(event.all(3).flatten());
        log.starts.extend(event.all(7).filter(|session| Message::new(session).number::<u64>(1) == 1).map(|_| step));
        for value in Message::new(event.all(5).next().unwrap_or_default()).all(1).map(Message::new) {
            let tag = String::from_utf8(value.all(1).flatten().copied().collect()).unwrap();
            if let Some(image) = value.all(4).next().map(Message::new) {
                let shape = [1, 2, 3].map(|field| image.number(field));
                let file = image.all(4).flatten().copied();
                log.images.entry(tag).or_default().push((step, shape, file.collect()));
            } else {
                log.scalars.entry(tag).or_default().push((step, value.number(2)));
            }
        }
    }
    log
}

/// The last of the folder's `count` files. Those before it must be there, for a running TensorBoard, but empty.
fn only_log(studio: &Studio, folder: &str, count: usize) -> Log {
    let files = studio.files(folder);
    assert!(files.len() == count && files.iter().all(|file| file.starts_with("events.out.tfevents.")), "{files:?}");
    let mut logs: Vec<_> = files.iter().map(|file| read(&studio.path(folder).join(file))).collect();
    assert!(logs[..count - 1].iter().all(|log| *log == Log::default()));
    logs.remove(count - 1)
}

#[test]
fn this_reader_reads_what_tensorboard_writes() {
    let expected = Log {
        version: "brain.Event:2".into(),
        starts: vec![5],
        scalars: [("number".into(), vec![(300, 0.25)])].into(),
        images: [("picture".into(), vec![(300, [2, 3, 3], "picture".into())])].into(),
    };
    assert_eq!(read(&fixture("events.tfrecord")), expected);
}

#[test]
fn the_events_hold_each_step_and_sample_once_even_after_a_resume() {
    let studio = Studio::new();
    studio.write("prompts.txt", "a cat --s 1 --w 48 --h 32 --d 7");
    let flags = "--logging_dir logs --network_module networks.dylora --network_args unit=2 --validation_split 0.25 \
        --validate_every_n_steps 2 --sample_prompts prompts.txt --sample_every_n_steps 2";
    studio.train(&format!("{flags} --max_train_steps 7 --save_every_n_steps 3 --save_state"));
    studio.train(&format!("{flags} --max_train_steps 5 --resume out/last-step00000003-state --learning_rate 2e-3"));

    let log = only_log(&studio, "logs/last", 2);
    assert_eq!((&log.version[..], &log.starts[..]), (&b"brain.Event:2"[..], &[0][..]));
    let metrics = fs::read_to_string(studio.path("out/last.metrics.jsonl")).unwrap();
    let lines: Vec<Value> = metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for (tag, key, count) in [
        ("loss/current", "/loss", 5),
        ("lr/unet", "/lr", 5),
        ("norm/grad_norm", "/grad_norm", 5),
        ("norm/loss_scale", "/loss_scale", 5),
        ("time/step_seconds", "/seconds", 5),
        ("loss/validation/step_average", "/validation_loss", 3),
        ("loss/validation/rank_2", "/validation_loss_by_rank/2", 3),
        ("loss/validation/rank_4", "/validation_loss_by_rank/4", 3),
    ] {
        let values = (1..).zip(&lines).filter_map(|(step, line)| Some((step, line.pointer(key)?.as_f64()? as f32)));
        assert_eq!((&log.scalars[tag], log.scalars[tag].len()), (&values.collect(), count), "{tag}");
    }
    let average = mean(&studio.metric("out/last.metrics.jsonl", "loss"));
    assert!((f64::from(log.scalars["loss/average"][4].1) / average - 1.0).abs() < 1e-6);
    let file = |step: usize| fs::read(studio.path(&format!("out/sample/last_{step:06}_00_7.png"))).unwrap();
    assert!(log.images["sample_0"] == [0, 2, 4, 5].map(|step| (step, [32, 48, 3], file(step))));
}

#[test]
fn a_new_run_of_the_same_name_keeps_the_old_curve_apart() {
    let studio = Studio::new();
    studio.train("--logging_dir logs --max_train_steps 3");
    studio.train("--logging_dir logs --max_train_steps 1");
    let steps = |(run, files)| only_log(&studio, &format!("logs/{run}"), files).scalars["loss/current"].len();
    assert_eq!(Vec::from_iter(studio.files("logs").into_iter().zip([2, 1]).map(steps)), [1, 3]);
}

#[test]
fn a_run_resumed_into_another_folder_adds_to_the_curve() {
    let studio = Studio::new();
    studio.train("--logging_dir logs --save_state");
    studio.train("--logging_dir logs --resume out/last-state --output_dir elsewhere --max_train_steps 3");
    let logs = studio.files("logs/last").into_iter().map(|file| read(&studio.path(&format!("logs/last/{file}"))));
    let parts: Vec<_> = logs.map(|log| (log.starts, log.scalars["loss/current"].len())).collect();
    assert_eq!(parts, [(vec![0], 2), (vec![3], 1)]);
}

#[test]
fn wandb_gets_the_same_events_and_a_command_that_takes_them() {
    let studio = Studio::new();
    let said =
        studio.run("train run.toml --report_to wandb --tracker_project_name my+poses").ok().stdout.replace('"', "'");
    assert_eq!(only_log(&studio, "out/logs/my poses/last", 1).scalars["loss/current"].len(), 2);
    assert!(said.contains("wandb sync --legacy --project 'my poses' 'out/logs/my poses/last'"), "{said}");
    assert!(said.contains("pip install wandb==0.29.0 tensorboard pillow"), "{said}");
}
