//! kohya's `color_aug`: a third of the time, a small change of hue or of gamma.

use image::RgbaImage;
use rand::Rng;

use crate::random::{Key, Purpose};

const CHANCE: f64 = 0.33;
const MOST_DEGREES: f32 = 16.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Tint {
    /// In degrees.
    Hue(f32),
    /// A power of the values from 0 to 255, so it changes the brightness too.
    Gamma(f32),
}

impl Tint {
    pub fn draw(key: Key) -> Option<Self> {
        let mut generator = key.generator(Purpose::Colour);
        generator.random_bool(CHANCE).then(|| {
            if generator.random() {
                Self::Hue(generator.random_range(-MOST_DEGREES..MOST_DEGREES))
            } else {
                Self::Gamma(generator.random_range(0.95..1.05))
            }
        })
    }

    pub fn apply(self, image: &mut RgbaImage) {
        for pixel in image.pixels_mut() {
            let colour = [pixel[0], pixel[1], pixel[2]].map(f32::from);
            let changed = match self {
                Self::Hue(degrees) => turn_hue(colour, degrees),
                Self::Gamma(power) => colour.map(|value| value.powf(power)),
            };
            pixel.0[..3].copy_from_slice(&changed.map(|value| value.round() as u8));
        }
    }
}

/// Keeps HSV's saturation and value.
fn turn_hue([red, green, blue]: [f32; 3], degrees: f32) -> [f32; 3] {
    let value = red.max(green).max(blue);
    let chroma = value - red.min(green).min(blue);
    let sixths = match value {
        _ if chroma == 0.0 => 0.0,
        _ if value == red => (green - blue) / chroma,
        _ if value == green => (blue - red) / chroma + 2.0,
        _ => (red - green) / chroma + 4.0,
    };
    [5.0, 3.0, 1.0].map(|start: f32| {
        let place = (start + sixths + degrees / 60.0).rem_euclid(6.0);
        value - chroma * place.min(4.0 - place).clamp(0.0, 1.0)
    })
}
