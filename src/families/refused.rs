//! Models that have a known family's layers, and that training as that family would get wrong.

use crate::error::{Error, Result};
use crate::weights::{Stored, Weights};

/// Each by how one of its tensors' names starts, after the denoiser's prefix.
const MARKED: [(&str, &str); 7] = [
    ("edm_mean", "Playground 2.5"),
    ("edm_std", "Playground 2.5"),
    ("edm_vpred.", "CosXL"),
    ("dec_net.", "the pixel variant of Z-Image"),
    ("siglip_embedder.", "Z-Image Omni"),
    ("time_text_embed.addition_t_embedding.", "Qwen-Image-Layered"),
    ("nerf_blocks.", "Chroma Radiance"),
];
/// Each by one axis of a tensor.
const SIZED: [(&[&str], usize, usize, &str); 5] = [
    (&["input_blocks.0.0.weight", "conv_in.weight"], 1, 9, "an inpainting model"),
    (&["input_blocks.0.0.weight", "conv_in.weight"], 1, 8, "an editing model, such as InstructPix2Pix"),
    (&["input_blocks.0.0.weight", "conv_in.weight"], 1, 7, "an upscaler"),
    (&["cap_embedder.1.weight"], 0, 2304, "Lumina 2"),
    (&["img_in.weight", "x_embedder.weight"], 1, 384, "Flux.1 Fill, an inpainting model"),
];

pub fn refusal(origin: &str, what: &str) -> Error {
    Error::input(format!(
        "{origin} is {what}, which lorakiln would train wrongly. Train on the text-to-image model that it was made from, or on another family."
    ))
}

pub fn check(file: &Weights) -> Result<()> {
    let names = |name: &str| [name.to_owned(), format!("model.diffusion_model.{name}")];
    let marked = MARKED.iter().find(|(mark, _)| names(mark).iter().any(|name| file.has(name)));
    let sized = SIZED.iter().find(|&&(own, axis, size, _)| {
        let fits = |stored: &Stored| stored.shape.get(axis) == Some(&size);
        own.iter().flat_map(|name| names(name)).any(|name| file.tensors.get(&name).is_some_and(fits))
    });
    let what = marked.map(|(_, what)| what).or(sized.map(|(.., what)| what));
    what.map_or(Ok(()), |what| Err(refusal(&file.origin, what)))
}
