//! The list of kernels: each with every set of compile-time arguments that `src/ops/gpu` gives it.
//!
//! To add one, call `list.add(module::function::Function::new, units, (compile-time arguments,))`.
//! A new `CubeLaunch` struct among its run-time arguments also needs a line in `placeholder.rs`.

use cubecl::ir::{ElemType, FloatKind};
use lorakiln_shaders::activation::Activation::{
    Gelu, Identity, InverseRoot, QuickGelu, Relu, Sigmoid, Silu, Tanh, TanhGelu,
};
use lorakiln_shaders::activation::Gate;
use lorakiln_shaders::matrix_cores::Shape;
use lorakiln_shaders::scheme::{Scale, Scheme, Small};
use lorakiln_shaders::update_rule::Rule;
use lorakiln_shaders::*;

use crate::variant::List;

const F32: ElemType = ElemType::Float(FloatKind::F32);
const F16: ElemType = ElemType::Float(FloatKind::F16);
const BF16: ElemType = ElemType::Float(FloatKind::BF16);
/// Whether attention is causal, and whether it has biases.
const MASKS: [(bool, bool); 3] = [(false, false), (true, false), (false, true)];

pub fn list() -> List {
    let mut list = List::default();

    list.add(adamw::adamw::Adamw::new, adamw::UNITS, ());
    list.add(adamw::adamw_8bit::Adamw8bit::new, adamw::UNITS, ());
    list.add(max_norm::max_norm::MaxNorm::new, UNITS, ());
    list.add(sum_squares::sum_squares::SumSquares::new, UNITS, ());
    for rule in [Rule::Lion, Rule::Sgd, Rule::ScheduleFree, Rule::ProdigyMeasure, Rule::ProdigyMove] {
        list.add(update_rule::update_rule::UpdateRule::new, adamw::UNITS, (rule,));
    }
    for momentum_and_confidence in [(false, false), (true, false), (true, true)] {
        list.add_with(momentum_and_confidence, factored_update::factored_update::FactoredUpdate::new, UNITS, ());
    }
    for split in [1, 32] {
        list.add(contraction::contraction::Contraction::new, UNITS, (split,));
    }
    list.add(activation::activation_backward::ActivationBackward::new, UNITS, (InverseRoot, Gate::None, F32));
    list.add(activation::activation_backward::ActivationBackward::new, UNITS, (Tanh, Gate::None, F32));
    list.add(activation::activation_backward::ActivationBackward::new, UNITS, (Sigmoid, Gate::Second, F32));
    for moments in [false, true] {
        list.add(group_norm::merge_runs::MergeRuns::new, UNITS, (moments,));
    }

    for element in [F32, F16, BF16] {
        list.add(group_norm::run_moments::RunMoments::new, UNITS, (element,));
        for centred in [false, true] {
            list.add_with(centred, layer_norm::layer_norm::LayerNorm::new, layer_norm::UNITS, (element,));
            list.add_with(
                centred,
                layer_norm::layer_norm_backward::LayerNormBackward::new,
                layer_norm::UNITS,
                (element,),
            );
        }
        // Between them these have every part of a scheme.
        for (scheme, rotation) in [
            (Scheme::plain(16), 1),
            (Scheme::plain(8), 256),
            (Scheme::in_order(64, 4, Scale::Single, Small::None), 1),
            (Scheme::in_order(32, 8, Scale::Exponent, Small::None), 1),
            (Scheme::in_order(16, 4, Scale::None, Small::Selector), 1),
            (scheme::Q2_K, 1),
            (scheme::Q3_K, 1),
            (scheme::Q5_K, 1),
            (scheme::Q6_K, 1),
        ] {
            list.add(dequantise::dequantise::Dequantise::new, UNITS, (scheme, rotation, element));
        }
        list.add(column_sums::column_sums::ColumnSums::new, UNITS, (element,));
        list.add(low_rank::low_rank_forward::LowRankForward::new, UNITS, (element,));
        list.add(low_rank::low_rank_backward::LowRankBackward::new, UNITS, (element,));
        list.add(sum_windows::sum_windows::SumWindows::new, UNITS, (element,));
        for smooth in [false, true] {
            list.add(loss::loss::Loss::new, UNITS, (smooth, element));
        }
        // An adapter's convolution, and a weight that an adapter built.
        list.add(weight_gradient::weight_gradient::WeightGradient::new, UNITS, (Sums::Wide, [F32, element, F32]));
        let summed = if element == F16 { Sums::Packed } else { Sums::Wide };
        list.add(matmul::matmul::Matmul::new, UNITS, (true, summed, [element, F32, element]));
        list.add(scale_columns::scale_columns::ScaleColumns::new, UNITS, (element,));
        list.add(gather_rows::gather_rows::GatherRows::new, UNITS, (element,));
        let kinds = [[false; 3], [true, false, false], [true, true, false], [true, false, true], [true; 3]];
        for [normalises, backward, by_halves] in kinds {
            list.add(head_norm::head_norm::HeadNorm::new, head_norm::UNITS, (normalises, backward, by_halves, element));
        }
        for out in [element, F32] {
            list.add_with(MASKS[0], attention_backward::output_dots::OutputDots::new, UNITS, ([element, out],));
        }
        for out in [F32, F16, BF16] {
            list.add(combine::combine::Combine::new, UNITS, ([element, out],));
        }
        for (kind, gated) in [
            (Relu, Gate::None),
            (Silu, Gate::None),
            (Gelu, Gate::None),
            (QuickGelu, Gate::None),
            (TanhGelu, Gate::None),
            (Gelu, Gate::Second),
            (TanhGelu, Gate::Second),
            (Identity, Gate::Second),
            (Silu, Gate::First),
        ] {
            list.add(activation::activation_forward::ActivationForward::new, UNITS, (kind, gated, element));
            list.add(activation::activation_backward::ActivationBackward::new, UNITS, (kind, gated, element));
        }
        for kind in [Identity, Silu] {
            list.add(affine_gradients::affine_gradients::AffineGradients::new, UNITS, (kind, element));
            list.add_with(kind, group_norm::group_norm::GroupNorm::new, UNITS, (element,));
            list.add_with(kind, group_norm::run_gradients::RunGradients::new, UNITS, (element,));
            list.add_with(kind, group_norm::group_norm_backward::GroupNormBackward::new, UNITS, (element,));
        }
        for constants in [
            (false, true, thin_matmul::SPLIT, [element, F32, F32]),
            (true, false, thin_matmul::SPLIT, [F32, element, F32]),
            (false, false, 1, [F32, F32, element]),
        ] {
            list.add(thin_matmul::thin_matmul::ThinMatmul::new, UNITS, constants);
        }
    }

    for (element, packed) in [(F32, false), (F16, false), (F16, true), (BF16, false)] {
        let summed = if packed { Sums::Packed } else { Sums::Wide };
        let tiling = attention::tiling(element.size(), summed);
        // Scaled operands give an fp32 result.
        for (masks, out) in MASKS.into_iter().zip([element, F32, F32]) {
            let types = [element, if element == F16 { out } else { element }];
            list.add_with(masks, attention::attention::Attention::new, tiling.units(), (tiling, types));
            for for_keys in [false, true] {
                let new = attention_backward::attention_backward::AttentionBackward::new;
                list.add_with(masks, new, tiling.units(), (for_keys, tiling, types));
            }
        }
        let types = [element, element, if packed { element } else { F32 }];
        list.add(weight_gradient::weight_gradient::WeightGradient::new, UNITS, (summed, types));
        // An fp32 run keeps its frozen weights in the type of their file.
        for &weight in if element == F32 { &[F32, F16, BF16] } else { std::slice::from_ref(&element) } {
            for transposed in [false, true] {
                list.add(matmul::matmul::Matmul::new, UNITS, (transposed, summed, [element, weight, element]));
            }
        }
    }
    list.add(matmul::matmul::Matmul::new, UNITS, (true, Sums::Packed, [F16, F16, F32]));
    list.add(scaled::scale_rows::ScaleRows::new, UNITS, (F16,));
    list.add(scaled::scale_heads::ScaleHeads::new, UNITS, (F16,));
    list.add(scaled::share_scale::ShareScale::new, UNITS, (F16,));
    add_matrix_core_kernels(&mut list);
    list
}

