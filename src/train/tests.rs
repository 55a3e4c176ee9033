//! What a step does to the adapter, which files and metrics cannot show.

use super::Trainer;
use super::memory::stand_in;
use super::process_group::ProcessGroup;

use crate::config::StepPlan;
use crate::device::{DType, Device};
use crate::error::Result;
use crate::families::{Batch, Checkpoint, Example};
use crate::networks::Size;
use crate::nn::Loader;
use crate::precision::Policy;
use crate::progress::Silent;
use crate::random::Key;
use crate::replicas::{Replicas, launch};
use crate::testing::{assert_close, fixture_path, on_each_device, step_plan};
use crate::weights::{Export, Saved};

const DYLORA: &str = r#"
    network_module = "networks.dylora"
    network_dim = 6
    network_alpha = 3
    network_args = ["unit=2"]
    optimizer_type = "AdamW8bit"
    learning_rate = 1e-2
"#;

fn checkpoint() -> Checkpoint {
    Checkpoint::open(&fixture_path("sdxl.safetensors").into(), &Silent).unwrap()
}

fn batches(checkpoint: &Checkpoint) -> [Batch; 1] {
    [Batch::of(stand_in(checkpoint.family.spec(), Size { width: 56, height: 40 }, Key::new(0, 0, 0)), 1)]
}

/// A trainer that starts from the adapter in `path`, so that no factor is zero.
fn trainer(
    checkpoint: &Checkpoint,
    device: &Device,
    plan: &StepPlan,
    path: &std::path::Path,
    recomputed: usize,
) -> Trainer {
    let mut plan = plan.clone();
    plan.network.start = Some((path.to_owned(), false));
    Trainer::new(
        checkpoint,
        &Loader::new(device, Policy::choose(plan.precision, device).0),
        &plan,
        crate::families::KnownPrompts::in_memory(&[], false),
        recomputed,
    )
    .unwrap()
}

fn dylora(checkpoint: &Checkpoint, device: &Device, recomputed: usize) -> Trainer {
    trainer(checkpoint, device, &step_plan(DYLORA), &fixture_path("lora.safetensors"), recomputed)
}

/// The adapter with only the components `kept`.
fn truncated(trainer: &Trainer, kept: std::ops::Range<usize>) -> Vec<Saved> {
    let truncated = |Saved { name, shape, values }| {
        let (shape, values) = match shape[..] {
            [_, inputs] if name.contains("lora_down") => {
                (vec![kept.len(), inputs], values[kept.start * inputs..kept.end * inputs].to_vec())
            }
            [outputs, rank] => {
                (vec![outputs, kept.len()], values.chunks(rank).flat_map(|row| row[kept.clone()].to_vec()).collect())
            }
            _ => (shape, values),
        };
        Saved { name, shape, values }
    };
    trainer.export().unwrap().into_iter().map(truncated).collect()
}

fn flat(tensors: Vec<Saved>) -> Vec<f32> {
    tensors.into_iter().flat_map(|saved| saved.values).collect()
}

/// The number of a step that draws `rank`.
fn step_at(trainer: &Trainer, rank: usize) -> usize {
    (1..).find(|&number| trainer.network.sample_rank(Key::new(0, number, 0)) == rank).unwrap()
}

