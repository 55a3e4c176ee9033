//! The order of a head's values that RoPE reads.

use crate::weights::Stored;

/// transformers rotates value `i` of a head with value `i + head_width / 2`, and our kernel rotates neighbours.
/// Putting the outputs of both q and k in that order changes no score.
pub fn paired(stored: &Stored, head_width: usize) -> Stored {
    let Some(rows) = stored.shape.first().filter(|&&rows| rows > 0 && rows % head_width == 0) else {
        return stored.clone();
    };
    stored.picked(stored.shape.clone(), stored.count() / rows, move |row| {
        let within = row % head_width;
        row - within + within / 2 + within % 2 * head_width / 2
    })
}
