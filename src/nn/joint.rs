//! Attention over several streams of one sample's tokens at once, with rotary positions.

use super::affine::Affine;
use super::{Builder, Step};
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::ops::{Heads, Var, attention, place_heads, split_rows};

/// Which two values of a head turn together.
#[derive(Clone, Copy)]
pub enum Pairing {
    Neighbours,
    /// A value and the one half a head away.
    Halves,
    /// The same, but neighbours share an angle, so the two of a pair have different ones.
    HalvesAtNeighboursAngles,
}

#[derive(Clone)]
pub struct RotaryAxes {
    /// For each angle: the axis whose position sets it, and by how much a step.
    speeds: Vec<(usize, f64)>,
    pairing: Pairing,
    rounds_angles: bool,
}

impl RotaryAxes {
    /// Each axis rotates its share of `widths`.
    pub fn new(widths: &[usize], base: f64) -> Self {
        let speeds = widths.iter().enumerate().flat_map(|(axis, &width)| {
            (0..width).step_by(2).map(move |index| (axis, base.powf(-(index as f64) / width as f64)))
        });
        Self { speeds: speeds.collect(), pairing: Pairing::Neighbours, rounds_angles: false }
    }

    /// `change` is given each angle's number and its speed.
    pub fn with_speeds(mut self, change: impl Fn(usize, f64) -> f64) -> Self {
        self.speeds.iter_mut().enumerate().for_each(|(pair, (_, speed))| *speed = change(pair, *speed));
        self
    }

    /// `axis_of` is given each angle's number.
    pub fn with_axes(mut self, axis_of: impl Fn(usize) -> usize) -> Self {
        self.speeds.iter_mut().enumerate().for_each(|(pair, (axis, _))| *axis = axis_of(pair));
        self
    }

    /// Time, rows and columns take turns, until each has its count of angles. The rest follow time.
    pub fn interleaved(self, counts: [usize; 3]) -> Self {
        self.with_axes(|pair| Some(pair % 3).filter(|&axis| pair / 3 < counts[axis]).unwrap_or(0))
    }

    /// Rounded to fp32 where PyTorch rounds them. At positions in the ten thousands, a model has learned those errors.
    pub fn in_fp32(self) -> Self {
        Self { rounds_angles: true, ..self.with_speeds(|_, speed| (speed.recip() as f32).recip().into()) }
    }

    /// `None` unless half a head is a multiple of four values.
    pub fn pairing(self, pairing: Pairing) -> Option<Self> {
        self.head_width().is_multiple_of(8).then_some(Self { pairing, ..self })
    }

    pub fn head_width(&self) -> usize {
        2 * self.speeds.len()
    }

    /// For tokens at `positions`, whose `HeadNorms` are `norm_width` wide. Halves need a norm for each head.
    pub fn at<const AXES: usize>(&self, device: &Device, positions: &[[isize; AXES]], norm_width: usize) -> Rotary {
        let head_width = self.head_width();
        let half = self.speeds.len();
        let columns = if matches!(self.pairing, Pairing::Neighbours) { norm_width } else { 2 * head_width };
        let rope = device.filled(positions.len(), columns, DType::F32, |bytes| {
            for (row, at) in bytemuck::cast_slice_mut::<_, f32>(bytes).chunks_mut(columns).zip(positions) {
                let angles = self.speeds.iter().map(|&(axis, speed)| at[axis] as f64 * speed);
                let angles = angles.map(|angle| if self.rounds_angles { f64::from(angle as f32) } else { angle });
                let turns = Vec::from_iter(angles.map(|angle| [angle.cos() as f32, angle.sin() as f32]));
                let angle_of: fn(usize, usize) -> usize = match self.pairing {
                    Pairing::Neighbours => {
                        row.chunks_mut(head_width).for_each(|head| head.copy_from_slice(turns.as_flattened()));
                        continue;
                    }
                    Pairing::Halves => |value, half| value % half,
                    Pairing::HalvesAtNeighboursAngles => |value, _| value / 2,
                };
                for value in 0..head_width {
                    let [cosine, sine] = turns[angle_of(value, half)];
                    row[value] = cosine;
                    row[head_width + value] = if value < half { -sine } else { sine };
                }
            }
        });
        Rotary { rope, head_width }
    }
}

