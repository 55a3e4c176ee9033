//! A first config, as `lorakiln init` writes it: few options, each with its reason.

use std::fmt::{self, Display};

use clap::ValueEnum;
use toml::Value;

use super::{Kind, Need, Precision, Quantize, definitions};

/// With fewer images, none can be spared for validation.
const FEWEST_TO_VALIDATE: usize = 20;
const SAVES: usize = 10;

/// What the adapter is to learn.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Purpose {
    /// A person, a character or a thing
    #[default]
    Subject,
    /// A look that all the images share
    Style,
    /// The change from each control image to its image
    Edit,
}

#[derive(Clone)]
pub struct Draft {
    pub purpose: Purpose,
    /// What the user said, by the names of the options: the model, the images, the output and the device.
    pub given: Vec<(&'static str, String)>,
    pub images: usize,
    /// What the samples generate, unless it is empty. Samples are shared, so it is no sentence of a caption.
    pub prompt: String,
    /// The image that the samples edit.
    pub control: Option<String>,
    pub side: usize,
    pub precision: Precision,
    pub quantize: Quantize,
    /// For a family whose tensors do not tell.
    pub is_distilled: Option<bool>,
    /// Lines that suit the model, though other families would not read them.
    pub advice: Vec<&'static str>,
}

impl Draft {
    /// Options whose defaults follow kohya, and which an adapter is better without.
    pub const ADVICE: [(Need, &str); 2] =
        [(Need::FlowMatching, "timestep_sampling = \"flux_shift\""), (Need::DistilledGuidance, "guidance_scale = 1")];

    /// A hundred for each image of a small set, and two for each of a large one.
    fn steps(&self) -> usize {
        let least = if self.purpose == Purpose::Subject { 500 } else { 1500 };
        (100 * self.images).clamp(least, 3000).max(2 * self.images).next_multiple_of(100)
    }

    /// A style or an edit touches every kind of image, so it has more to learn than one subject.
    fn rank(&self) -> usize {
        if self.purpose == Purpose::Subject { 16 } else { 32 }
    }
}

impl Display for Draft {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { images, side, precision, quantize, .. } = self;
        let rank = self.rank();
        let every = self.steps() / SAVES;
        writeln!(out, "# A LoRA, from `lorakiln init`. `lorakiln train --help` lists every option.")?;
        for (name, text) in &self.given {
            let is_switch = definitions().any(|option| option.name == *name && matches!(option.kind, Kind::Switch));
            let value = text.parse().ok().filter(|_| is_switch).map_or(Value::from(text.as_str()), Value::Boolean);
            writeln!(out, "{name} = {value}")?;
        }
        self.is_distilled.iter().try_for_each(|is_distilled| writeln!(out, "distilled = {is_distilled}"))?;
        writeln!(
            out,
            "
# Each image keeps its shape, at about {side}x{side}. A lower resolution trains faster.
resolution = {side}

# A higher network_dim learns more detail, in a larger file. The text encoders stay as they are.
network_module = \"networks.lora\"
network_dim = {rank}
network_alpha = {rank}
network_train_unet_only = true

# A rule of thumb for {images} images. Raise the steps if the samples still improve at the end.
max_train_steps = {steps}
learning_rate = 1e-4
optimizer_type = \"AdamW8bit\"",
            steps = self.steps()
        )?;
        self.advice.iter().try_for_each(|line| writeln!(out, "{line}"))?;
        writeln!(
            out,
            "
# Quantising saves memory, and changes the result a little: none, int8 or nf4. This is the mildest that fits.
quantize = \"{quantize}\"
mixed_precision = \"{precision}\"

# Checkpoints to choose from. The run's page helps with that.
save_every_n_steps = {every}
save_precision = \"fp16\""
        )?;
        if !self.prompt.is_empty() {
            writeln!(
                out,
                "validation_prompt = [{}]\nsample_every_n_steps = {every}",
                Value::from(self.prompt.as_str())
            )?;
            if let Some(control) = &self.control {
                writeln!(out, "validation_image = [{}]", Value::from(control.as_str()))?;
            }
        }
        if *images >= FEWEST_TO_VALIDATE {
            writeln!(
                out,
                "
# A tenth of the images does not train, and shows which checkpoint is best.
validation_split = 0.1
validate_every_n_steps = {every}
max_validation_steps = 20"
            )?;
        }
        Ok(())
    }
}
