//! The kind of adapter that a user's formula gives.

use std::rc::Rc;
use std::sync::Arc;

use super::Kind;
use super::factor::{self, Factor};
use super::formula::{Layer, Matrix, Start, Term};
use super::names::ALPHA;
use crate::config::OwnKind;
use crate::device::DType;
use crate::error::{Error, Result};
use crate::nn::Site;
use crate::ops::{self, Axis, Tape, Var};

/// Rows and columns.
type Shape = (usize, usize);
type Formula = Box<dyn Fn(&Layer) -> Matrix + Send + Sync>;

/// Kernels count values in 32 bits.
const MOST_VALUES: usize = 1 << 30;

pub struct Own {
    change: Matrix,
    /// In the order in which the formula first names them.
    trainables: Vec<(&'static str, Shape, Start)>,
    rank: usize,
}

impl OwnKind {
    pub fn new(name: &str, formula: impl Fn(&Layer) -> Matrix + Send + Sync + 'static) -> Self {
        Self { name: name.to_owned(), formula: Arc::new(Box::new(formula) as Formula) }
    }
}

impl Own {
    pub fn new(kind: &OwnKind, site: &Site, rank: usize) -> Result<Self> {
        let layer = Layer { path: site.path.clone(), outputs: site.outputs, inputs: site.taps() * site.inputs, rank };
        let change = kind.formula.downcast_ref::<Formula>().expect("only `OwnKind::new` makes one")(&layer);
        let mut own = Self { change: change.clone(), trainables: Vec::new(), rank };
        let wanted = (layer.outputs, layer.inputs);
        let what = match own.check(&change) {
            Ok(shape) if shape == wanted => return Ok(own),
            Ok(shape) => format!("gives a matrix of {shape:?}, and the layer's weight is {wanted:?}"),
            Err(what) => what,
        };
        Err(Error::input(format!("For {}, the adapter kind {} {what}. Mend its formula.", site.path, kind.name)))
    }

    /// The shape of `matrix`, or what is wrong with it. It lists the trainables that it meets.
    fn check(&mut self, matrix: &Matrix) -> Result<Shape, String> {
        let shape = match &*matrix.0 {
            &Term::Trainable { name, rows, columns, start } => {
                let own = (name, (rows, columns), start);
                match self.trainables.iter().find(|known| known.0 == name) {
                    _ if ["", ALPHA, "dora_scale"].contains(&name) => {
                        Err(format!("names a matrix {name:?}, which a file cannot hold"))?
                    }
                    Some(known) if *known != own => Err(format!("names two different matrices {name:?}"))?,
                    Some(_) => {}
                    None => self.trainables.push(own),
                }
                own.1
            }
            Term::Transposed(inner) => self.check(inner).map(|(rows, columns)| (columns, rows))?,
            Term::Scaled(inner, _) => self.check(inner)?,
            term @ (Term::Sum(left, right) | Term::ByValue(left, right) | Term::Product(left, right)) => {
                let a = self.check(left)?;
                let b = self.check(right)?;
                let meet = |a: usize, b: usize| a == b || a.min(b) == 1;
                match term {
                    Term::Sum(..) if a == b => a,
                    Term::Sum(..) => Err(format!("adds matrices of {a:?} and {b:?}"))?,
                    Term::ByValue(..) if meet(a.0, b.0) && meet(a.1, b.1) => (a.0.max(b.0), a.1.max(b.1)),
                    Term::Product(..) if a.1 == b.0 => (a.0, b.1),
                    _ => Err(format!("multiplies matrices of {a:?} and {b:?}"))?,
                }
            }
        };
        let has_usable_size = (1..=MOST_VALUES).contains(&shape.0.saturating_mul(shape.1));
        if has_usable_size { Ok(shape) } else { Err(format!("has a matrix of {shape:?}")) }
    }

    fn compute(&self, tape: &Tape, factors: &[Var], matrix: &Matrix) -> Value {
        let compute = |matrix| self.compute(tape, factors, matrix);
        let number = |number: f32| Value(factors[0].value.device().upload(&[number; 4], 4, DType::F32).into(), (1, 1));
        // Any product by value lays its result out anew, so one by 1 transposes or drops padding.
        let times_one = |value: Value, turned| by_value(tape, &value, turned, &number(1.0));
        match &*matrix.0 {
            &Term::Trainable { name, rows, columns, .. } => {
                let index = self.trainables.iter().take_while(|known| known.0 != name).count();
                Value(factors[index].clone(), (rows, columns))
            }
            Term::Transposed(inner) => times_one(compute(inner), true),
            Term::Scaled(inner, factor) => by_value(tape, &compute(inner), false, &number(*factor)),
            Term::ByValue(left, right) => by_value(tape, &compute(left), false, &compute(right)),
            Term::Sum(left, right) => {
                let Value(left, shape) = compute(left);
                let Value(right, _) = compute(right);
                Value(ops::add(tape, &left, &right, 1.0), shape)
            }
            Term::Product(left, right) => {
                let Value(left, (_, rows)) = times_one(compute(left), true);
                let Value(right, (_, columns)) = compute(right);
                let product = Value(ops::outer_product(tape, &left, &right), (rows, columns));
                if product.0.value.rows() == rows { product } else { times_one(product, false) }
            }
        }
    }
}

/// A matrix on the device, with its shape before padding.
struct Value(Var, Shape);

impl Value {
    /// The length of each side, with the values from one place on it to the next.
    fn sides(&self) -> [(usize, usize); 2] {
        let Self(var, (rows, columns)) = self;
        [(*rows, var.value.columns()), (*columns, 1)].map(|(size, step)| (size, if size == 1 { 0 } else { step }))
    }
}

/// `a`, or its transpose if it is `turned`, times `b`.
fn by_value(tape: &Tape, a: &Value, turned: bool, b: &Value) -> Value {
    let [first, second] = a.sides();
    let [b_rows, b_columns] = b.sides();
    let (a_rows, a_columns) = if turned { (second, first) } else { (first, second) };
    let rows = a_rows.0.max(b_rows.0);
    let columns = a_columns.0.max(b_columns.0);
    let axes = [
        Axis { size: columns, a: a_columns.1, b: b_columns.1, out: 1 },
        Axis { size: rows, a: a_rows.1, b: b_rows.1, out: columns.next_multiple_of(4) },
        // So that the gradient of a single value has an axis too.
        Axis { size: 1, a: 1, b: 1, out: 1 },
    ];
    Value(ops::contract(tape, &a.0, &b.0, &axes, (rows, columns)), (rows, columns))
}

impl Kind for Own {
    fn factors(&self) -> Vec<Factor> {
        let factor = |&(name, (rows, columns), start): &(_, Shape, _)| {
            let start = match start {
                Start::Zero => factor::Start::Zero,
                Start::Uniform => factor::Start::Uniform,
                Start::Normal(deviation) => factor::Start::Normal(deviation),
                Start::Constant(value) => factor::Start::Given(Rc::new(move || vec![value; rows * columns])),
            };
            // As in a LoRA, LoRA+ raises the learning rate of what starts at zero.
            let boosted = matches!(start, factor::Start::Zero);
            let factor = Factor::new(name, vec![rows, columns], 1, start);
            if boosted { factor.boosted() } else { factor }
        };
        self.trainables.iter().map(factor).collect()
    }

    fn change(&self, tape: &Tape, factors: &[Var]) -> Var {
        self.compute(tape, factors, &self.change).0
    }

    fn rank(&self) -> Option<usize> {
        Some(self.rank)
    }
}
