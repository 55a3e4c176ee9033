//! What a language model's tensors do not tell.

use std::f64::consts::TAU;
use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::nn::RotaryAxes;

/// No family reads more tokens than this, so a wider window changes nothing.
const LONGEST_TEXT: usize = 2048;

pub struct Config {
    /// Some pairs may follow the row or the column of an image's token.
    pub axes: RotaryAxes,
    pub epsilon: f32,
    /// Of the whole model. Its file may hold fewer.
    pub layers: Option<usize>,
}

#[derive(Deserialize)]
struct File {
    hidden_size: Option<u16>,
    num_attention_heads: Option<NonZeroU16>,
    num_hidden_layers: Option<usize>,
    head_dim: Option<NonZeroU16>,
    hidden_act: String,
    rms_norm_eps: f32,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    /// Before transformers 5, these two held what `rope_parameters` holds.
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rope {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
    /// The pairs that follow time, rows and columns.
    mrope_section: Option<[usize; 3]>,
    mrope_interleaved: bool,
    /// YaRN's. Where its two scales agree, it leaves the scores' scale alone.
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

impl Rope {
    fn shared_out(&self, axes: RotaryAxes) -> RotaryAxes {
        match self.mrope_section {
            None => axes,
            Some(counts) if self.mrope_interleaved => axes.interleaved(counts),
            Some([time, rows, _]) => {
                axes.with_axes(|pair| usize::from(pair >= time) + usize::from(pair >= time.saturating_add(rows)))
            }
        }
    }

    /// Llama 3.1 slows the pairs that rotate few times in its first context, and blends those in between.
    fn slowed(&self, speed: f64) -> f64 {
        let rotations = self.original_max_position_embeddings * speed / TAU;
        let kept =
            ((rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        speed * (kept + (1.0 - kept) / self.factor)
    }

    /// YaRN (Peng et al., arXiv 2309.00071) does the same, but blends by each pair's number.
    fn slowed_by_number(&self, pair: usize, speed: f64, base: f64, head_width: f64) -> f64 {
        let pair_with = |rotations: f64| {
            head_width * (self.original_max_position_embeddings / (rotations * TAU)).ln() / (2.0 * base.ln())
        };
        let first = pair_with(self.beta_fast.unwrap_or(32.0)).floor().max(0.0);
        let last = pair_with(self.beta_slow.unwrap_or(1.0)).ceil().min(head_width - 1.0);
        let slowed = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
        speed * (1.0 - slowed + slowed / self.factor)
    }
}

impl Config {
    pub fn new(whole: &Value, origin: &str) -> Result<Self> {
        let refusal =
            |what: String| Error::input(format!("The config.json of {origin} {what}. Give another text_encoder."));
        // A model that also sees images has a config for each half.
        let file = File::deserialize(whole.get("text_config").unwrap_or(whole))
            .map_err(|cause| refusal(format!("is not a language model's: {cause}")))?;
        let unsupported = |what: String| refusal(format!("asks for {what}, which lorakiln does not support"));

        let by_count = file.hidden_size.zip(file.num_attention_heads).map_or(0, |(width, heads)| width / heads);
        let head_width = file.head_dim.map_or(by_count, NonZeroU16::get);
        let is_windowed = file.use_sliding_window != Some(false);
        if let Some(window) = file.sliding_window.filter(|&window| is_windowed && window < LONGEST_TEXT) {
            return Err(unsupported(format!("a sliding window of {window}")));
        }
        if file.hidden_act != "silu" || head_width == 0 || head_width % 4 != 0 {
            return Err(unsupported(format!("{} and heads of {head_width}", file.hidden_act)));
        }
        let rope = file.rope_parameters.or(file.rope_scaling).unwrap_or_default();
        let base = rope.rope_theta.or(file.rope_theta).unwrap_or(10_000.0);
        let axes = RotaryAxes::new(&[head_width.into()], base);
        let axes = match rope.rope_type.as_deref().or(rope.old_type.as_deref()) {
            // In a text without images, the three axes of `mrope` have one position.
            None | Some("default" | "mrope") => axes,
            Some("llama3") => axes.with_speeds(|_, speed| rope.slowed(speed)),
            Some("yarn") if rope.mscale.is_some() && rope.mscale == rope.mscale_all_dim => {
                axes.with_speeds(|pair, speed| rope.slowed_by_number(pair, speed, base, head_width.into()))
            }
            Some(other) => return Err(unsupported(format!("rotary positions of the kind {other}"))),
        };
        Ok(Self { axes: rope.shared_out(axes), epsilon: file.rms_norm_eps, layers: file.num_hidden_layers })
    }
}