on_each_device! {
    fn recompute_gives_the_same_gradients(device) {
        let checkpoint = checkpoint();
        let [kept, half, recomputed] = [0, 14, usize::MAX].map(|recomputed| {
            let mut trainer = dylora(&checkpoint, &device, recomputed);
            trainer.gradients(&batches(&checkpoint), 6).unwrap();
            assert!(trainer.blocks > 14);
            trainer.network.export_gradients().unwrap()
        });
        // SDXL reads the first encoder before its last layer, so only that layer gets no gradient.
        for Saved { name, values, .. } in &recomputed {
            assert_eq!(values.iter().all(|&value| value == 0.0), name.starts_with("lora_te1_text_model_encoder_layers_1_"), "{name}");
        }
        let kept = flat(kept);
        assert!(kept == flat(half) && kept == flat(recomputed));
    }

    fn a_dylora_step_has_the_loss_of_its_truncation(device) {
        let checkpoint = checkpoint();
        let folder = tempfile::tempdir().unwrap();
        let mut whole = dylora(&checkpoint, &device, 0);
        let path = folder.path().join("cut.safetensors");
        Export::new(truncated(&whole, 0..2), DType::F32).write(&path, Default::default()).unwrap();
        let mut plain = trainer(&checkpoint, &device, &step_plan("network_dim = 2\nnetwork_alpha = 3"), &path, 0);

        let (full_rank_loss, _) = whole.gradients(&batches(&checkpoint), 6).unwrap();
        let step = whole.step(step_at(&whole, 2), 1.0, &batches(&checkpoint), &Silent).unwrap();
        let (loss, norm) = plain.gradients(&batches(&checkpoint), 2).unwrap();
        assert_eq!((step.rank, step.loss), (Some(2), loss));
        assert_close("the norm", &[step.grad_norm as f32], &[norm as f32], 1e-6);
        assert_ne!(step.loss, full_rank_loss);
    }

    fn a_dylora_step_leaves_higher_components_and_their_state(device) {
        let checkpoint = checkpoint();
        for optimizer in ["AdamW", "AdamW8bit"] {
            let plan = step_plan(&DYLORA.replace("AdamW8bit", optimizer));
            let mut trainer = trainer(&checkpoint, &device, &plan, &fixture_path("lora.safetensors"), 0);
            // A full step first, so that there is momentum that could move them.
            trainer.step(step_at(&trainer, 6), 1.0, &batches(&checkpoint), &Silent).unwrap();
            let look = |trainer: &Trainer| {
                let units = [0..2, 2..4, 4..6].map(|unit| flat(truncated(trainer, unit)));
                (units, trainer.optimizer.state_by_group())
            };
            let (values, state) = look(&trainer);
            trainer.step(step_at(&trainer, 4), 1.0, &batches(&checkpoint), &Silent).unwrap();
            let (new_values, new_state) = look(&trainer);
            assert_eq!([0, 1, 2].map(|unit| new_values[unit] == values[unit]), [false, false, true]);
            assert_eq!([0, 1, 2].map(|unit| new_state[unit] == state[unit]), [false, false, true]);
        }
    }

    fn an_overflow_is_skipped_and_lowers_the_scale(device) {
        let checkpoint = checkpoint();
        let plan = step_plan(&format!("{DYLORA}mixed_precision = 'fp16'\ninitial_loss_scale = 1099511627776"));
        let mut trainer = trainer(&checkpoint, &device, &plan, &fixture_path("lora.safetensors"), 0);
        let before = (flat(trainer.export().unwrap()), trainer.optimizer.state_by_group());
        let [first, second] = [1, 2].map(|number| trainer.step(number, 1.0, &batches(&checkpoint), &Silent).unwrap());
        assert!(first.skipped && first.loss.is_finite() && !first.grad_norm.is_finite());
        assert_eq!(second.loss_scale, first.loss_scale / 2.0);
        assert!(before == (flat(trainer.export().unwrap()), trainer.optimizer.state_by_group()));
    }
}

/// Which of three steps are skipped. `weight` scales the last replica's loss in each.
fn on_replicas(open: fn() -> Device, count: usize, toml: &str, weight: fn(usize) -> f32) -> Vec<bool> {
    let mut skipped = Vec::new();
    let work = |replicas: &Replicas| {
        let checkpoint = checkpoint();
        let device = open();
        let rank = replicas.place.rank;
        let mut trainer = trainer(&checkpoint, &device, &step_plan(toml), &fixture_path("lora.safetensors"), 0);
        trainer.process_group = ProcessGroup::form(&device, replicas)?;
        let step = |number: usize| {
            let example = stand_in(checkpoint.family.spec(), Size { width: 32, height: 32 }, Key::new(0, number, rank));
            let loss_weight = if rank == count - 1 { weight(number) } else { 1.0 };
            // In the last step, the last replica has no image.
            let batch = (number < 3 || rank < count - 1).then(|| Batch::of(Example { loss_weight, ..example }, 1));
            let metrics = trainer.step(number, 1.0, batch.as_slice(), &Silent)?;
            let bits: Vec<u32> = bytemuck::cast_vec(flat(trainer.export()?));
            let all = replicas.gather(&(bits, metrics.skipped, metrics.rank, trainer.loss_scale.get()))?;
            assert!(all.iter().all(|own| *own == all[0]), "after step {number}");
            Ok(metrics.skipped)
        };
        (1..=3).map(step).collect::<Result<Vec<_>>>()
    };
    launch(count, |replicas| work(replicas).map(|own| skipped = own), |replicas| work(replicas).map(drop)).unwrap();
    skipped
}

fn an_overflow_on_one_replica_skips_all(open: fn() -> Device, count: usize) {
    let toml = format!("{DYLORA}mixed_precision = 'fp16'\ninitial_loss_scale = 64");
    assert_eq!(on_replicas(open, count, &toml, |step| if step == 2 { 1e12 } else { 1.0 }), [false, true, false]);
}

#[test]
fn replicas_hold_the_same_bits_after_every_step() {
    an_overflow_on_one_replica_skips_all(Device::cpu, 3);
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn replicas_on_a_gpu_hold_the_same_bits_after_every_step() {
    an_overflow_on_one_replica_skips_all(crate::testing::gpu, 2);
}

#[test]
fn a_replica_that_panics_ends_the_others() {
    let work = |replicas: &Replicas| {
        (0..).try_for_each(|step| {
            assert!(step < 5 || replicas.place.rank != 2, "as a driver might");
            replicas.sum(&mut [1.0; 9])
        })
    };
    let cause = launch(3, work, work).unwrap_err().to_string();
    assert!(cause.contains("Replica 2") && cause.contains("crashed"), "{cause}");
}
