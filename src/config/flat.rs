//! Given values as a flat config of ours, as `lorakiln import` writes it.

use serde::Serialize;
use toml::{Table, Value};

use super::given::Given;
use super::import::gui_preset;
use super::options::Options;
use super::read::value_of;
use super::setting::Setting;
use crate::error::{Error, Problems, Remarks};

const LEARNING_RATES: [&str; 3] = ["learning_rate", "unet_lr", "text_encoder_lr"];
/// A larger one was meant for an optimizer that finds its own.
const MOST_ADAM_LR: f64 = 0.01;

/// What a config that describes no adapter gets.
const FILLED_IN: [&str; 2] = ["network_module", "network_train_unet_only"];

#[derive(Serialize)]
pub struct FlatConfig {
    pub options: Table,
    /// What would change the adapter, and has no option.
    pub left_out: Vec<String>,
    #[serde(flatten)]
    pub remarks: Remarks,
}

impl Given {
    /// It reads no model and no image.
    pub fn flat(&self) -> FlatConfig {
        let mut problems = Problems::default();
        let options = self.options(&mut problems);
        let usual = Options::default().to_table();
        // Those of diffusers' scripts would take the place of our defaults.
        let keeps_defaults = self.merged().is_for_diffusers;
        let mut table = options.to_table();
        table.retain(|name, value| keeps_defaults || usual.get(name) != Some(value));
        // A file that sets nothing is no full fine-tune.
        if value_of(&self.file, "network_module").is_none()
            && table.keys().all(|name| FILLED_IN.contains(&name.as_str()))
        {
            table.clear();
        }
        // Their paths stay as they were written.
        for option in ["dataset_config", "sample_prompts"] {
            if let Some((value, written)) = table.get_mut(option).zip(value_of(&self.file, option)) {
                *value = written.clone();
            }
        }
        if let Some(epochs) = options.preset_epochs {
            table.insert(gui_preset::EPOCHS.into(), (epochs.0 as i64).into());
            problems.note("gui_epoch counts as kohya's GUI does: by the images, whatever their buckets. For whole epochs, rename it max_train_epochs.");
        }
        if self.refusals.iter().any(|refusal| refusal.option.as_deref() == Some("optimizer_type")) {
            let is_large =
                |value: &Value| Vec::<f64>::read(value).is_some_and(|lrs| lrs.iter().any(|&lr| lr > MOST_ADAM_LR));
            table.retain(|name, value| {
                !(name.starts_with("optimizer_") || LEARNING_RATES.contains(&name) && is_large(value))
            });
            problems
                .warn("The config trains with the default optimizer in place of its own. Check the learning rates.");
        }
        options.step(&mut problems);
        options.schedule(false, &mut problems);
        let remarks = problems.take_remarks();
        let left_out = match problems.into_error() {
            Error::Input(refusals) => refusals.into_iter().map(|problem| problem.message).collect(),
            _ => Vec::new(),
        };
        FlatConfig { options: table, left_out, remarks }
    }
}

impl FlatConfig {
    pub fn to_toml(&self) -> String {
        let comment = |text: &String| format!("# {}\n", text.replace(char::is_control, " "));
        let section = |title: &str, lines: &[String]| match lines {
            [] => String::new(),
            _ => format!("# {title}\n{}\n", String::from_iter(lines.iter().map(comment))),
        };
        let left_out = section("NOT CARRIED OVER. Without these, the run is not the same:", &self.left_out);
        let remarks = section("Notes:", &[&self.remarks.warnings[..], &self.remarks.notes].concat());
        format!("{left_out}{remarks}{}", self.options)
    }
}