/// The angles by which each token's queries and keys are rotated.
#[derive(Clone)]
pub struct Rotary {
    rope: Tensor,
    head_width: usize,
}

impl Rotary {
    /// For so many `tokens` that have no positions.
    pub fn none(device: &Device, tokens: usize, head_width: usize) -> Self {
        let unrotated = |bytes: &mut [u8]| bytemuck::cast_slice_mut(bytes).fill([1.0_f32, 0.0]);
        Self { rope: device.filled(tokens, head_width, DType::F32, unrotated), head_width }
    }

    /// For `tokens` alone.
    pub fn of(&self, tokens: std::ops::Range<usize>) -> Self {
        Self { rope: self.rope.slice_rows(tokens), ..*self }
    }

    /// Each stream holds q, k and v side by side, with `group` heads of q for each of k. Together they are the
    /// tokens, in order.
    pub fn place(&self, step: &Step, streams: Vec<(Var, &HeadNorms)>, group: usize) -> (Var, Heads) {
        let HeadNorms { epsilon, dtype, .. } = *streams[0].1;
        let query_width = streams[0].0.value.columns() / (group + 2) * group;
        let streams: Vec<_> = streams.into_iter().map(|(stream, norms)| (stream, norms.gains.adapted(step))).collect();
        let placed = place_heads(step.tape, &streams, query_width, &self.rope, epsilon);
        (placed, Heads { group, ..Heads::new(1, query_width / self.head_width, dtype) })
    }

    /// Each of `queries` sees all of a `context`, which holds k and v side by side and has positions of its own.
    pub fn attend_to(&self, step: &Step, queries: Var, context: (Var, &Self), norms: &HeadNorms) -> Var {
        let width = queries.value.columns();
        let place = |x: Var, query_width: usize, rotary: &Self| {
            place_heads(step.tape, &[(x, norms.gains.adapted(step))], query_width, &rotary.rope, norms.epsilon)
        };
        let heads = Heads::new(1, width / self.head_width, norms.dtype);
        attention(step.tape, &place(queries, width, self), Some(&place(context.0, 0, context.1)), heads)
    }

    /// Every token of those streams sees every other.
    pub fn attend(&self, step: &Step, streams: Vec<(Var, &HeadNorms)>) -> Vec<Var> {
        let lengths: Vec<_> = streams.iter().map(|(stream, _)| stream.value.rows()).collect();
        let (placed, heads) = self.place(step, streams, 1);
        split_rows(step.tape, &attention(step.tape, &placed, None, heads), &lengths)
    }
}

/// The RMS norms of a stream's queries and keys: of each head, or of all heads as one.
pub struct HeadNorms {
    gains: Affine,
    epsilon: Option<f32>,
    /// That of the attention's products.
    dtype: DType,
}

impl HeadNorms {
    pub fn new(builder: &Builder, names: [&str; 2], width: usize, epsilon: f32) -> Result<Self> {
        let gains = Affine::new(&names.map(|name| builder.at(name)), &["weight"], width)?;
        Ok(Self { gains, epsilon: Some(epsilon), dtype: builder.dtype() })
    }

    /// They multiply by `1 + weight`.
    pub fn from_zero(builder: &Builder, names: [&str; 2], width: usize, epsilon: f32) -> Result<Self> {
        let gains = Affine::from_zero(&names.map(|name| builder.at(name)), width)?;
        Ok(Self { gains, epsilon: Some(epsilon), dtype: builder.dtype() })
    }

    /// For a model that has none.
    pub fn absent(builder: &Builder, head_width: usize) -> Self {
        Self { gains: Affine::ones(builder.device(), 2, head_width), epsilon: None, dtype: builder.dtype() }
    }
}
