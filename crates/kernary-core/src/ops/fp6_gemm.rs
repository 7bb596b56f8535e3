//! [`Fp6Gemm`] and its slots.

use super::{ActivationFormat, ScaleRule, fp6_pack, mx_rounding, rules};
use crate::backend::{Problem, Slot};
use crate::{Call, DType, Input, Output, Program, Refusal, Result, op};

/// A linear layer with FP6 weights: `y = (x · weightᵀ) · scales + bias`, for any `N` and `K`.
///
/// Codes are decoded exactly, products are summed in f32, and the result is rounded once. A weight that
/// was packed with block scales takes no `scales`: each block's products are multiplied by its own.
#[op("fp6_gemm", check, program, no_new)]
pub struct Fp6Gemm {
    /// The activations, `[.., K]` of T.
    #[slot(rows, shape(Leading(x), Last(weight)), because("with rows as long as those of `weight`"))]
    x: Input,
    /// The result of [`Fp6Pack`](super::Fp6Pack) on this device, `[N, K]`.
    #[slot(packed)]
    weight: Input,
    /// A scale for each output channel, `[N]` of f32. Unset if, and only if, `weight` holds block scales.
    #[slot(no_method)]
    scales: Option<Input>,
    /// The result, `[.., N]` of T.
    #[slot(
        dtype_of(x),
        shape(Leading(x), Axis(weight, 0)),
        because("a value for each row of `x` and each of `weight`")
    )]
    y: Output,
    /// A bias for each output channel, `[N]` of T or f32.
    #[slot(per_column(y))]
    bias: Option<Input>,
    /// Lets the kernel round `x` to 8 bits, where that is faster. The weight stays exact.
    ///
    /// FP8 tensor cores take E4M3, over the least power of two at which each row fits, and keep about 14 bits of a
    /// running sum. The CPU takes integers up to ±127, over a scale for each 32 values. Either gives NaN for a row that
    /// is not finite.
    round_activations: bool,
    /// Rounds `x` to this OCP MX format first, on every device, as a model with quantized activations needs.
    ///
    /// Each 32 values of a row get a scale, and go to the nearest element: ties to even, and larger ones saturate. They
    /// are multiplied as values of T. A block that is not finite becomes NaN.
    activation_format: ActivationFormat,
    /// How those scales are chosen; [`ScaleRule::Even`] by default.
    #[slot(needs(activation_format))]
    activation_scale_rule: ScaleRule,
}

impl<'a> Fp6Gemm<'a> {
    /// Writes the product to `y`.
    pub fn new(
        x: impl Into<Input<'a>>,
        weight: impl Into<Input<'a>>,
        scales: impl Into<Input<'a>>,
        y: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(WEIGHT, weight).input(SCALES, scales).output(Y, y))
    }

    /// The same for a weight that holds [`block_scales`](super::Fp6Pack::block_scales).
    pub fn block_scaled(
        x: impl Into<Input<'a>>,
        weight: impl Into<Input<'a>>,
        y: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(WEIGHT, weight).output(Y, y))
    }
}

fn check(p: &Problem) -> Result<()> {
    check_scales(p, SCALES, WEIGHT)
}

/// Backends have only the product, so rounding to MX is a step before it.
fn program(p: &mut Program<'_>) -> Result<()> {
    if !p.problem().has(ACTIVATION_FORMAT) {
        return Err(Refusal::no_gain(format!("is for calls with {ACTIVATION_FORMAT}")).into());
    }
    let ([x, weight, y], problem) = (p.tensors([X, WEIGHT, Y])?, p.problem());
    let format = ActivationFormat::of(problem, ACTIVATION_FORMAT);
    let x = mx_rounding::round(p, x, format, ScaleRule::of(problem, ACTIVATION_SCALE_RULE))?;
    let product = p.step(Fp6Gemm::block_scaled(x, weight, y));
    product.pass(SCALES, SCALES).pass(BIAS, BIAS).pass(ROUND_ACTIVATIONS, ROUND_ACTIVATIONS);
    Ok(())
}

/// A packed `weight` has block scales of its own, or comes with `scales`.
pub(super) fn check_scales(p: &Problem, scales: Slot, weight: Slot) -> Result<()> {
    let message = match (fp6_pack::has_block_scales(p.layout(weight)), p.has(scales)) {
        (true, true) => format!("{scales} is set, but {weight} holds block scales and takes no others"),
        (false, false) => format!("{scales} is missing, but is needed, since {weight} holds no block scales"),
        (false, true) if p.dtype(scales) == Some(DType::U8) => format!(
            "{scales} is u8, but must be f32; block scales go to `fp6_pack`, which stores them in {weight}"
        ),
        _ => {
            rules::dtype(p, scales, &[DType::F32])?;
            return rules::shape(
                p,
                scales,
                &p.layout(weight).shape()[..1],
                "one value for each row of the weight",
            );
        }
    };
    Err(p.invalid(message))
}
