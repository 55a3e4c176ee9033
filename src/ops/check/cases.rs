//! Each op beside its definition, at sizes that fit no tile.

use burn::tensor::activation::{gelu, gelu_approximate, relu, sigmoid, silu, softmax, tanh};
use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;

use super::{Operand, Plain, plain};
use crate::device::{DType, Device, Tensor};
use crate::ops::{
    self, Activation, Axis, Change, Gate, Grid, Heads, Layer, LowRank, ModulatedNorm, Tape, Var, Weight, Window,
};
use crate::precision::{Code, Coding, Frozen, PackedRun};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Activation,
    Frozen,
    /// An activation that could overflow fp16.
    Wide,
    /// A frozen bias or gain.
    Fp32,
    Trainable,
}

#[derive(Clone, Copy)]
pub struct Input {
    pub role: Role,
    pub rows: usize,
    pub columns: usize,
    pub deviation: f32,
}

impl Input {
    pub fn has_gradient(&self) -> bool {
        matches!(self.role, Role::Activation | Role::Wide | Role::Trainable)
    }
}

/// A deviation that leaves nearly every value past 65,504.
const HUGE: f32 = (1 << 22) as f32;

type OwnOp = Box<dyn Fn(&Tape, &[Operand]) -> Var>;
type PlainOp = Box<dyn Fn(&[Plain]) -> Plain>;

pub struct Case {
    pub name: String,
    pub inputs: Vec<Input>,
    /// The deviation of the result's gradient.
    pub incoming: f32,
    pub own: OwnOp,
    pub plain: PlainOp,
}

fn case(
    name: impl Into<String>,
    inputs: &[Input],
    own: impl Fn(&Tape, &[Operand]) -> Var + 'static,
    plain: impl Fn(&[Plain]) -> Plain + 'static,
) -> Case {
    Case { name: name.into(), inputs: inputs.to_vec(), incoming: 1.0, own: Box::new(own), plain: Box::new(plain) }
}

fn input(role: Role, rows: usize, columns: usize) -> Input {
    let deviation = if matches!(role, Role::Frozen | Role::Trainable) { (columns as f32).sqrt().recip() } else { 1.0 };
    Input { role, rows, columns, deviation }
}

fn values(rows: usize, columns: usize) -> Input {
    input(Role::Activation, rows, columns)
}

/// The operands one under the other, which kernels read as `dtype` if they train.
fn weight(parts: &[Operand], dtype: DType) -> Weight {
    match parts.iter().map(|part| part.parameter.clone()).collect() {
        Some(parts) => Weight::Trained(ops::TrainedWeight::new(parts, dtype, None)),
        None => {
            let stacked = ops::stack_rows(&Tape::off(), parts.iter().map(|part| part.var.clone()).collect());
            Weight::Frozen(Frozen::new(stacked.value))
        }
    }
}

/// The second operand is the weight, and the third the bias. A weight that trains alone is one that
/// an adapter builds.
fn layer(x: &[Operand], window: Option<Window>) -> Layer<'static> {
    let built = x[1].parameter.clone().filter(|_| x[2].parameter.is_none());
    let dtype = x[1].dtype;
    let own = match built {
        Some(_) => Weight::Frozen(Frozen::new(x[1].var.value.clone())),
        None => weight(&x[1..2], dtype),
    };
    let change = built.map(|built| -> Change { Box::new(move |tape, _: Tensor| ops::parameter(tape, &built)) });
    Layer { change, ..Layer::new(own, Some(weight(&x[2..3], DType::F32)), window, dtype) }
}

/// Its activations and the gradient of its result are far too large for fp16.
fn overflowing(mut case: Case) -> Case {
    for input in case.inputs.iter_mut().filter(|input| input.role == Role::Activation) {
        input.role = Role::Wide;
        input.deviation *= HUGE;
    }
    Case { name: format!("{}, past fp16", case.name), incoming: HUGE, ..case }
}

fn adapted(mut case: Case) -> Case {
    case.inputs[1].role = Role::Trainable;
    Case { name: format!("{}, adapted", case.name), ..case }
}

/// The weight or gain trains, and so does the bias.
fn trained(mut case: Case) -> Case {
    case.inputs[1..3].iter_mut().for_each(|input| input.role = Role::Trainable);
    Case { name: format!("{}, trained", case.name), ..case }
}

