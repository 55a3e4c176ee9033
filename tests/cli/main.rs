//! Runs the `lorakiln` program as its users do.

mod backends;
mod bad_input;
mod configs;
mod data;
mod dataset_config;
mod hub;
mod measure;
mod models;
mod pictures;
mod sample;
mod support;
mod train;
