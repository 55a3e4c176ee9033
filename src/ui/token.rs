//! The secret that every request needs. It is kept, so that open tabs and scripts outlive a restart.

use std::io::{ErrorKind, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::text_file;

const FILE: &str = ".token";
const LEAST_LENGTH: usize = 32;

pub fn random() -> String {
    format!("{:032x}", rand::random::<u128>())
}

pub fn of_workspace(workspace: &Path) -> Result<String> {
    let path = workspace.join(FILE);
    // Only its owner may read a temporary file.
    let written = NamedTempFile::new_in(workspace).and_then(|mut file| {
        file.write_all(random().as_bytes())?;
        file.persist_noclobber(&path).map_err(|failure| failure.error)
    });
    if let Some(cause) = written.err().filter(|cause| cause.kind() != ErrorKind::AlreadyExists) {
        return Err(Error::unwritable(&path, cause));
    }
    let token = text_file::read(&path, "token", 1)?.trim().to_owned();
    if token.len() < LEAST_LENGTH || !token.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Error::input(format!(
            "{} must hold at least {LEAST_LENGTH} letters and digits. Delete it to get a new token.",
            path.display()
        )));
    }
    Ok(token)
}