/// A Kronecker product of one matrix with the product of two others, times a value for each row.
fn algebra() -> Case {
    let [first, up, down, gains] =
        [(3, 4), (5, 8), (5, 12), (1, 24)].map(|(rows, columns)| input(Role::Trainable, rows, columns));
    case(
        "adapter algebra",
        &[first, up, down, gains],
        |tape, x| {
            let [first, up, down, gains] =
                [0, 1, 2, 3].map(|i| x[i].parameter.as_ref().map_or(x[i].var.clone(), |own| ops::parameter(tape, own)));
            let axes = [(12, 0, 1, 1), (4, 1, 0, 12), (8, 0, 12, 48), (3, 4, 0, 384)].map(|(size, a, b, out)| Axis {
                size,
                a,
                b,
                out,
            });
            let kronecker = ops::contract(tape, &first, &ops::outer_product(tape, &up, &down), &axes, (24, 48));
            let by_row = [Axis { size: 48, a: 1, b: 0, out: 1 }, Axis { size: 24, a: 48, b: 1, out: 48 }];
            let sum = ops::add(tape, &ops::contract(tape, &kronecker, &gains, &by_row, (24, 48)), &kronecker, 0.5);
            ops::stack_rows(tape, vec![sum, ops::multiply(tape, &kronecker, &kronecker)])
        },
        |x| {
            let second = x[1].clone().transpose().matmul(x[2].clone()).reshape([1, 8, 1, 12]);
            let kronecker = (x[0].clone().reshape([3, 1, 4, 1]) * second).reshape([24, 48]);
            Plain::cat(vec![kronecker.clone() * (x[3].clone().transpose() + 0.5), kronecker.square()], 0)
        },
    )
}

pub fn all() -> Vec<Case> {
    let odd = Grid { samples: 2, height: 9, width: 7 };
    let mut cases = vec![
        linear(269, 332, 268),
        linear(1, 4, 4),
        convolution("convolution", Window::same(odd, 3), 36, 44),
        convolution("convolution, 1x1", Window::same(odd, 1), 12, 20),
        convolution("convolution, halving", Window::halving(odd, 3, 1), 4, 12),
        convolution("convolution, halving without padding", Window::halving(Grid { height: 10, ..odd }, 3, 0), 12, 4),
        convolution(
            "convolution, doubling",
            Window::doubling(Grid { height: 5, width: 3, ..odd }, Grid { width: 6, ..odd }, 3),
            12,
            8,
        ),
        low_rank(269, 5, &[1, 2]),
        low_rank(3, 18, &[0, 2]),
        attention("attention", Sizes { samples: 2, count: 2, ..Sizes::of(36, 203) }),
        attention("attention, causal", Sizes { samples: 2, count: 3, causal_offset: Some(0), ..Sizes::of(8, 77) }),
        attention("attention, cross", Sizes { samples: 2, count: 2, keys: Some(77), ..Sizes::of(64, 131) }),
        attention("attention, wide head", Sizes::of(136, 67)),
        attention("attention, grouped and padded", GROUPED),
        overflowing(low_rank(45, 4, &[0, 1, 2])),
        overflowing(adapted(linear(45, 36, 44))),
        overflowing_attention(Sizes { count: 2, ..Sizes::of(36, 75) }),
        overflowing_attention(GROUPED),
        layer_norm(37, 268),
        group_norm(Activation::Silu, 271, 60, 6),
        group_norm(Activation::Identity, 3, 12, 4),
        rms_norm(),
        placed_heads(Some(1e-6)),
        placed_heads(None),
        heads_turned_by_halves(),
        biased_attention(),
        modulation(),
        layout(),
        algebra(),
        adapted(linear(77, 132, 140)),
        trained(linear(77, 132, 140)),
        trained(convolution("convolution, halving", Window::halving(odd, 3, 1), 36, 20)),
        trained(convolution("convolution, many pixels", Window::same(Grid { height: 75, ..odd }, 3), 4, 8)),
        trained(layer_norm(131, 44)),
        trained(group_norm(Activation::Silu, 67, 20, 2)),
    ];
    cases.extend(
        [Activation::Relu, Activation::Silu, Activation::Gelu, Activation::TanhGelu, Activation::QuickGelu]
            .map(|kind| activation(kind, Gate::None)),
    );
    cases.extend([Code::Fp8, Code::Int8, Code::Nf4].map(quantised));
    cases.extend([Activation::Gelu, Activation::Identity].map(|kind| activation(kind, Gate::Second)));
    cases.extend([activation(Activation::Silu, Gate::First), activation(Activation::Tanh, Gate::None), gathered()]);
    cases.push(activation(Activation::Sigmoid, Gate::Second));
    cases
}

