//! [`Fp6Experts`] and its slots.

use super::experts::{self, Sizes};
use super::{Activation, GateLayout, fp6_gemm, rules};
use crate::backend::Problem;
use crate::compose::experts::forward as program;
use crate::{Result, op};

/// [`Experts`](super::Experts) with FP6 weights, which [`Fp6GroupedGemm`](super::Fp6GroupedGemm) multiplies.
///
/// `E` follows from the weights' shapes. For gradients, give [`ExpertsBackward`](super::ExpertsBackward) the results of
/// [`Fp6Dequantize`](super::Fp6Dequantize).
#[op("fp6_experts", program, check)]
pub struct Fp6Experts {
    experts: slots![x, top_k_index, top_k_weights],
    /// The first layers one below another, packed as `[E·2I, H]`, or `[E·I, H]` with no gate.
    #[slot(packed)]
    gate_up_proj: Input,
    /// The second layers, packed as `[E·H, I]`.
    #[slot(packed)]
    down_proj: Input,
    experts: slots![y],
    /// A scale for each row of `gate_up_proj`, in f32. Unset if, and only if, that holds block scales.
    gate_up_scales: Option<Input>,
    /// The same for `down_proj`.
    down_scales: Option<Input>,
    /// The first layers' biases, `[E, 2I]` or `[E, I]` of T.
    #[slot(dtype_of(x))]
    gate_up_bias: Option<Input>,
    /// The second layers' biases, `[E, H]` of T.
    #[slot(dtype_of(x))]
    down_bias: Option<Input>,
    /// As in [`Experts`](super::Experts::hidden).
    #[slot(dtype_of(x))]
    hidden: Option<Output>,
    experts: slots![gate, activation, limit, alpha, up_offset, clamp_activation],
}

fn check(p: &Problem) -> Result<()> {
    experts::check_gate(p)?;
    let (Sizes { experts, outputs, inner }, [_, width]) = (Sizes::of(p), rules::dims(p, X)?);
    let [tokens, each] = rules::dims(p, TOP_K_INDEX)?;
    let shapes: [(_, &[usize]); 5] = [
        (DOWN_PROJ, &[experts * width, inner]),
        (GATE_UP_PROJ, &[experts.saturating_mul(outputs), width]),
        (GATE_UP_BIAS, &[experts, outputs]),
        (DOWN_BIAS, &[experts, width]),
        (HIDDEN, &[tokens, each, outputs]),
    ];
    for (slot, shape) in shapes {
        let why = format_args!("for {experts} experts of width {inner} and the {width} columns of {X}");
        rules::shape(p, slot, shape, why)?;
    }
    fp6_gemm::check_scales(p, GATE_UP_SCALES, GATE_UP_PROJ)?;
    fp6_gemm::check_scales(p, DOWN_SCALES, DOWN_PROJ)
}
