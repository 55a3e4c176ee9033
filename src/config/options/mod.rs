//! Every option that lorakiln acts on, a file for each topic. These feed the flags, the help, the config reader, the
//! resolved config and docs/options.md.

mod adapter;
mod augmentation;
mod captions;
mod data;
mod definition;
mod flow_matching;
mod hardware;
mod length;
mod loss;
mod metadata;
mod model;
mod optimizer;
mod output;
mod resuming;
mod schedule;
mod upload;
mod watching;

use std::cell::RefCell;
use std::rc::Rc;

use toml::{Table, Value};

use super::setting::Count;
use super::tracked::Usage;
use crate::error::Place;

pub use adapter::{NetworkModule, USUAL_LAYERS};
pub use data::{DatasetConfig, IMAGE_COLUMN, Interpolation, RENAMED, option_name};
pub use definition::Definition;
pub use flow_matching::{PredictionType, TimestepSampling, Weighting};
pub use hardware::{Backend, Recompute};
pub use loss::{HuberSchedule, LossType, TimestepBias};
pub use model::{PartOption, Precision, Quantize, SAMPLING_OPTIONS};
pub use optimizer::{OptimizerKind, OptimizerName};
pub use output::{AdapterLayout, SavePrecision, USUAL_NAME};
pub use schedule::{Scheduler, SchedulerClass, Stretch};
pub use upload::{RepositoryType, Visibility};
pub use watching::{Prompts, Sampler, SamplerName, Schedule, Tracker};

macro_rules! topics {
    ($($file:ident::$group:ident,)*) => {
        #[derive(Clone, Debug, Default)]
        pub struct Options {
            $(pub(super) $file: $file::$group,)*
            /// Of each value that the user set, here or in a dataset config.
            pub(super) usages: Rc<RefCell<Vec<Rc<Usage>>>>,
            /// A GUI preset's `epoch`, if nothing else gives the length.
            pub(super) preset_epochs: Option<Count<1_000_000>>,
            /// Where the config says which family the model is, and that family's `ss_base_model_version`.
            pub(super) claimed_family: Option<(Place, &'static str)>,
            /// A run that it began must go on, even with a learning rate that a new one is refused for.
            pub(super) resumes_first_release: bool,
            /// It is no option, since those are written out.
            pub(super) hub_token: Option<String>,
        }

        pub fn definitions() -> impl Iterator<Item = &'static Definition> {
            [$($file::$group::DEFINITIONS),*].into_iter().flatten()
        }

        impl Options {
            /// `None` if `value` does not suit the option.
            pub(super) fn set(&mut self, name: &str, value: &Value, usage: Option<Rc<Usage>>) -> Option<()> {
                self.usages.borrow_mut().extend(usage.clone());
                None$(.or_else(|| self.$file.set(name, value, &usage)))*
            }

            /// The options that are set.
            pub fn to_table(&self) -> Table {
                let mut table = Table::new();
                $(self.$file.write(&mut table);)*
                table
            }
        }
    };
}

topics! {
    model::ModelOptions,
    flow_matching::FlowMatchingOptions,
    data::DataOptions,
    captions::CaptionsOptions,
    augmentation::AugmentationOptions,
    adapter::AdapterOptions,
    optimizer::OptimizerOptions,
    schedule::ScheduleOptions,
    loss::LossOptions,
    length::LengthOptions,
    output::OutputOptions,
    watching::WatchingOptions,
    resuming::ResumingOptions,
    metadata::MetadataOptions,
    upload::UploadOptions,
    hardware::HardwareOptions,
}
