//! What a step does to the adapter, which files and metrics cannot show.

use super::Trainer;
use super::memory::stand_in;

use crate::config::StepPlan;
use crate::device::{DType, Device};
use crate::models::{Checkpoint, Example, Size};
use crate::nn::Loader;
use crate::precision::Policy;
use crate::progress::Silent;
use crate::random::Key;
use crate::testing::{assert_close, fixture_path, on_each_device, step_plan};
use crate::weights::{Export, Saved, write_atomically};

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

fn batches(checkpoint: &Checkpoint) -> [Vec<Example>; 1] {
    [vec![stand_in(checkpoint.family.facts(), Size { width: 56, height: 40 }, Key::new(0, 0, 0))]]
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
    Trainer::new(checkpoint, &Loader::new(device, Policy::choose(plan.precision, device).0), &plan, &[], recomputed)
        .unwrap()
}

fn dylora(checkpoint: &Checkpoint, device: &Device, recomputed: usize) -> Trainer {
    trainer(checkpoint, device, &step_plan(DYLORA), &fixture_path("lora.safetensors"), recomputed)
}

/// The adapter with only the components `kept`.
fn cut(trainer: &Trainer, kept: std::ops::Range<usize>) -> Vec<Saved> {
    let cut = |Saved { name, shape, values }| {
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
    trainer.export().unwrap().into_iter().map(cut).collect()
}

fn flat(tensors: Vec<Saved>) -> Vec<f32> {
    tensors.into_iter().flat_map(|saved| saved.values).collect()
}

/// The number of a step that draws `rank`.
fn step_at(trainer: &Trainer, rank: usize) -> usize {
    (1..).find(|&number| trainer.network.draw_rank(Key::new(0, number, 0)) == rank).unwrap()
}

on_each_device! {
    fn recompute_gives_the_same_gradients(device) {
        let checkpoint = checkpoint();
        let [kept, half, recomputed] = [0, 14, usize::MAX].map(|recomputed| {
            let mut trainer = dylora(&checkpoint, &device, recomputed);
            trainer.gradients(&batches(&checkpoint), 6).unwrap();
            assert!(trainer.segments > 14);
            trainer.network.export_gradients().unwrap()
        });
        // SDXL reads the first encoder before its last layer, so only that layer gets no gradient.
        for Saved { name, values, .. } in &recomputed {
            assert_eq!(values.iter().all(|&value| value == 0.0), name.starts_with("lora_te1_text_model_encoder_layers_1_"), "{name}");
        }
        let kept = flat(kept);
        assert!(kept == flat(half) && kept == flat(recomputed));
    }

    fn a_dylora_step_has_the_loss_of_its_cut(device) {
        let (checkpoint, folder) = (checkpoint(), tempfile::tempdir().unwrap());
        let (mut whole, path) = (dylora(&checkpoint, &device, 0), folder.path().join("cut.safetensors"));
        let file = Export::new(cut(&whole, 0..2), DType::F32).unwrap().to_bytes(Default::default()).unwrap();
        write_atomically(&path, &file).unwrap();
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
                let units = [0..2, 2..4, 4..6].map(|unit| flat(cut(trainer, unit)));
                (units, trainer.optimizer.state_by_cohort())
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
        let before = (flat(trainer.export().unwrap()), trainer.optimizer.state_by_cohort());
        let [first, second] = [1, 2].map(|number| trainer.step(number, 1.0, &batches(&checkpoint), &Silent).unwrap());
        assert!(first.skipped && first.loss.is_finite() && !first.grad_norm.is_finite());
        assert_eq!(second.loss_scale, first.loss_scale / 2.0);
        assert!(before == (flat(trainer.export().unwrap()), trainer.optimizer.state_by_cohort()));
    }
}
