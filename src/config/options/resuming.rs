//! States.

use std::path::PathBuf;

use super::definition::options;
use crate::config::setting::Count;

options! {
    ResumingOptions;
    "Resuming" {
        /// A state folder, such as output/NAME-state, to go on from exactly; or `latest`, for the furthest in `output_dir`.
        resume: Option<PathBuf> = None;
        /// Write a state beside each adapter that is saved.
        save_state: bool = false;
        /// `save_every_n_steps`, with a state beside each save.
        checkpointing_steps: Option<Count> = None;
        /// Keep only this many of the saves by step, and of their states.
        checkpoints_total_limit: Option<Count> = None;
        /// Write NAME-state this often, against a crash. It is also written when the run ends.
        save_state_every_minutes: f64 = 10.0;
        /// As `save_last_n_epochs`, for states.
        save_last_n_epochs_state: Option<Count> = None;
        /// As `save_last_n_steps`, for states.
        save_last_n_steps_state: Option<Count> = None;
    }
}
