//! One trainable matrix of a module: its name and shape in a file, and its layout on the device.

use std::rc::Rc;

use rand::Rng;
use rand_distr::StandardNormal;

use crate::precision::Trainable;
use crate::random::{Key, Purpose};

/// Values in the file's order.
pub type Given = Rc<dyn Fn() -> Vec<f32>>;

#[derive(Clone)]
pub enum Start {
    Zero,
    /// Within the inverse root of the file's row length, as PyTorch starts a Linear.
    Uniform,
    Normal(f32),
    Given(Given),
}

#[derive(Clone)]
pub struct Factor {
    /// What follows the module's name and a dot.
    pub ending: &'static str,
    pub file_shape: Vec<usize>,
    pub start: Start,
    /// Whether LoRA+ raises its learning rate.
    pub boosted: bool,
    pub rows: usize,
    /// The device holds each row as `[outer, inner]`, where the file holds `[inner, outer]`.
    outer: usize,
    inner: usize,
    /// The file holds the transpose.
    pub transposed: bool,
}

impl Factor {
    /// `[rows, inputs, taps...]` in the file, and `[rows, taps * inputs]` on the device.
    pub fn new(ending: &'static str, file_shape: Vec<usize>, taps: usize, start: Start) -> Self {
        let rows = file_shape[0];
        let length = file_shape[1..].iter().product::<usize>();
        Self { ending, file_shape, start, boosted: false, rows, outer: taps, inner: length / taps, transposed: false }
    }

    /// `[columns, rows, 1...]` in the file.
    pub fn transposed(ending: &'static str, file_shape: Vec<usize>, start: Start) -> Self {
        Self {
            ending,
            rows: file_shape[1],
            inner: file_shape[0],
            file_shape,
            start,
            boosted: false,
            outer: 1,
            transposed: true,
        }
    }

    /// One row, of any shape in the file.
    pub fn vector(ending: &'static str, file_shape: Vec<usize>, start: Start) -> Self {
        let inner = file_shape.iter().product();
        Self { ending, file_shape, start, boosted: false, rows: 1, outer: 1, inner, transposed: false }
    }

    pub fn boosted(self) -> Self {
        Self { boosted: true, ..self }
    }

    pub fn columns(&self) -> usize {
        self.outer * self.inner
    }

    /// For each value in the file's order, its place on the device, where rows are padded to four.
    fn places(&self) -> impl Iterator<Item = usize> + use<> {
        let &Self { rows, outer, inner, transposed, .. } = self;
        let columns = self.columns();
        (0..rows * columns).map(move |index| {
            let (row, within) =
                if transposed { (index % rows, index / rows) } else { (index / columns, index % columns) };
            row * columns.next_multiple_of(4) + within % outer * inner + within / outer
        })
    }

    /// The values that a file gave it, in that file's order.
    pub fn given(&self) -> Vec<f32> {
        if let Start::Given(given) = &self.start { given() } else { vec![0.0; self.rows * self.columns()] }
    }

    pub fn to_file(&self, stored: &[f32]) -> Vec<f32> {
        self.places().map(|place| stored[place]).collect()
    }

    pub fn trainable(&self, key: Key) -> Trainable {
        let places = self.places();
        let start = self.start.clone();
        let bound = (self.file_shape[1..].iter().product::<usize>() as f32).sqrt().recip();
        Trainable::new(self.rows, self.columns(), move |values| {
            let mut generator = key.generator(Purpose::Initialise);
            match start {
                Start::Zero => {}
                Start::Uniform => places.for_each(|place| values[place] = generator.random_range(-bound..bound)),
                Start::Normal(deviation) => {
                    places.for_each(|place| values[place] = deviation * generator.sample::<f32, _>(StandardNormal))
                }
                Start::Given(given) => places.zip(given()).for_each(|(place, value)| values[place] = value),
            }
        })
    }
}
