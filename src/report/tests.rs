use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use image::{Rgb, RgbImage};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Exp1, StandardNormal};

use super::*;
use crate::events::Validation;

fn about(folder: &Path, steps: usize, steps_done: usize) -> About {
    About {
        folder: folder.to_owned(),
        name: "my_run #1".into(),
        steps,
        steps_done,
        overview: vec![("Model", "SDXL in fp16".into())],
        buckets: vec![(832, 1216, 40), (1024, 1024, 120), (1344, 768, 10)],
        prompts: [7, 8].map(|seed| Prompt { text: "a cat".into(), seed, control: None }).into(),
        config: "seed = 1".into(),
        bare_paths: Vec::new(),
        warnings: Vec::new(),
        events: None,
    }
}

fn metrics(step: usize, loss: f64) -> Metrics {
    let lr = 1e-4;
    let loss_scale = 1024.0;
    let seconds = 1.5;
    let peak_bytes = 1 << 33;
    Metrics {
        step,
        loss,
        lr,
        grad_norm: loss,
        loss_scale,
        skipped: false,
        seconds,
        peak_bytes,
        rank: None,
        validation: None,
    }
}

fn validated(step: usize, loss: f64, ranks: &[usize]) -> Metrics {
    let cut = |&rank: &usize| (rank, loss * (1.0 + 0.01 * (ranks[ranks.len() - 1] - rank) as f64));
    Metrics { validation: Some(Validation { loss, by_rank: ranks.iter().map(cut).collect() }), ..metrics(step, 0.1) }
}

/// Losses that scatter as widely as their mean, like those of diffusion at a batch of one.
fn noisy(steps: usize, seed: u64, mean: impl Fn(f64) -> f64) -> Vec<Metrics> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (1..=steps).map(|step| metrics(step, mean(step as f64 / steps as f64) * random.sample::<f64, _>(Exp1))).collect()
}

fn warnings(history: &[Metrics]) -> Vec<&'static str> {
    advice::of(history, history.len()).iter().filter(|advice| advice.is_warning).map(|advice| advice.title).collect()
}

fn last_page(report: &mut Report) -> String {
    report.end(Ending::Finished).unwrap();
    fs::read_to_string(report.page()).unwrap()
}

#[test]
fn a_hundred_thousand_steps_make_a_small_page_that_keeps_a_spike() {
    let folder = tempfile::tempdir().unwrap();
    let ranks = Vec::from_iter(1..=64);
    let mut report = Report::start(about(folder.path(), 100_000, 0));
    for mut metrics in noisy(100_000, 0, |share| 0.2 - 0.1 * share) {
        if metrics.step % 20 == 0 {
            metrics.validation = validated(metrics.step, metrics.loss, &ranks).validation;
        }
        metrics.skipped = metrics.step % 3 == 0;
        metrics.grad_norm = if metrics.step == 54_321 { 9e4 } else { 0.5 };
        report.add_step(&metrics).unwrap();
    }
    let page = last_page(&mut report);
    println!("{} bytes, written in {:?}", page.len(), report.written.1);
    assert!(page.len() < 300_000, "{}", page.len());
    assert!(page.contains(">10,000</text>") && page.contains(" 54.32,"), "the spike is lost");
}

#[test]
fn a_long_run_shows_a_bounded_grid_with_its_first_best_and_last_samples() {
    let folder = tempfile::tempdir().unwrap();
    let mut report = Report::start(about(folder.path(), 99, 0));
    for step in 0..100 {
        add_sample(&mut report, step, 0, &RgbImage::new(300, 4));
        if step == 90 {
            last_page(&mut report);
        }
    }
    report.set_best(Best { step: 37, loss: 0.1, file: folder.path().join("best.safetensors") });
    let page = last_page(&mut report);
    assert!((12..=24).contains(&page.matches("width=\"256\" height=\"4\"").count()));
    for step in [0, 37, 99] {
        assert!(page.contains(&format!("my_run%20%231_{step:06}_00_7.png")), "{step}");
    }
    assert_eq!(fs::read_dir(folder.path().join("sample")).unwrap().count(), 100);
}