/// The cases that sum in fp16, with inputs that are small enough to make subnormal products.
pub fn packed() -> Vec<Case> {
    let mut faint = linear(67, 256, 260);
    faint.inputs[0].deviation = 2e-3;
    faint.inputs[2..].iter_mut().for_each(|added| added.deviation = 0.0);
    vec![faint, trained(linear(67, 36, 44)), attention("attention", Sizes::of(64, 67))]
}

/// Those that a tile for products must pass.
pub fn products() -> Vec<Case> {
    let window = Window::same(Grid { samples: 2, height: 13, width: 11 }, 3);
    vec![low_rank(269, 5, &[1, 2]), trained(linear(141, 332, 140)), convolution("convolution", window, 32, 48)]
}

/// Those that a tile for attention must pass, with heads of each of these widths.
pub fn attention_of_widths(widths: &[usize]) -> Vec<Case> {
    let of_width = |&width: &usize| peaked(attention(&format!("attention, heads of {width}"), Sizes::of(width, 139)));
    widths.iter().map(of_width).collect()
}

fn linear(rows: usize, inputs: usize, outputs: usize) -> Case {
    case(
        format!("linear, {rows}x{inputs}x{outputs}"),
        &[
            values(rows, inputs),
            input(Role::Frozen, outputs, inputs),
            input(Role::Fp32, 1, outputs),
            values(rows, outputs),
        ],
        |tape, x| ops::product(tape, &x[0].var, layer(x, None), Some(&x[3].var)),
        |x| x[0].clone().matmul(x[1].clone().transpose()) + x[2].clone() + x[3].clone(),
    )
}

/// The matrix `values`, of `columns`, as `code` holds it.
pub fn coded(device: &Device, code: Code, values: &[f32], columns: usize, dtype: DType) -> Frozen {
    let rows = values.len() / columns;
    let row_bytes = code.scheme().row_bytes(columns);
    let words = device.filled(1, (rows * row_bytes).div_ceil(16) * 4, DType::F32, |bytes| {
        values.chunks(columns).zip(bytes.chunks_mut(row_bytes)).for_each(|(values, row)| code.encode(values, row));
    });
    let runs = vec![PackedRun::new(device, code.packing().into(), rows, Vec::new())];
    Frozen::new(words).coded(Some(Coding { runs, rows, columns, dtype, factor: 1.0 }))
}

/// The second of two fused layers, whose weights `code` holds exactly: every level, under scales that differ.
fn quantised(code: Code) -> Case {
    let inputs = 332;
    let outputs = 12;
    let top = code.top();
    let levels: Vec<_> = code.levels().into_iter().filter(|level| level.abs() <= top).collect();
    let value = |index: usize| {
        let row = index / inputs;
        let column = index % inputs;
        let level = if column.is_multiple_of(code.block()) { top } else { levels[index * 7 % levels.len()] };
        level / ((top as usize).next_power_of_two() << ((row + column / code.block()) % 3)) as f32
    };
    let weights: Vec<_> = (0..2 * outputs * inputs).map(value).collect();
    let second = plain(&weights[outputs * inputs..], inputs);
    case(
        format!("linear, {code:?}"),
        &[values(5, inputs)],
        move |tape, x| {
            let device = x[0].var.value.device();
            let dtype = x[0].var.value.dtype();
            let both = coded(device, code, &weights, inputs, dtype);
            ops::product(tape, &x[0].var, Layer::new(Weight::Frozen(both.part(1..2, 2)), None, None, dtype), None)
        },
        move |x| x[0].clone().matmul(second.clone().autodiff().transpose()),
    )
}

