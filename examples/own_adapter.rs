//! Trains a kind of adapter that lorakiln does not have: `cargo run --release --example own_adapter -- OUTPUT_DIR`.

use std::error::Error;

use lorakiln::{Layer, Matrix, Start, Training};

const DEMO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/demo");

/// A LoRA with a gain for each output.
fn gained(layer: &Layer) -> Matrix {
    let down = Matrix::trainable("down", layer.rank, layer.inputs, Start::Uniform);
    let up = Matrix::trainable("up", layer.outputs, layer.rank, Start::Zero);
    let gains = Matrix::trainable("gains", layer.outputs, 1, Start::Constant(1.0));
    (gains * up).matmul(&down)
}

fn main() -> Result<(), Box<dyn Error>> {
    let output = std::env::args().nth(1).ok_or("give a folder for the output")?;
    let training = Training::new()
        .adapter_kind("gained", gained)
        .set("pretrained_model_name_or_path", format!("{DEMO}/base.safetensors"))
        .set("train_data_dir", format!("{DEMO}/pictures"))
        .set("output_dir", output)
        .set("backend", "cpu")
        .set("resolution", 64)
        .set("network_dim", 8)
        .set("network_alpha", 8)
        .set("learning_rate", 2e-3)
        .set("validation_split", 0.15)
        .set("seed", 1);

    for steps in [1, 100] {
        let best = training.clone().set("max_train_steps", steps).run(&())?.and_then(|trained| trained.best);
        let (_, loss) = best.ok_or("nothing was validated")?;
        println!("The validation loss within {steps} step(s): {loss:.4}");
    }
    Ok(())
}
