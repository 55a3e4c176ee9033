//! One tensor in a mapped file, or a random stand-in for one.

use std::sync::Arc;

use rayon::prelude::*;
use safetensors::Dtype;

use super::mapped::Extent;
use super::quantised::{PackedRows, Quantised};
use crate::device::DType;

#[derive(Clone)]
enum Source {
    Mapped(Extent),
    /// Its values from number `first` on, of `count` in all.
    Quantised {
        tensor: Arc<Quantised>,
        first: usize,
        count: usize,
    },
    /// Uniform within `spread` of `centre`.
    Random {
        seed: u32,
        centre: f32,
        spread: f32,
    },
    /// One under the other.
    Stacked(Arc<[Stored]>),
    /// Runs of `run` values. `pick` tells which of the runs of `whole` each one is.
    Picked {
        whole: Arc<Stored>,
        run: usize,
        pick: Arc<dyn Fn(usize) -> usize + Send + Sync>,
    },
}

#[derive(Clone)]
pub struct Stored {
    source: Source,
    dtype: Dtype,
    pub shape: Vec<usize>,
    /// A matrix whose file holds its columns one after the other.
    by_columns: bool,
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())))
}

impl Stored {
    pub(super) fn mapped(extent: Extent, dtype: Dtype, shape: Vec<usize>) -> Self {
        Self { source: Source::Mapped(extent), dtype, shape, by_columns: false }
    }

    pub(super) fn quantised(tensor: Quantised, shape: Vec<usize>) -> Self {
        let is_plain_fp8 = tensor.name.starts_with("f8") && tensor.line_scales.iter().all(|&scale| scale == 1.0);
        let dtype = if is_plain_fp8 && tensor.packing.column_scales.is_empty() { Dtype::F16 } else { Dtype::F32 };
        let source = Source::Quantised { tensor: Arc::new(tensor), first: 0, count: shape.iter().product() };
        Self { source, dtype, shape, by_columns: false }
    }

    /// Values that keep activations near one: matrices scaled by their inputs, gains near 1, biases near 0.
    pub(super) fn random(index: usize, shape: Vec<usize>, is_weight: bool) -> Self {
        let (centre, spread) = match shape.as_slice() {
            [] | [_] => (f32::from(is_weight), 0.02),
            [_, inputs @ ..] => (0.0, (inputs.iter().product::<usize>() as f32).sqrt().recip()),
        };
        let seed = (index as u32).wrapping_mul(0x9e37_79b9);
        Self { source: Source::Random { seed, centre, spread }, dtype: Dtype::F16, shape, by_columns: false }
    }

    /// Values within `spread` of zero, for a layer that is new.
    pub fn uniform(seed: u32, shape: Vec<usize>, spread: f32) -> Self {
        Self { source: Source::Random { seed, centre: 0.0, spread }, dtype: Dtype::F32, shape, by_columns: false }
    }

    /// A matrix that holds `value` at each row and column that `is_set`, and zeros elsewhere.
    pub fn sparse(
        shape: [usize; 2],
        value: f32,
        is_set: impl Fn(usize, usize) -> bool + Send + Sync + 'static,
    ) -> Self {
        let constant =
            |centre| Self { source: Source::Random { seed: 0, centre, spread: 0.0 }, ..Self::uniform(0, vec![1], 0.0) };
        let both = Self::stacked([0.0, value].map(constant));
        both.picked(shape.into(), 1, move |place| usize::from(is_set(place / shape[1], place % shape[1])))
    }

    pub fn check(&self) -> Result<(), String> {
        match self.dtype {
            _ if self.count() == 0 => Err("with no values".to_owned()),
            Dtype::F32 | Dtype::F16 | Dtype::BF16 => Ok(()),
            other => Err(format!("as {other}, in a format that lorakiln does not know")),
        }
    }

    /// The narrowest that holds its values.
    pub fn dtype(&self) -> DType {
        match self.dtype {
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            _ => DType::F32,
        }
    }

    pub(super) fn file_dtype(&self) -> Dtype {
        self.dtype
    }

    /// That of a tensor as its file names it.
    pub(super) fn extent(&self) -> Option<Extent> {
        if let Source::Mapped(extent) = &self.source { Some(extent.clone()) } else { None }
    }

