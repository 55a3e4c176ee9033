//! A kind of adapter that a user of the library has written.

use std::any::Any;
use std::sync::Arc;

#[derive(Clone)]
pub struct OwnKind {
    pub name: String,
    /// Only `adapters` knows its type.
    pub formula: Arc<dyn Any + Send + Sync>,
}
