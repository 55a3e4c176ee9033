//! `lorakiln ui`: its API, its guards, and its pages in Chromium, all against the real server and trainer.

mod configs;
mod datasets;
mod guards;
mod in_chromium;
mod runs;
mod server;
