//! Training from Rust. These types wrap the inside, so that it stays free to change.

mod error;
mod observer;

use std::path::{Path, PathBuf};

pub use error::{Error, ErrorKind};
use observer::Relay;
pub use observer::{Observer, Step};

use crate::adapters::formula::{Layer, Matrix};
use crate::config::{Given, OwnKind};
use crate::train::{Outcome, Run};

/// The options of one run, under the names that `lorakiln train --help` lists. A later value beats an earlier one.
///
/// Nothing is checked until [`run`](Self::run), which reports all problems together.
#[derive(Clone, Default)]
#[must_use]
pub struct Training(Given);

/// What a finished run leaves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trained {
    /// The last adapter's file, or a ControlNet's folder.
    pub adapter: PathBuf,
    /// The length of the run.
    pub steps: usize,
    /// A running mean over about the last twenty steps.
    pub loss: f64,
    /// Under `validation_split`, the adapter with the lowest validation loss, and that loss.
    pub best: Option<(PathBuf, f64)>,
    /// The images that the run generated, in order.
    pub samples: Vec<PathBuf>,
    /// The run's page, unless it could not be written.
    pub report: Option<PathBuf>,
}

impl Training {
    /// No option is set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the options of a config: kohya's TOML, or a preset of its GUI in JSON.
    ///
    /// # Errors
    /// If the file cannot be read, or is no config.
    pub fn config_file(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        self.0.add_file(path.as_ref()).map(|()| self).map_err(Error)
    }

    /// Sets one option, as its flag does. Give a path as `path.display()`.
    pub fn set(mut self, option: &str, value: impl ToString) -> Self {
        self.0.add_flag(option, value.to_string().into());
        self
    }

    /// Sets an option that is a list, such as `network_args`.
    pub fn set_list(mut self, option: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        self.0.add_flag(option, Vec::from_iter(values.into_iter().map(|value| value.to_string())).into());
        self
    }

    /// Trains a kind of adapter of your own, on the layers that a LoRA with these options would change.
    ///
    /// `change` gives what is added to a layer's weight, as a matrix of `outputs` by `inputs`. That is
    /// multiplied by `network_alpha` over the rank. It may be called several times for a layer, and must
    /// give the same formula each time.
    ///
    /// ```
    /// use lorakiln::{Layer, Matrix, Start, Training};
    ///
    /// fn lora(layer: &Layer) -> Matrix {
    ///     let down = Matrix::trainable("down", layer.rank, layer.inputs, Start::Uniform);
    ///     Matrix::trainable("up", layer.outputs, layer.rank, Start::Zero).matmul(&down)
    /// }
    /// let training = Training::new().set("network_dim", 8).adapter_kind("my_lora", lora);
    /// ```
    pub fn adapter_kind(mut self, name: &str, change: impl Fn(&Layer) -> Matrix + Send + Sync + 'static) -> Self {
        self.0.own_kind = Some(OwnKind::new(name, change));
        self
    }

    /// Checks everything, and then trains on this thread. It prints nothing, and handles no signal.
    ///
    /// Pass `&()` to be told nothing. In an MPI job, only the first process gets a result other than `None`.
    ///
    /// # Errors
    /// See [`ErrorKind`].
    pub fn run(&self, observer: &dyn Observer) -> Result<Option<Trained>, Error> {
        let leader = Relay::new(observer);
        let follower = || Relay::new(&());
        let outcome = Run::on_each_replica(&self.0, false, &leader, follower, |run, progress| run.train(progress));
        Ok(outcome.map_err(Error)?.map(|Outcome { adapter, steps, loss, best, samples, report, .. }| Trained {
            adapter: adapter.into(),
            steps,
            loss,
            best: best.map(|best| (best.adapter.into(), best.validation_loss)),
            samples: samples.into_iter().map(PathBuf::from).collect(),
            report: report.map(PathBuf::from),
        }))
    }
}
