//! `lorakiln cache`.

use clap::{ArgMatches, Args, Command};
use indicatif::BinaryBytes;
use serde_json::json;

use super::{Console, flags};
use crate::cache::{self, Usage};
use crate::config::cache_folder;
use crate::error::Result;

/// Show what the cache folder holds: latents, text embeddings, unpacked datasets and shaders
#[derive(Args)]
struct Arguments {
    /// Remove all of it that no running run uses. Models from the Hub are elsewhere, and stay
    #[arg(long)]
    clear: bool,
}

pub fn command() -> Command {
    flags::command::<Arguments>("cache", &[])
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let arguments: Arguments = flags::arguments(matches)?;
    let folder = cache_folder();
    let limit = cache::limit()?;
    let freed = arguments.clear.then(|| cache::clear(&folder));
    let kinds = cache::usage(&folder);
    let bytes: u64 = kinds.iter().map(|usage| usage.bytes).sum();

    let mut lines = Vec::from_iter(freed.map(|freed| format!("Freed {}.", BinaryBytes(freed))));
    lines.push(format!("{} holds {}. Its limit is {}.", folder.display(), BinaryBytes(bytes), BinaryBytes(limit)));
    for Usage { kind, entries, bytes } in kinds.iter().filter(|usage| usage.entries > 0) {
        lines.push(format!("{kind:<10}{entries:>8}{:>14}", BinaryBytes(*bytes).to_string()));
    }
    let folder = folder.to_string_lossy();
    let result = json!({"folder": folder, "bytes": bytes, "limit_bytes": limit, "freed_bytes": freed, "kinds": kinds});
    console.result(&result, &lines.join("\n"));
    Ok(())
}
