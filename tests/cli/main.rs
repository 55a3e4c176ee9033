//! Runs the `lorakiln` program as its users do.

mod backends;
mod bad_input;
mod data;
mod hub;
mod measure;
mod models;
mod sample;
mod support;
mod train;