fn convolution(name: &str, window: Window, inputs: usize, outputs: usize) -> Case {
    let Window { source, stretched, out, size, stride, pad, shift, .. } = window;
    let weight = input(Role::Frozen, outputs, size * size * inputs);
    case(
        name,
        &[values(source.rows(), inputs), weight, input(Role::Fp32, 1, outputs), values(source.samples, outputs)],
        move |tape, x| ops::product(tape, &x[0].var, layer(x, Some(window)), Some(&x[3].var)),
        move |x| {
            let copies = 1 << shift;
            let pixels = x[0]
                .clone()
                .reshape([source.samples, source.height, 1, source.width, 1, inputs])
                .repeat_dim(2, copies)
                .repeat_dim(4, copies);
            let images = pixels.reshape([source.samples, source.height * copies, source.width * copies, inputs]);
            let images = images.narrow(1, 0, stretched.height).narrow(2, 0, stretched.width).permute([0, 3, 1, 2]);
            let weight = x[1].clone().reshape([outputs, size, size, inputs]).permute([0, 3, 1, 2]);
            let options = ConvOptions::new_with_padding([stride; 2], [(pad, size / 2); 2], [1; 2], 1);
            let added = (x[2].clone() + x[3].clone()).reshape([out.samples, outputs, 1, 1]);
            (conv2d(images, weight, None, options) + added).permute([0, 2, 3, 1]).reshape([out.rows(), outputs])
        },
    )
}

/// An adapter on each of `parts` of three fused layers.
fn low_rank(rows: usize, rank: usize, parts: &'static [usize]) -> Case {
    let inputs = 76;
    let outputs = 28;
    let base = [values(rows, inputs), input(Role::Frozen, 3 * outputs, inputs), input(Role::Fp32, 1, 3 * outputs)];
    let factors = [input(Role::Trainable, rank, inputs), input(Role::Trainable, rank, outputs)];
    case(
        format!("adapters, rank {rank}"),
        &[&base[..], &factors.repeat(parts.len())].concat(),
        move |tape, x| {
            let adapters = parts.iter().zip(x[3..].chunks(2)).filter_map(|(part, factors)| {
                let (down, up) = factors[0].parameter.clone().zip(factors[1].parameter.clone())?;
                Some(LowRank { down, up, scale: 0.75, mask: None, columns: part * outputs..(part + 1) * outputs })
            });
            ops::product(tape, &x[0].var, Layer { low_ranks: adapters.collect(), ..layer(x, None) }, None)
        },
        move |x| {
            let mut thirds = (x[0].clone().matmul(x[1].clone().transpose()) + x[2].clone()).split(outputs, 1);
            for (&part, factors) in parts.iter().zip(x[3..].chunks(2)) {
                let change = x[0].clone().matmul(factors[0].clone().transpose()).matmul(factors[1].clone()) * 0.75;
                thirds[part] = thirds[part].clone() + change;
            }
            Plain::cat(thirds, 1)
        },
    )
}

/// Of an attention.
#[derive(Clone, Copy)]
struct Sizes {
    samples: usize,
    count: usize,
    group: usize,
    width: usize,
    queries: usize,
    /// If they come from a context.
    keys: Option<usize>,
    causal_offset: Option<usize>,
    lengths: Option<&'static [usize]>,
}

impl Sizes {
    const fn of(width: usize, queries: usize) -> Self {
        Self { samples: 1, count: 1, group: 1, width, queries, keys: None, causal_offset: None, lengths: None }
    }
}

const GROUPED: Sizes = Sizes {
    samples: 2,
    count: 4,
    group: 2,
    keys: Some(109),
    causal_offset: Some(42),
    lengths: Some(&[71, 9]),
    ..Sizes::of(8, 67)
};

impl Sizes {
    /// q, and then k and v side by side.
    fn inputs(self) -> [Input; 2] {
        let Self { samples, count, group, width, queries, keys, .. } = self;
        [values(samples * queries, count * width), values(samples * keys.unwrap_or(queries), 2 * count / group * width)]
    }

