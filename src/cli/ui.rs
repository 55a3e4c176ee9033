//! `lorakiln ui`.

use clap::{ArgMatches, Args, Command};
use serde_json::json;
use url::Url;

use super::queue::Workspace;
use super::{Console, flags};
use crate::error::Result;
use crate::progress::Progress;
use crate::ui::{Address, Server, USUAL_PORT};

/// Serve the web UI: datasets, models, a queue of runs, and their results
#[derive(Args)]
struct Arguments {
    #[command(flatten)]
    workspace: Workspace,
    /// 0 picks a free one
    #[arg(long, default_value_t = USUAL_PORT)]
    port: u16,
    /// The address to listen on. 0.0.0.0 lets other machines in, with the token
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The address in the browser, if a proxy or a tunnel stands between: https://example.org/lorakiln/
    #[arg(long = "public_url", value_name = "URL")]
    public_url: Option<Url>,
    /// Open no browser
    #[arg(long = "no_browser")]
    no_browser: bool,
}

pub fn command() -> Command {
    flags::command::<Arguments>("ui", &[])
        .about("Serve the web UI: datasets, models, a queue of runs, and their results")
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { workspace, port, host, public_url, no_browser } = flags::arguments(matches)?;
    let server = Server::listen(workspace.open()?, Address { host, port, public_url })?;
    let url = server.url();
    console.result(&json!({"url": url}), &format!("Open {url}"));
    if server.is_open_to_others() {
        console.warn(
            "Other machines can connect, and plain HTTP shows them the token. Use an SSH tunnel or an HTTPS proxy.",
        );
    }
    if !no_browser {
        server.open_browser();
    }
    server.serve(console)
}
