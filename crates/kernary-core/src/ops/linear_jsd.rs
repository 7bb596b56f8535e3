//! [`LinearJsd`] and its slots.

use crate::compose::linear_jsd::program;
use crate::op;

/// The output layers of a student and a teacher fused with their [`Jsd`](super::Jsd), which holds the logits of only some
/// rows at a time.
///
/// Each distribution is made as in [`LinearLogProbs`](super::LinearLogProbs), with its own scale and cap and the one
/// temperature. A `beta` of 0 gives `KL(teacher‖student)`, and 1 gives `KL(student‖teacher)`. Only the student has
/// gradients: those of `Σ dloss · loss`, by way of the logits' gradient in T. An ignored row gets 0.
#[op("linear_jsd", program)]
pub struct LinearJsd {
    linear_log_probs: slots![x, weight],
    /// The teacher's hidden states, `[.., G]` of any float dtype.
    #[slot(floats, shape(Leading(x), Last(teacher_x)), because("with a row for each of `x`"))]
    teacher_x: Input,
    /// The teacher's output layer, `[V, G]` of the same.
    #[slot(
        dtype_of(teacher_x),
        shape(Axis(weight, 0), Last(teacher_x)),
        because("a row like those of `teacher_x` for each class")
    )]
    teacher_weight: Input,
    /// The divergence of each row, in f32.
    #[slot(per_row(x))]
    loss: Output,
    /// A bias for each class, `[V]` of T.
    #[slot(dtype_of(x), shape(Axis(weight, 0)), because("one value for each row of `weight`"))]
    bias: Option<Input>,
    /// The teacher's bias, `[V]` of its dtype.
    #[slot(dtype_of(teacher_x), shape(Axis(weight, 0)), because("one value for each row of `weight`"))]
    teacher_bias: Option<Input>,
    /// Marks rows to leave out with `ignore_index`: `[..]` of i32 or i64. Other values are not looked at.
    #[slot(labels(x))]
    labels: Option<Input>,
    /// Receives the student's entropy, like `loss`.
    #[slot(per_row(x))]
    entropy: Option<Output>,
    /// The gradient of the loss, like it. Absent means ones.
    #[slot(per_row(x), needs(dx, dweight, dbias))]
    dloss: Option<Input>,
    /// Receives the gradient of `x`, in T or f32.
    #[slot(like(x), dtypes(F32))]
    dx: Option<Output>,
    /// Receives the gradient of `weight`, in T or f32.
    #[slot(like(weight), dtypes(F32))]
    dweight: Option<Output>,
    /// Receives the gradient of `bias`, in T or f32.
    #[slot(like(bias), dtypes(F32), needs(bias))]
    dbias: Option<Output>,
    /// The teacher's share of the mixture; 0.5 by default.
    #[slot(default(0.5, Fraction))]
    beta: f64,
    /// The teacher's `logit_scale`.
    #[slot(default(1.0, Positive))]
    teacher_logit_scale: f64,
    /// The teacher's `softcap`.
    #[slot(default(f64::INFINITY, Limit))]
    teacher_softcap: f64,
    /// The label of rows to leave out; −100 by default.
    #[slot(default(-100), needs(labels))]
    ignore_index: i64,
    linear_log_probs: slots![logit_scale, softcap, temperature, scratch_budget],
    /// As [that of linear cross-entropy](super::linear_cross_entropy::MAX_KEPT_ROWS).
    #[slot(default(-1), at_least(-1), needs(labels))]
    max_kept_rows: i64,
}
