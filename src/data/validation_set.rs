//! The images that never train, and on which the validation loss is taken.

use sha2::{Digest, Sha256};

use super::found::Found;
use super::listing::name_of;

/// Takes the repeats from `share` of the `files`, and from at least one.
///
/// Their names choose them, so the run's seed does not, and new images change few of the choices.
pub fn hold_back(files: &mut [Found], (share, seed): (f64, u64)) {
    if share == 0.0 {
        return;
    }
    let count = ((files.len() as f64 * share).round() as usize).max(1);
    let mut drawn: Vec<_> = files.iter_mut().collect();
    drawn.sort_by_cached_key(|file| Sha256::digest(format!("{seed} {}/{}", file.folder, name_of(&file.path))));
    drawn.into_iter().take(count).for_each(|file| file.repeats = 0);
}