    fn own(self, tape: &Tape, [q, shared]: [Var; 2], dtype: DType) -> Var {
        let mut heads = Heads {
            group: self.group,
            causal_offset: self.causal_offset,
            ..Heads::new(self.samples, self.count, dtype)
        };
        if let Some(lengths) = self.lengths {
            heads = heads.with_lengths(q.value.device(), lengths);
        }
        match self.keys {
            Some(_) => ops::attention(tape, &q, Some(&shared), heads),
            None => ops::attention(tape, &ops::join_columns(tape, &q, &shared), None, heads),
        }
    }

    fn plain(self, [q, shared]: [Plain; 2]) -> Plain {
        let Self { samples, count, group, width, queries, .. } = self;
        let keys = self.keys.unwrap_or(queries);
        let q = q.reshape([samples, queries, count, width]).swap_dims(1, 2);
        let [k, v] = [0, 1].map(|half| {
            let own = shared.clone().narrow(1, half * count / group * width, count / group * width);
            let copies = own.reshape([samples, keys, count / group, 1, width]).repeat_dim(3, group);
            copies.reshape([samples, keys, count, width]).swap_dims(1, 2)
        });
        let mask = |index: usize| {
            let sample = index / keys / queries;
            let query = index / keys % queries;
            let key = index % keys;
            let is_flow = self.causal_offset.is_some_and(|offset| key > query + offset);
            if is_flow || self.lengths.is_some_and(|lengths| key >= lengths[sample]) { -1e9 } else { 0.0 }
        };
        let masks = plain(&Vec::from_iter((0..samples * queries * keys).map(mask)), keys).autodiff();
        let scores = q.matmul(k.transpose()) / (width as f32).sqrt() + masks.reshape([samples, 1, queries, keys]);
        softmax(scores, 3).matmul(v).swap_dims(1, 2).reshape([samples * queries, count * width])
    }
}

fn attention(name: &str, sizes: Sizes) -> Case {
    case(
        name,
        &sizes.inputs(),
        move |tape, x| sizes.own(tape, [0, 1].map(|index| x[index].var.clone()), x[0].dtype),
        move |x| sizes.plain([0, 1].map(|index| x[index].clone())),
    )
}

/// Its scores lie so far apart that a later tile of keys passes a row's peak by much.
fn peaked(mut case: Case) -> Case {
    case.inputs[0].deviation = 3.0;
    Case { name: format!("{}, peaked", case.name), ..case }
}

/// q, v and the gradient of the result are far too large for fp16, and k is as much too small.
fn overflowing_attention(sizes: Sizes) -> Case {
    let [q, shared] = sizes.inputs().map(|input| Input { role: Role::Wide, deviation: HUGE, ..input });
    let v = Input { columns: shared.columns / 2, ..shared };
    let own = case(
        format!("attention, {} heads past fp16", sizes.count),
        &[q, Input { deviation: HUGE.recip(), ..v }, v],
        move |tape, x| sizes.own(tape, [x[0].var.clone(), ops::join_columns(tape, &x[1].var, &x[2].var)], x[0].dtype),
        move |x| sizes.plain([x[0].clone(), Plain::cat(x[1..].to_vec(), 1)]),
    );
    Case { incoming: HUGE, ..own }
}

/// Normalises each row.
fn standardise(x: Plain) -> Plain {
    let centred = x.clone() - x.mean_dim(1);
    centred.clone() / (centred.square().mean_dim(1) + 1e-5).sqrt()
}

fn gain_and_bias(x: Plain, affine: &[Plain]) -> Plain {
    x * affine[0].clone() + affine[1].clone()
}

/// Beside the input, so that the gradient is added to one that is there already.
fn layer_norm(rows: usize, width: usize) -> Case {
    case(
        "layer norm",
        &[values(rows, width), input(Role::Fp32, 1, width), input(Role::Fp32, 1, width)],
        |tape, x| {
            ops::join_columns(tape, &ops::layer_norm(tape, &x[0].var, &weight(&x[1..], DType::F32), 1e-5), &x[0].var)
        },
        |x| Plain::cat(vec![gain_and_bias(standardise(x[0].clone()), &x[1..]), x[0].clone()], 1),
    )
}

fn by_root_mean_square(x: Plain) -> Plain {
    x.clone() / (x.square().mean_dim(1) + 1e-6).sqrt()
}