    /// The name of its format, if it is quantised.
    pub fn quantisation(&self) -> Option<&'static str> {
        match &self.source {
            Source::Quantised { tensor, .. } => Some(tensor.name),
            Source::Stacked(parts) => parts[0].quantisation(),
            Source::Picked { whole, .. } => whole.quantisation(),
            Source::Mapped(_) | Source::Random { .. } => None,
        }
    }

    /// Also for a dtype that cannot be read.
    pub fn dtype_name(&self) -> String {
        match (self.quantisation(), self.dtype) {
            (Some(name), _) => name.to_owned(),
            (_, Dtype::F32 | Dtype::F16 | Dtype::BF16) => self.dtype().to_string(),
            (_, other) => other.to_string().to_lowercase(),
        }
    }

    /// All but `bytes` that decides its values.
    pub(super) fn outline(&self) -> Vec<u8> {
        let own = format!("{:?} {}", self.shape, self.dtype_name()).into_bytes();
        if let Source::Quantised { tensor, .. } = &self.source { [own, tensor.outline()].concat() } else { own }
    }

    /// Its only value, if that is finite. Python's own numbers are saved in 64 bits.
    pub fn scalar(&self) -> Option<f32> {
        let value = match self.dtype {
            Dtype::I64 => i64::from_le_bytes(self.bytes().try_into().ok()?) as f32,
            Dtype::F64 => f64::from_le_bytes(self.bytes().try_into().ok()?) as f32,
            _ => self.check().ok().filter(|()| self.count() == 1).map(|()| self.to_vec()[0])?,
        };
        value.is_finite().then_some(value)
    }

    pub fn is_finite(&self) -> bool {
        self.to_vec().iter().all(|value| value.is_finite())
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Part `index` of `parts` equal parts, along the first axis.
    pub fn part(&self, index: usize, parts: usize) -> Self {
        let mut part = self.clone();
        if let Some(first) = part.shape.first_mut() {
            *first /= parts;
        }
        let count = part.count();
        let bytes = count * self.dtype.bitsize() / 8;
        match &mut part.source {
            Source::Mapped(extent) => *extent = extent.part(index * bytes, bytes),
            Source::Quantised { first, .. } => *first += index * count,
            Source::Random { seed, .. } => *seed ^= (index as u32) << 28,
            Source::Stacked(_) | Source::Picked { .. } => unreachable!("only a file's own tensors are cut"),
        }
        part
    }

    /// At least one tensor, whose shapes differ at most along the first axis, as one.
    pub fn stacked(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts: Arc<[Self]> = parts.into_iter().collect();
        let mut whole = parts[0].clone();
        if parts.len() > 1 {
            whole.shape[0] = parts.iter().map(|part| part.shape[0]).sum();
            whole.dtype = if parts.iter().all(|part| part.dtype == whole.dtype) { whole.dtype } else { Dtype::F32 };
            whole.source = Source::Stacked(parts);
        }
        whole
    }

    /// Along the first axis, if that is even. A single file's last modulation gives its shift first, and diffusers' its scale.
    pub fn with_halves_swapped(&self) -> Self {
        match self.shape.first() {
            Some(rows) if rows % 2 == 0 => Self::stacked([self.part(1, 2), self.part(0, 2)]),
            _ => self.clone(),
        }
    }

    /// A tensor of `shape`, made of runs of `run` of its values. `pick` numbers the run that goes in each place.
    pub fn picked(&self, shape: Vec<usize>, run: usize, pick: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        let source = Source::Picked { whole: Arc::new(self.clone()), run, pick: Arc::new(pick) };
        Self { source, shape, by_columns: false, dtype: self.dtype }
    }

    /// With `axis` lengthened to a multiple of four, by repeating its last entry.
    pub fn padded(self, axis: usize) -> Self {
        let Some(&length) = self.shape.get(axis).filter(|length| !length.is_multiple_of(4)) else { return self };
        let padded = length.next_multiple_of(4);
        let mut shape = self.shape.clone();
        shape[axis] = padded;
        let run = shape[axis + 1..].iter().product();
        self.picked(shape, run, move |place| place / padded * length + (place % padded).min(length - 1))
    }

    /// Whether its file holds its transpose.
    pub fn is_transposed(&self) -> bool {
        self.by_columns
    }

    /// The transpose of a matrix.
    pub fn transposed(&self) -> Self {
        let by_columns = self.shape.len() == 2 && !self.by_columns;
        Self { shape: self.shape.iter().rev().copied().collect(), by_columns, ..self.clone() }
    }

    /// Reads the values from number `first` on, in row-major order.
    pub fn read(&self, first: usize, values: &mut [f32]) {
        if !self.by_columns {
            return self.read_as_stored(first, values);
        }
        let rows = self.shape[0];
        let columns = self.shape[1];
        for (index, value) in (first..).zip(values.chunks_mut(1)) {
            self.read_as_stored(index % columns * rows + index / columns, value);
        }
    }

    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.count()];
        self.read(0, &mut values);
        values
    }

    fn read_as_stored(&self, first: usize, values: &mut [f32]) {
        match self.source {
            Source::Quantised { ref tensor, first: own, .. } => tensor.read(own + first, values),
            Source::Mapped(ref extent) => {
                let size = self.dtype().size();
                let bytes = &extent[first * size..][..values.len() * size];
                // Older files do not align their tensors.
                if bytes.as_ptr().addr().is_multiple_of(size) {
                    self.dtype().decode(bytes, values);
                } else {
                    let aligned: Vec<u32> = bytemuck::pod_collect_to_vec(bytes);
                    self.dtype().decode(&bytemuck::cast_slice(&aligned)[..bytes.len()], values);
                }
            }
            Source::Stacked(ref parts) => {
                let mut start = 0;
                for part in parts.iter() {
                    let from = first.max(start);
                    let to = (first + values.len()).min(start + part.count());
                    if from < to {
                        part.read(from - start, &mut values[from - first..to - first]);
                    }
                    start += part.count();
                }
            }
            Source::Picked { ref whole, run, ref pick } => {
                let mut done = 0;
                while done < values.len() {
                    let place = (first + done) / run;
                    let within = (first + done) % run;
                    let count = (run - within).min(values.len() - done);
                    whole.read(pick(place) * run + within, &mut values[done..done + count]);
                    done += count;
                }
            }
            Source::Random { seed, centre, spread } => {
                // A hash of the position, since billions are drawn and in any order.
                for (index, value) in (first as u32..).zip(values) {
                    let bits = (index ^ seed).wrapping_mul(0x7feb_352d);
                    let bits = (bits ^ bits >> 15).wrapping_mul(0x846c_a68b);
                    *value = centre + spread * ((bits ^ bits >> 16) as i32 as f32 / i32::MAX as f32);
                }
            }
        }
    }

    /// The bytes in the file; none for a stand-in, and for a stack those of its first part.
    pub fn bytes(&self) -> &[u8] {
        match &self.source {
            Source::Mapped(extent) => extent,
            &Source::Quantised { ref tensor, first, count } => {
                let byte = |value: usize| (value as u128 * tensor.codes.len() as u128 / count as u128) as usize;
                &tensor.codes[byte(first)..byte(first + self.count())]
            }
            Source::Random { .. } => &[],
            Source::Stacked(parts) => parts[0].bytes(),
            Source::Picked { whole, .. } => whole.bytes(),
        }
    }

    /// Its values in their order, in pieces of `dtype`, if its file holds them so.
    pub fn floats(&self) -> Option<Vec<Extent>> {
        match &self.source {
            Source::Mapped(extent) if !self.by_columns => Some(vec![extent.clone()]),
            Source::Stacked(parts) if parts.iter().all(|part| part.dtype == self.dtype) => {
                Some(parts.iter().map(Self::floats).collect::<Option<Vec<_>>>()?.concat())
            }
            _ => None,
        }
    }

    /// Its rows in their order, if each is whole blocks of a quantised tensor.
    pub fn packed(&self) -> Option<Vec<PackedRows>> {
        let columns = self.count() / self.shape.first()?;
        match &self.source {
            _ if self.by_columns => None,
            Source::Quantised { tensor, first, .. } if tensor.line == columns => {
                let lines = first / columns..first / columns + self.shape[0];
                Some(vec![PackedRows { tensor: tensor.clone(), lines, order: None }])
            }
            Source::Stacked(parts) => Some(parts.iter().map(Self::packed).collect::<Option<Vec<_>>>()?.concat()),
            Source::Picked { whole, run, pick } if *run == columns && whole.shape == self.shape => {
                let [own] = <[_; 1]>::try_from(whole.packed()?).ok()?;
                own.order.is_none().then(|| vec![PackedRows { order: Some(pick.clone()), ..own }])
            }
            _ => None,
        }
    }

    /// Reads all its values for their largest magnitude, and gives up their pages.
    pub fn peak(&self) -> f32 {
        const RUN: usize = 1 << 14;
        let of_run = |values: &mut Vec<f32>, first: usize| {
            values.resize(RUN.min(self.count() - first), 0.0);
            self.read(first, values);
            peak(values)
        };
        let runs = (0..self.count()).into_par_iter().step_by(RUN);
        let largest = runs.map_init(Vec::new, of_run).reduce(|| 0.0, f32::max);
        self.release();
        largest
    }

    /// Gives up the mapped pages, once the values live elsewhere.
    pub fn release(&self) {
        match &self.source {
            Source::Mapped(extent) => extent.release(),
            Source::Quantised { tensor, .. } => tensor.sides.iter().chain([&tensor.codes]).for_each(Extent::release),
            Source::Stacked(parts) => parts.iter().for_each(Self::release),
            Source::Picked { whole, .. } => whole.release(),
            Source::Random { .. } => {}
        }
    }
}
