//! The tiny built-in model, and the images of a smiley that it does not know.

use std::path::Path;

use sha2::{Digest, Sha256};
use toml::Value;

use crate::error::Result;
use crate::weights::write_atomically;

macro_rules! images {
    ($($stem:literal)*) => {
        [$((
            $stem,
            include_bytes!(concat!("../examples/demo/pictures/", $stem, ".png")),
            include_bytes!(concat!("../examples/demo/pictures/", $stem, ".txt")),
        )),*]
    };
}

pub const MODEL: &[u8] = include_bytes!("../examples/demo/base.safetensors");
pub const CONFIG: &str = include_str!("../examples/demo/demo.toml");
const IMAGES: [(&str, &[u8], &[u8]); 6] = images!("smiley-1" "smiley-2" "smiley-3" "smiley-4" "smiley-5" "smiley-6");
/// The last shows that what the model knew is still there.
pub const PROMPTS: [&str; 4] = [
    "a yellow smiley on a blue background",
    "a yellow smiley on a green background",
    "a yellow smiley on a red background",
    "a red square on a blue background",
];
pub const MODEL_FILE: &str = "demo-base.safetensors";

/// Writes the model and the images, and returns the options that `CONFIG` lacks, but for `output_dir`.
pub fn unpack(model: &Path, images: &Path) -> Result<[(&'static str, Value); 3]> {
    let write = |path: &Path, bytes| match std::fs::read(path) {
        // A run may be reading it.
        Ok(there) if there == bytes => Ok(()),
        _ => write_atomically(path, bytes),
    };
    write(model, MODEL)?;
    for (stem, image, caption) in IMAGES {
        write(&images.join(format!("{stem}.png")), image)?;
        write(&images.join(format!("{stem}.txt")), caption)?;
    }
    let prompts = (0..).zip(PROMPTS).map(|(seed, prompt)| format!("{prompt} --d {seed} --s 20 --l 3"));
    Ok([
        ("pretrained_model_name_or_path", model.to_string_lossy().as_ref().into()),
        ("train_data_dir", images.to_string_lossy().as_ref().into()),
        ("sample_prompts", Vec::from_iter(prompts).into()),
    ])
}

/// Whether one of the images has this SHA-256.
pub fn has_image(hash: &[u8]) -> bool {
    IMAGES.iter().any(|(_, image, _)| Sha256::digest(image)[..] == *hash)
}
