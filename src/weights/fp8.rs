//! Floats of one byte, as PyTorch stores them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use half::f16;

use super::Stored;

/// The value of each byte in `float8_e4m3fn`, which has no infinity and ends at 448.
pub static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| match byte as u16 {
        0x7f | 0xff => f32::NAN,
        // In fp16's places, the exponent's bias is 8 too high.
        byte => f16::from_bits((byte & 0x80) << 8 | (byte & 0x7f) << 7).to_f32() * 256.0,
    })
});

/// `float8_e5m2` is the upper byte of fp16.
pub(super) static E5M2: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|byte| f16::from_bits((byte as u16) << 8).to_f32()));

/// ComfyUI's "scaled" files hold a factor beside each fp8 weight. It becomes part of that weight, and what
/// concerns fp8 activations is dropped.
pub(super) fn fold_scales(tensors: &mut BTreeMap<String, Stored>) {
    let layers = tensors.iter().filter(|(_, stored)| stored.is_fp8());
    let layers: Vec<_> = layers.filter_map(|(name, _)| name.strip_suffix("weight").map(str::to_owned)).collect();
    for layer in &layers {
        let [old, new, ..] = ["scale_weight", "weight_scale", "scale_input", "input_scale", "comfy_quant"]
            .map(|ending| tensors.remove(&format!("{layer}{ending}")));
        if let Some((scale, weight)) = old.or(new).zip(tensors.get_mut(&format!("{layer}weight"))) {
            weight.scale = scale.scalar();
        }
    }
    tensors.retain(|name, _| name.rsplit('.').next() != Some("scaled_fp8"));
}
