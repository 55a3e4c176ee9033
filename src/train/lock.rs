//! Keeps two runs from writing the same files at once. The system lets go of a lock when its process ends.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;

use crate::config::OutputPlan;
use crate::error::{Error, Result};

pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// All that the run needs. They also show that its folder can be written.
    pub fn take_all(output: &OutputPlan) -> Result<Vec<Self>> {
        let name = &output.name;
        let mut locks = vec![Self::take(output, &format!(".{name}.lock"), &format!("named {name}"), "output_name")?];
        // The last save of a ControlNet is the folder itself, whatever the run's name.
        if output.saves_folders {
            locks.push(Self::take(output, ".lock", "of a ControlNet", "output_dir")?);
        }
        Ok(locks)
    }

    fn take(output: &OutputPlan, file_name: &str, which_run: &str, option: &str) -> Result<Self> {
        let path = output.folder.join(file_name);
        let unwritable =
            |cause| Error::input(format!("{} Check output_dir and output_name.", Error::unwritable(&path, cause)));
        fs::create_dir_all(&output.folder).map_err(unwritable)?;
        loop {
            let file = File::options().create(true).append(true).read(true).open(&path).map_err(unwritable)?;
            // Any other failure is that of a file system without locks.
            if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
                return Err(Error::input(format!(
                    "Another run {which_run} is writing to {}. Wait for it, or change {option}.",
                    output.folder.display()
                )));
            }
            // A run that ended meanwhile has removed the file.
            if path.exists() {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
