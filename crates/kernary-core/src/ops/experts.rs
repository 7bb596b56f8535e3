//! [`Experts`] and its slots.

use super::{Activation, families, rules};
use crate::backend::Problem;
use crate::compose::experts::forward as program;
use crate::{Result, op};

/// A mixture of experts, each an MLP with a [`GatedActivation`](super::GatedActivation), whose options it takes.
///
/// ```text
/// h    = gate_up_proj[e] · x[t] + gate_up_bias[e]          for e = top_k_index[t, k]
/// y[t] = Σₖ top_k_weights[t, k] · (down_proj[e] · gated_activation(h) + down_bias[e])
/// ```
///
/// `h`, its activation and each expert's result are rounded to T. The host learns nothing of the choices. One that equals `E`
/// stands for an expert on another device, and adds nothing. Any other outside `0..E` adds nothing and is a
/// [`Fault`](crate::Fault).
#[op("experts", program, check)]
pub struct Experts {
    /// The tokens, `[tokens, H]` of T.
    #[slot(floats, rank(2))]
    x: Input,
    /// The experts that each token chose, `[tokens, K]` of i32 or i64.
    #[slot(
        dtypes(I32, I64),
        rank(2),
        shape(Leading(x), Last(top_k_index)),
        because("a row for each of `x`")
    )]
    top_k_index: Input,
    /// The weight of each choice, `[tokens, K]` of f32.
    #[slot(dtypes(F32), shape(All(top_k_index)))]
    top_k_weights: Input,
    /// The first layers, `[E, 2I, H]` of T, or `[E, I, H]` with no gate. It may be a transposed view.
    #[slot(
        dtype_of(x),
        rank(3),
        shape(Leading(gate_up_proj), Last(x)),
        because("with rows as long as those of `x`")
    )]
    gate_up_proj: Input,
    /// The second layers, `[E, H, I]` of T. It may be a transposed view.
    #[slot(dtype_of(x), rank(3))]
    down_proj: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
    /// The first layers' biases, `[E, 2I]` or `[E, I]` of T.
    #[slot(dtype_of(x), shape(Leading(gate_up_proj)))]
    gate_up_bias: Option<Input>,
    /// The second layers' biases, `[E, H]` of T.
    #[slot(dtype_of(x), shape(Leading(down_proj)))]
    down_bias: Option<Input>,
    /// Receives each `h` for the backward pass, in the order of [`ExpertRouting`](super::ExpertRouting) and with the gate's
    /// half first: `[tokens, K, 2I]` or `[tokens, K, I]` of T.
    #[slot(
        dtype_of(x),
        shape(All(top_k_index), Axis(gate_up_proj, 1)),
        because("the first layer's outputs for each choice")
    )]
    hidden: Option<Output>,
    /// Which of a first layer's outputs are the gate; [`GateLayout::Halves`] by default.
    gate: GateLayout,
    gated_activation: slots![activation, limit, alpha],
    /// Added to what the activation multiplies: 0 by default, 1 for gpt-oss.
    #[slot(default(0.0, Finite))]
    up_offset: f64,
    /// Bounds the activation by `limit`, and not its input.
    #[slot(needs(limit))]
    clamp_activation: bool,
}

choices! {
    /// Where the gate lies among the outputs of an expert's first layer.
    pub enum GateLayout {
        /// In the first half.
        Halves = "halves",
        /// At the even positions, as in gpt-oss.
        Interleaved = "interleaved",
        /// Everywhere: the activation multiplies nothing.
        None = "none",
    }
}

/// What the weights' shapes say.
pub(crate) struct Sizes {
    pub experts: usize,
    /// The width of a first layer's outputs.
    pub outputs: usize,
    /// That of an expert's activations.
    pub inner: usize,
}

impl Sizes {
    pub(crate) fn of(p: &Problem) -> Self {
        let slots = families::Experts::of(p.op());
        let [x, first, second] = [slots.x, slots.gate_up_proj, slots.down_proj].map(|slot| p.layout(slot));
        let halves = if GateLayout::of(p, slots.gate) == GateLayout::None { 1 } else { 2 };
        if let &[experts, outputs, _] = first.shape() {
            return Self { experts, outputs, inner: outputs / halves };
        }
        // A packed weight has no dimension for the experts.
        let (inner, outputs) = (second.shape()[1], second.shape()[1].saturating_mul(halves));
        let experts = second.shape()[0].checked_div(x.shape()[1]).or(first.shape()[0].checked_div(outputs));
        Self { experts: experts.unwrap_or(0), outputs, inner }
    }
}

pub(super) fn check_gate(p: &Problem) -> Result<()> {
    let &families::Experts { gate, up_offset, .. } = families::Experts::of(p.op());
    if GateLayout::of(p, gate) == GateLayout::None && p.has(up_offset) {
        return Err(p.invalid(format!("{up_offset} is set, but needs a {gate} other than none")));
    }
    Ok(())
}

pub(super) fn check(p: &Problem) -> Result<()> {
    let &families::Experts { gate_up_proj, down_proj, gate, .. } = families::Experts::of(p.op());
    let ([.., hidden], Sizes { experts, outputs, inner }) =
        (rules::dims::<3>(p, gate_up_proj)?, Sizes::of(p));
    if GateLayout::of(p, gate) != GateLayout::None && outputs % 2 == 1 {
        let found = format!("{gate_up_proj} has {outputs} outputs for each expert");
        return Err(p.invalid(format!("{found}, but with a {gate} must have an even number")));
    }
    check_gate(p)?;
    rules::shape(p, down_proj, &[experts, hidden, inner], format_args!("to follow {gate_up_proj}"))
}