fn rms_norm() -> Case {
    case(
        "RMS norm",
        &[values(37, 268), input(Role::Fp32, 1, 268), values(1, 268)],
        |tape, x| {
            let gain = weight(&x[1..2], DType::F32);
            let scale = ops::convert(tape, &x[2].var, DType::F32);
            let norm =
                ModulatedNorm { centred: false, epsilon: 1e-6, gain: Some(&gain), scale: Some(&scale), shift: None };
            ops::modulate(tape, &x[0].var, norm)
        },
        |x| by_root_mean_square(x[0].clone()) * x[1].clone() * (x[2].clone() + 1.0),
    )
}

/// Two streams of three heads.
fn placed_heads(epsilon: Option<f32>) -> Case {
    let rows = [5, 14];
    let head = 12;
    let width = 36;
    let gains = input(Role::Fp32, 2, head);
    case(
        if epsilon.is_some() { "normed and turned heads" } else { "turned heads" },
        &[values(rows[0], 3 * width), values(rows[1], 3 * width), gains, gains, input(Role::Fp32, 19, head)],
        move |tape, x| {
            let streams = [0, 1].map(|index| (x[index].var.clone(), weight(&x[index + 2..index + 3], DType::F32)));
            ops::place_heads(tape, &streams, width, &x[4].var.value, epsilon)
        },
        move |x| {
            let rope = x[4].clone().reshape([19, 1, head / 2, 2]).split(1, 3);
            let third = |stream: usize, index: usize| x[stream].clone().narrow(1, index * width, width);
            let placed = [0, 1].map(|index| {
                let normal = [0, 1].map(|stream| {
                    let heads = third(stream, index).reshape([rows[stream] * 3, head]);
                    (if epsilon.is_some() { by_root_mean_square(heads) } else { heads })
                        * x[stream + 2].clone().narrow(0, index, 1)
                });
                let pairs = Plain::cat(normal.into(), 0).reshape([19, 3, head / 2, 2]).split(1, 3);
                let term = |value: usize, rotation: usize| pairs[value].clone() * rope[rotation].clone();
                burn::Tensor::cat(vec![term(0, 0) - term(1, 1), term(1, 0) + term(0, 1)], 3).reshape([19, width])
            });
            Plain::cat(placed.into_iter().chain([Plain::cat(vec![third(0, 2), third(1, 2)], 0)]).collect(), 1)
        },
    )
}

/// Queries alone, in three heads.
fn heads_turned_by_halves() -> Case {
    let rows = 7;
    let head = 16;
    case(
        "heads turned by halves",
        &[values(rows, 3 * head), input(Role::Fp32, 2, head), input(Role::Fp32, rows, 2 * head)],
        move |tape, x| {
            let stream = (x[0].var.clone(), weight(&x[1..2], DType::F32));
            ops::place_heads(tape, &[stream], 3 * head, &x[2].var.value, Some(1e-6))
        },
        move |x| {
            let normal = by_root_mean_square(x[0].clone().reshape([rows * 3, head])) * x[1].clone().narrow(0, 0, 1);
            let swapped = Plain::cat(normal.clone().split(head / 2, 1).into_iter().rev().collect(), 1);
            let rope = x[2].clone().reshape([rows, 1, 2 * head]).split(head, 2);
            let term = |values: Plain, index: usize| values.reshape([rows, 3, head]) * rope[index].clone();
            (term(normal, 0) + term(swapped, 1)).reshape([rows, 3 * head])
        },
    )
}

fn biased_attention() -> Case {
    let tokens = 70;
    let count = 2;
    let width = 8;
    case(
        "attention, biased",
        &[Input { deviation: 0.6, ..values(tokens, 3 * count * width) }, input(Role::Fp32, count, 2 * tokens)],
        move |tape, x| {
            let heads = Heads { biases: Some(x[1].var.value.clone()), ..Heads::new(1, count, x[0].dtype) };
            ops::attention(tape, &x[0].var, None, heads)
        },
        move |x| {
            let heads = x[0].clone().reshape([tokens, 3 * count, width]).swap_dims(0, 1).split(count, 0);
            let biases = (0..tokens).map(|query| x[1].clone().narrow(1, tokens - 1 - query, tokens));
            let scores = heads[0].clone().matmul(heads[1].clone().transpose())
                + Plain::cat(biases.collect(), 1).reshape([count, tokens, tokens]);
            softmax(scores, 2).matmul(heads[2].clone()).swap_dims(0, 1).reshape([tokens, count * width])
        },
    )
}