#[test]
fn a_control_image_starts_its_row_and_a_failed_sample_leaves_a_gap() {
    let folder = tempfile::tempdir().unwrap();
    let mut about = about(folder.path(), 1, 0);
    about.prompts[1].control = Some(RgbImage::new(1024, 512));
    let mut report = Report::start(about);
    add_sample(&mut report, 0, 1, &RgbImage::new(8, 8));
    let page = last_page(&mut report);
    let rows: Vec<_> = page.split(r#"class="row""#).skip(1).collect();
    assert!(rows[0].contains("not generated") && !rows[0].contains("<img"));
    let [control, sample] = [r#"width="256" height="128""#, r#"width="8""#].map(|size| rows[1].find(size).unwrap());
    assert!(control < sample);
}

#[test]
fn a_resumed_run_has_its_steps_and_samples_up_to_its_state() {
    let folder = tempfile::tempdir().unwrap();
    let start = |steps_done| Report::start(about(folder.path(), 9, steps_done));
    // The file starts late, as it does when a run is resumed into another folder.
    let mut report = start(2);
    let overflow = Metrics { grad_norm: f64::INFINITY, skipped: true, ..metrics(3, 0.25) };
    for metrics in [overflow, validated(4, 0.5, &[4, 8]), validated(5, 0.25, &[]), metrics(6, 0.25)] {
        report.add_step(&metrics).unwrap();
        add_sample(&mut report, metrics.step, 1, &RgbImage::from_pixel(8, 8, Rgb([9; 3])));
    }
    let lines = |report: &Report| report.history.iter().map(|line| serde_json::to_string(line).unwrap()).collect();
    let written: Vec<_> = lines(&report);
    let mut resumed = start(5);
    assert!(written[1].ends_with(r#""validation_loss":0.5,"validation_loss_by_rank":{"4":0.52,"8":0.5}}"#));
    assert!(written[2].ends_with(r#""validation_loss":0.25}"#) && !written[3].contains("validation"));
    assert_eq!(lines(&resumed), written[..3]);
    let file = fs::read_to_string(folder.path().join("my_run #1.metrics.jsonl")).unwrap();
    assert_eq!(Vec::from_iter(file.lines()), written[..3]);
    assert_eq!(last_page(&mut resumed).matches("<img").count(), 3);

    let mut afresh = start(0);
    assert!(afresh.history.is_empty() && !last_page(&mut afresh).contains("<img"));
}

#[test]
fn a_page_that_cannot_be_written_stops_nothing() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("my_run #1.html")).unwrap();
    let mut report = Report::start(about(folder.path(), 1, 0));
    report.add_step(&metrics(1, 0.1)).unwrap();
    add_sample(&mut report, 1, 0, &RgbImage::new(8, 8));
    assert!(report.end(Ending::Finished).unwrap_err().to_string().contains("my_run #1.html cannot be written"));
}

#[test]
fn odd_values_are_plotted_inside_the_chart() {
    let values = [0.0, 1e-30, 1e-5, 0.1, 1.0, 1.0 + 1e-15, 3e38, f64::NAN];
    for (first, second) in values.into_iter().flat_map(|first| values.map(|second| (first, second))) {
        let history = [(1, first), (2, second)].map(|(step, value)| Metrics {
            lr: value,
            grad_norm: value,
            loss: value,
            ..validated(step, value, &[])
        });
        for length in 0..=2 {
            let charts = curves::of_run(&history[..length], None).unwrap();
            assert!(charts.matches("<text").count() < 50, "{charts}");
            assert!(!charts.contains("NaN") && !charts.contains("inf"), "{charts}");
        }
    }
}

/// How many of 100 runs get each warning.
fn tally(history: impl Fn(u64) -> Vec<Metrics>) -> BTreeMap<&'static str, usize> {
    let mut tally = BTreeMap::new();
    (0..100).flat_map(|seed| warnings(&history(seed))).for_each(|title| *tally.entry(title).or_default() += 1);
    println!("{tally:?}");
    tally
}

#[test]
fn a_trend_of_the_loss_is_named_only_where_it_stands_out_of_the_noise() {
    for steps in [300, 2000, 10_000] {
        assert!(tally(|seed| noisy(steps, seed, |share| 0.1 - 0.015 * share)).values().sum::<usize>() <= 3);
        assert!(!tally(|seed| noisy(steps, seed, |_| 0.1)).contains_key("The loss is rising"));
    }
    assert!(tally(|seed| noisy(20_000, seed, |_| 0.1))["The loss is flat"] >= 90);
    assert!(tally(|seed| noisy(2000, seed, |share| 0.1 + 0.1 * share))["The loss is rising"] >= 90);

    let level = |fall: f64| Vec::from_iter((1..=200).map(|step| validated(step, 1.0 - fall * step as f64, &[])));
    assert_eq!((warnings(&level(0.0)), warnings(&level(1e-4))), (vec!["The loss is flat"], vec![]));
}

#[test]
fn a_rise_of_the_validation_loss_is_told_from_its_jitter() {
    let run = |seed, curve: fn(f64) -> f64| {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut jittered = |loss: f64| loss * (1.0 + 0.01 * random.sample::<f64, _>(StandardNormal));
        Vec::from_iter((1..=30).map(|step| validated(step, jittered(curve(step as f64 / 30.0)), &[])))
    };
    assert!(tally(|seed| run(seed, |share| 0.1 + 0.05 * (-10.0 * share).exp())).values().sum::<usize>() <= 5);
    assert!(tally(|seed| run(seed, |share| 0.1 + 0.03 * (share - 0.4).powi(2)))["The validation loss is rising"] >= 95);

    let few = |losses: &[f64]| warnings(&Vec::from_iter((1..).zip(losses).map(|(at, &loss)| validated(at, loss, &[]))));
    assert_eq!(few(&[0.1, 0.08, 0.07, 0.075, 0.085, 0.1]), ["The validation loss is rising"]);
    assert!(few(&[0.1, 0.09, 0.08, 0.07, 0.06, 0.2]).is_empty(), "one measure is no trend");
}

#[test]
fn skipped_steps_are_a_warning_only_where_they_are_unusual() {
    let judge = |steps: usize, skipped: &[usize]| {
        let history =
            (1..=steps).map(|step| Metrics { skipped: skipped.contains(&step), ..metrics(step, 1.0 / step as f64) });
        Vec::from_iter(advice::of(&Vec::from_iter(history), steps).iter().map(|advice| advice.is_warning))
    };
    assert!(judge(3000, &[]).is_empty());
    assert_eq!(judge(3000, &[1, 2, 3, 4, 5, 6, 2010]), [false]);
    assert_eq!(judge(3000, &[900, 901, 920, 950, 951]), [true]);
    assert_eq!(judge(40, &[1, 2, 3]), [true]);
}

fn add_sample(report: &mut Report, step: usize, prompt: usize, image: &RgbImage) {
    let path = report.sample_path(step, prompt);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    image.save(&path).unwrap();
    report.hear(Event::Sample { step, prompt, path: &path }).unwrap();
}
