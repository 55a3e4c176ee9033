//! How images are varied and masked.

use std::path::PathBuf;

use super::definition::options;
use crate::config::setting::Chance;

options! {
    AugmentationOptions;
    "Augmentation and masks" {
        /// Mirror an image half of the time.
        flip_aug: bool = false;
        /// Cut an image to its bucket at a random place instead of the middle. The VAE then runs in each step.
        random_crop: bool = false;
        /// Shift the hue or the gamma a little, a third of the time. The VAE then runs in those steps.
        color_aug: bool = false;
        /// Rotate an image by up to this many degrees either way, with black corners. The VAE then runs in each step.
        random_rotation: f64 = 0.0;
        /// Weigh the loss by the red channel of the masks in `conditioning_data_dir`.
        masked_loss: bool = false;
        /// A folder with each image's control, or under `masked_loss` its mask, under the image's name.
        conditioning_data_dir: Option<PathBuf> = None;
        /// For a model that edits: folders with each image's second, third and further references.
        reference_data_dirs: Vec<PathBuf> = Vec::new();
        /// Weigh the loss by each image's opacity, instead of laying the image on white.
        alpha_mask: bool = false;
        /// Weigh the loss by STEM-masklabel.png beside each image, as OneTrainer does. An image without one counts whole.
        masks_beside_images: bool = false;
        /// Each image's control is STEM-condlabel.png beside it.
        controls_beside_images: bool = false;
        /// The least weight that a mask gives.
        min_mask_weight: Chance = Chance(0.0);
        /// Divide each mask by its mean, so that a small subject counts as much as a large one.
        normalize_mask: bool = false;
    }
}