fn modulation() -> Case {
    let width = 44;
    case(
        "modulation and gate",
        &[values(131, width), values(1, 3 * width)],
        move |tape, x| {
            let [shift, scale, gate] = ops::split_columns(tape, &ops::convert(tape, &x[1].var, DType::F32), [width; 3]);
            let norm =
                ModulatedNorm { centred: true, epsilon: 1e-5, gain: None, scale: Some(&scale), shift: Some(&shift) };
            ops::add_gated(tape, &x[0].var, &ops::modulate(tape, &x[0].var, norm), &gate)
        },
        move |x| {
            let statistic = |index: usize| x[1].clone().narrow(1, index * width, width);
            x[0].clone() + (standardise(x[0].clone()) * (statistic(1) + 1.0) + statistic(0)) * statistic(2)
        },
    )
}

fn group_norm(kind: Activation, pixels: usize, channels: usize, groups: usize) -> Case {
    let samples = 2;
    let size = channels / groups;
    case(
        format!("group norm, {kind:?}"),
        &[values(samples * pixels, channels), input(Role::Fp32, 1, channels), input(Role::Fp32, 1, channels)],
        move |tape, x| {
            ops::GroupNorm { affine: weight(&x[1..], DType::F32), groups, epsilon: 1e-5, activation: kind }
                .forward(tape, &x[0].var, samples)
        },
        move |x| {
            let by_group = x[0]
                .clone()
                .reshape([samples, pixels, groups, size])
                .swap_dims(1, 2)
                .reshape([samples * groups, pixels * size]);
            let by_pixel = standardise(by_group)
                .reshape([samples, groups, pixels, size])
                .swap_dims(1, 2)
                .reshape([samples * pixels, channels]);
            activate(gain_and_bias(by_pixel, &x[1..]), kind)
        },
    )
}

fn activate(x: Plain, kind: Activation) -> Plain {
    match kind {
        Activation::Identity => x,
        Activation::InverseRoot => x.sqrt().recip(),
        Activation::Tanh => tanh(x),
        Activation::Sigmoid => sigmoid(x),
        Activation::Relu => relu(x),
        Activation::Silu => silu(x),
        Activation::Gelu => gelu(x),
        Activation::TanhGelu => gelu_approximate(x),
        Activation::QuickGelu => x.clone() * sigmoid(x * 1.702),
    }
}

fn activation(kind: Activation, gated: Gate) -> Case {
    let width = 44;
    case(
        format!("activation, {}{kind:?}", if gated == Gate::None { "" } else { "gated " }),
        &[Input { deviation: 3.0, ..values(37, 2 * width) }],
        move |tape, x| ops::activate_half(tape, &x[0].var, kind, gated),
        move |x| {
            let [first, second] = [0, width].map(|start| x[0].clone().narrow(1, start, width));
            match gated {
                Gate::None => activate(x[0].clone(), kind),
                Gate::First => activate(first, kind) * second,
                Gate::Second => first * activate(second, kind),
            }
        },
    )
}

fn gathered() -> Case {
    const PICKS: [usize; 5] = [6, 0, usize::MAX, 3, 2];
    case(
        "gathered rows",
        &[values(7, 12)],
        |tape, x| ops::gather_rows(tape, &x[0].var, &PICKS),
        |x| Plain::cat(PICKS.map(|row| x[0].clone().narrow(0, row % 7, 1) * f32::from(row < 7)).into(), 0),
    )
}

fn layout() -> Case {
    case(
        "share, join, pick and reshape",
        &[values(7, 12)],
        |tape, x| {
            let shared = tape.share(x[0].var.clone());
            let picked = ops::pick_rows(tape, &ops::join_columns(tape, &shared, &shared), vec![5..7, 2..3]);
            ops::reshape(tape, &picked, 8)
        },
        |x| {
            let joined = Plain::cat(vec![x[0].clone(), x[0].clone()], 1);
            Plain::cat(vec![joined.clone().narrow(0, 5, 2), joined.narrow(0, 2, 1)], 0).reshape([9, 8])
        },
    )
}
