//! The crate as another program uses it.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use lorakiln::{Command, ErrorKind, Layer, Matrix, Observer, Start, Step, Training};

use crate::support::*;

fn training(studio: &Studio) -> Training {
    let training = Training::new().config_file(studio.path("run.toml")).unwrap();
    training
        .set("pretrained_model_name_or_path", fixture("sdxl.safetensors").display())
        .set("train_data_dir", repository("examples/demo/pictures").display())
        .set("output_dir", studio.path("out").display())
}

fn tensors(training: &Training) -> Tensors {
    Tensors::read(&training.run(&()).unwrap().unwrap().adapter)
}

fn pair(layer: &Layer) -> (Matrix, Matrix) {
    let down = Matrix::trainable("lora_down.weight", layer.rank, layer.inputs, Start::Uniform);
    (down, Matrix::trainable("lora_up.weight", layer.outputs, layer.rank, Start::Zero))
}

/// `up * down`, by way of every operation. Its further matrices do not change that at first.
fn roundabout(layer: &Layer) -> Matrix {
    let (down, up) = pair(layer);
    let one = |name, rows, columns| Matrix::trainable(name, rows, columns, Start::Constant(1.0));
    let turned = down.transposed().matmul(&up.transposed()).transposed();
    let widened = one("unit", 1, 1).matmul(&one("row", 1, layer.inputs));
    turned * 0.25 + (up * one("column", layer.outputs, 1)).matmul(&(down * widened)) * one("unit", 1, 1) * 0.75
}

/// Stops after the first step.
struct Impatient(Cell<bool>);

impl Observer for Impatient {
    fn progress(&self, phase: &str, done: usize, total: Option<usize>) {
        self.0.update(|stops| stops || (phase, done, total) == ("Training", 1, Some(2)));
    }

    fn should_stop(&self) -> bool {
        self.0.get()
    }
}

/// Asks for a checkpoint and samples after the first step.
#[derive(Default)]
struct Listener {
    losses: RefCell<Vec<f64>>,
    files: RefCell<Vec<(usize, PathBuf)>>,
    commands: RefCell<Vec<Command>>,
}

impl Observer for Listener {
    fn step(&self, step: &Step) {
        self.losses.borrow_mut().push(step.loss);
        if step.number == 1 {
            self.commands.replace(vec![Command::Save, Command::Sample]);
        }
    }

    fn sample(&self, step: usize, path: &Path) {
        self.files.borrow_mut().push((step, path.to_owned()));
    }

    fn saved(&self, step: usize, path: &Path) {
        self.files.borrow_mut().push((step, path.to_owned()));
    }

    fn command(&self) -> Option<Command> {
        self.commands.borrow_mut().pop()
    }
}

#[test]
fn an_observer_sees_the_loss_and_asks_for_samples_and_checkpoints() {
    let studio = Studio::new();
    studio.write("prompts.txt", "a cat --s 1");
    let training = training(&studio).set("sample_prompts", studio.path("prompts.txt").display());
    let listener = Listener::default();
    training.set("sample_at_first", false).run(&listener).unwrap();

    let logged = studio.metric("out/last.metrics.jsonl", "loss");
    let heard = listener.losses.take();
    assert!(heard.len() == 2 && heard.iter().zip(logged).all(|(heard, logged)| (heard - logged).abs() < 1e-12));
    let files = listener.files.take();
    assert!(files.iter().all(|(_, path)| path.exists()));
    let kinds = Vec::from_iter(files.iter().map(|(step, path)| (*step, path.extension().unwrap().to_str().unwrap())));
    assert_eq!(kinds, [(1, "safetensors"), (1, "png"), (2, "png")]);
}

#[test]
fn it_trains_what_the_command_trains() {
    let studio = Studio::new();
    studio.copy_folder(&repository("examples/demo/pictures"), "smileys");
    let own = tensors(&training(&studio).set("device", "0,0").set_list("network_args", ["conv_dim=2"]));
    assert!(own.tensors == studio.train("--train_data_dir smileys --device 0,0 --network_args conv_dim=2").tensors);
}

on_each_backend! {
    fn a_formula_for_a_lora_trains_as_a_lora(backend) {
        let studio = Studio::new();
        let usual = training(&studio).set("backend", backend).set("optimizer_type", "SGD").set("learning_rate", 3);
        let usual = usual.set("network_dim", 3).set("max_grad_norm", 0).set("lora_layers", "attn1.to_v,conv_shortcut");
        let lora = tensors(&usual);
        let own = tensors(&usual.adapter_kind("roundabout", roundabout));
        assert!(relative_error(&own.values("lora_up"), &lora.values("lora_up")) < 1e-3);
        assert_eq!(own.metadata["ss_network_module"], "roundabout");
        // With `up * down` at W, the first gradients of a module's row, column and unit all sum to that of W's scale.
        let moved = |name: &str| own.values(name).iter().map(|&value| f64::from(value) - 1.0).sum::<f64>();
        let row = moved(".row");
        let column = moved(".column");
        let unit = moved(".unit");
        assert!(row != 0.0 && (column / row - 1.0).abs() < 0.05 && (unit / row - 2.0).abs() < 0.1, "{row} {column} {unit}");
    }
}

#[test]
fn a_run_of_ones_own_kind_stops_and_goes_on_exactly() {
    let studio = Studio::new();
    let own = training(&studio).adapter_kind("roundabout", roundabout).set_list("network_args", ["dora_wd=True"]);
    assert_eq!(own.run(&Impatient(Cell::new(false))).unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(studio.metric("out/last.metrics.jsonl", "step"), [1.0]);
    assert!(tensors(&own.clone().set("resume", "latest")).tensors == tensors(&own).tensors);
}

#[test]
fn wrong_formulas_and_options_are_refused() {
    let studio = Studio::new();
    let refuses = |training: Training, part: &str| {
        let error = training.run(&()).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(part), "{error}");
    };
    type Formula = fn(&Layer) -> Matrix;
    let formulas: [(Formula, &str); 6] = [
        (|layer| pair(layer).0, "the layer's weight is"),
        (|layer| pair(layer).0 + pair(layer).1, "adds matrices of"),
        (|layer| pair(layer).0.matmul(&pair(layer).0), "multiplies matrices of"),
        (|layer| pair(layer).1 * Matrix::trainable("lora_up.weight", 1, 1, Start::Zero), "two different"),
        (|layer| Matrix::trainable("alpha", layer.outputs, layer.inputs, Start::Zero), "\"alpha\""),
        (|_| Matrix::trainable("none", 0, 4, Start::Zero), "(0, 4)"),
    ];
    formulas.into_iter().for_each(|(formula, part)| refuses(training(&studio).adapter_kind("wrong", formula), part));
    for (option, value) in
        [("network_module", "networks.dylora"), ("scale_weight_norms", "1"), ("network_dropout", "0.1")]
    {
        refuses(training(&studio).adapter_kind("roundabout", roundabout).set(option, value), option);
    }
    refuses(training(&studio).set("resolution", "large"), "resolution");
    assert!(!studio.path("out").exists());
}
