//! Runs the `lorakiln` program as its users do.

mod adapter_files;
mod adapters;
mod backends;
mod bad_input;
mod browser;
mod configs;
mod control;
mod data;
mod dataset_config;
mod dreambooth;
mod events;
mod flux;
mod hub;
mod measure;
mod memory;
mod models;
mod options;
mod pairs;
mod pictures;
mod replicas;
mod report;
mod resume;
mod sample;
mod support;
mod train;
mod watching;
