//! Trains the demo's model from Rust: `cargo run --release --example train -- OUTPUT_DIR`.

use std::error::Error;

use lorakiln::{Observer, Training};

const DEMO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/demo");

struct Printer;

impl Observer for Printer {
    fn warning(&self, text: &str) {
        eprintln!("warning: {text}");
    }

    fn progress(&self, phase: &str, done: usize, total: Option<usize>) {
        if let Some(total) = total.filter(|_| done.is_multiple_of(20)) {
            println!("{phase} {done}/{total}");
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let output = std::env::args().nth(1).ok_or("give a folder for the output")?;
    let training = Training::new()
        .config_file(format!("{DEMO}/demo.toml"))?
        .set("pretrained_model_name_or_path", format!("{DEMO}/base.safetensors"))
        .set("train_data_dir", format!("{DEMO}/pictures"))
        .set("output_dir", output)
        .set("backend", "cpu")
        .set("max_train_steps", 60)
        .set_list("validation_prompt", ["a yellow smiley on a blue background"]);

    if let Some(trained) = training.run(&Printer)? {
        println!("Saved {} at a loss of {:.4}", trained.adapter.display(), trained.loss);
    }
    Ok(())
}
