//! How a user of the library describes a kind of adapter. A formula holds no values, so no tensor is public.

use std::ops::{Add, Mul};
use std::rc::Rc;

/// A frozen layer that an adapter changes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// Its path in the model, by diffusers' names, such as `unet.mid_block.attentions.0.proj_in`.
    pub path: String,
    /// The rows of its weight.
    pub outputs: usize,
    /// The columns of its weight. A convolution has one for each channel at each place of its kernel.
    pub inputs: usize,
    /// `network_dim`, or `conv_dim` for a convolution.
    pub rank: usize,
}

/// The values with which a trainable matrix starts. Random ones follow the run's `seed`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Start {
    /// One matrix of a product usually starts so, and the adapter then changes nothing at first.
    Zero,
    /// Within one over the root of its number of columns.
    Uniform,
    /// Normal around zero, with this deviation.
    Normal(f32),
    /// Each is this value.
    Constant(f32),
}

/// A formula for a matrix, from which lorakiln takes its values and its gradients, in fp32 on any device.
///
/// `a + b` adds two of one shape. `a * b` multiplies value by value, and repeats a side of length 1 as
/// needed. `a * 0.5` scales. A clone is cheap, and stands for the same values.
///
/// Shapes that do not fit are reported by [`Training::run`](crate::Training::run), before it reads a weight.
#[derive(Clone, Debug)]
pub struct Matrix(pub(super) Rc<Term>);

#[derive(Debug)]
pub(super) enum Term {
    Trainable { name: &'static str, rows: usize, columns: usize, start: Start },
    Transposed(Matrix),
    Scaled(Matrix, f32),
    Sum(Matrix, Matrix),
    ByValue(Matrix, Matrix),
    Product(Matrix, Matrix),
}

impl Matrix {
    /// Values that train. The adapter's file holds them as `MODULE.name`.
    pub fn trainable(name: &'static str, rows: usize, columns: usize, start: Start) -> Self {
        Self(Rc::new(Term::Trainable { name, rows, columns, start }))
    }

    /// The matrix product.
    pub fn matmul(&self, right: &Self) -> Self {
        Self(Rc::new(Term::Product(self.clone(), right.clone())))
    }

    /// Its rows as columns.
    pub fn transposed(&self) -> Self {
        Self(Rc::new(Term::Transposed(self.clone())))
    }
}

impl Add for Matrix {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(Rc::new(Term::Sum(self, other)))
    }
}

impl Mul for Matrix {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self(Rc::new(Term::ByValue(self, other)))
    }
}

impl Mul<f32> for Matrix {
    type Output = Self;

    fn mul(self, factor: f32) -> Self {
        Self(Rc::new(Term::Scaled(self, factor)))
    }
}