/// In their default tiles, at the shape that NVIDIA and AMD share.
fn add_matrix_core_kernels(list: &mut List) {
    use matrix_cores::{attention, attention_backward, matmul, weight_gradient};
    let shape = Shape { m: 16, n: 16, k: 16, subgroup: 32 };
    let tiling = matmul::Tiling { shape, subgroups: [2, 2], fragments: [4, 4] };
    for (transposed, types) in [(true, [F16; 3]), (false, [F16, F16, F32]), (true, [F16, F32, F32]), (false, [BF16; 3])]
    {
        list.add(matmul::cores_matmul::CoresMatmul::new, tiling.units(), (transposed, tiling, types));
    }
    for element in [F16, BF16] {
        list.add(weight_gradient::cores_weight_gradient::CoresWeightGradient::new, tiling.units(), (tiling, element));
    }
    for (masks, width, types) in [(MASKS[0], 128, [F16, F32]), (MASKS[1], 64, [F16; 2]), (MASKS[2], 48, [BF16; 2])] {
        let tiling = attention::Tiling { shape, width, subgroups: 4, others: 32 };
        list.add_with(masks, attention::cores_attention::CoresAttention::new, tiling.units(), (tiling, types));
        let new = attention_backward::cores_attention_backward::CoresAttentionBackward::new;
        list.add_with(masks, new, tiling.backward_units(), (tiling, types));
    }
}
