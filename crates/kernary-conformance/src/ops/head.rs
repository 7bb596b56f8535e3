//! What the oracles of the output layers share: the products on either side of the logits.

use kernary_core::DType::F32;
use kernary_core::Fault;
use kernary_core::backend::Slot;
use kernary_core::ops::families::Head;
use kernary_core::ops::linear_cross_entropy;

use super::kept_rows::{bad_label, fitting};
use crate::approx::{Approx, dot, repeated_sum, rounding_error};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, transposed};

/// Enough scratch for a row of a layer that holds the logits' gradient, and a teacher's logits, beside its own.
pub(super) fn row_bytes(case: &Case) -> usize {
    let slots = Head::of(case.op);
    let layers =
        [slots.weight, slots.weight, slots.teacher_weight].into_iter().filter_map(|slot| case.specs_in(slot));
    layers
        .map(|specs| specs[0].layout)
        .map(|it| (it.shape()[0].next_multiple_of(64) + 2 * it.shape()[1]) * it.dtype().size())
        .sum()
}

/// The labels that the loss sees, which `max_kept_rows` spoils if it is too low.
pub(super) fn effective_labels(args: &Args<'_>, given: &[i64]) -> (Vec<i64>, Option<Fault>) {
    let slots = Head::of(args.case.op);
    let (ignore_index, bound) = (args.integer(slots.ignore_index), args.integer(slots.max_kept_rows));
    let (kept, fault) = fitting(given, ignore_index, bound.try_into().unwrap_or(usize::MAX));
    let mut labels = vec![ignore_index; given.len()];
    kept.into_iter().for_each(|row| labels[row] = fault.map_or(given[row], |_| bad_label(ignore_index)));
    (labels, fault)
}

/// How often a 16-bit `dweight` may be rounded before the last time: once a chunk, with half of the budget
/// going to logits. That is limited if there is room to sum it in f32.
fn early_roundings(args: &Args<'_>) -> f64 {
    const MOST_CHUNKS: usize = 6;
    const LEAST_DEFAULT_BUDGET: usize = 32 << 20;
    let slots = Head::of(args.case.op);
    let (rows, (classes, hidden)) =
        (args.rows(slots.x).0 * args.repeats(slots.x, 0), args.rows(slots.weight));
    let (budget, has_room) = match args.integer(slots.scratch_budget) as usize {
        0 => (LEAST_DEFAULT_BUDGET, true),
        budget => (budget, budget >= 3 * classes * hidden * F32.size()),
    };
    let per_row = if *args.case.op == linear_cross_entropy::OP {
        (classes + hidden) * args.dtype(slots.x).size()
    } else {
        row_bytes(args.case)
    };
    let chunks = rows.div_ceil((budget / 2 / per_row.max(1)).max(1));
    (if has_room { chunks.min(MOST_CHUNKS) } else { chunks }).saturating_sub(1) as f64
}

/// `gᵀ · inputs` in `slot`, for `inputs` of `width` columns.
fn parameter_gradient(
    args: &Args<'_>,
    slot: Slot,
    g: &[Approx],
    inputs: &[f64],
    width: usize,
) -> Vec<Approx> {
    if !args.has(slot) {
        return Vec::new();
    }
    let slots = Head::of(args.case.op);
    let (rows, classes, repeats) =
        (args.rows(slots.x).0, args.rows(slots.weight).0, args.repeats(slots.x, 0));
    let (g, inputs) = (transposed(g, rows, classes), transposed(inputs, rows, width));
    let held = if args.flag(slots.accumulate) { args.values(slot) } else { vec![0.0; classes * width] };
    let (dtype, roundings) =
        (args.dtype(slot), if slot == slots.dweight { early_roundings(args) } else { 0.0 });
    let [sums] = by_row(classes, |class| {
        let element = |column: usize| {
            let (g, inputs) = (&g[class * rows..][..rows], &inputs[column * rows..][..rows]);
            let (held, mut running, mut peak) = (held[class * width + column], 0.0, 0.0);
            for (g, input) in g.iter().zip(inputs) {
                running += g.value * input * repeats as f64;
                peak = f64::max(peak, running.abs());
            }
            let total = repeated_sum([dot(g, inputs)], repeats) + held;
            total.widened(roundings * rounding_error(peak + held.abs() + total.error, dtype))
        };
        [(0..width).map(element).collect()]
    });
    sums
}

pub(super) fn logits(args: &Args<'_>, [x, weight, bias]: [Slot; 3]) -> Vec<Approx> {
    let ((rows, hidden), (classes, _), dtype) = (args.rows(x), args.rows(weight), args.dtype(x));
    let (x, weight, bias) = (args.values(x), args.values(weight), args.values_or(bias, 0.0, classes));
    let [logits] = by_row(rows, |row| {
        let product = |class: usize| dot(&x[row * hidden..][..hidden], &weight[class * hidden..][..hidden]);
        [(0..classes).map(|class| (product(class) + bias[class]).rounded(dtype)).collect()]
    });
    logits
}

/// The layer's gradients from `g`, that of its logits, within any budget.
pub(super) fn gradients(args: &Args<'_>, g: &[Approx]) -> Expected {
    let &Head { x, weight, dx, dweight, dbias, scratch_budget, .. } = Head::of(args.case.op);
    let ((rows, hidden), (classes, _)) = (args.rows(x), args.rows(weight));
    let columns = transposed(&args.values(weight), classes, hidden);
    let [of_x] = by_row(if args.has(dx) { rows } else { 0 }, |row| {
        [(0..hidden)
            .map(|j| dot(&g[row * classes..][..classes], &columns[j * classes..][..classes]) * 1.0)
            .collect()]
    });
    let mut expected = (Expected::default().near(dx, of_x))
        .near(dweight, parameter_gradient(args, dweight, g, &args.values(x), hidden))
        .near(dbias, parameter_gradient(args, dbias, g, &vec![1.0; rows], 1));
    expected.scratch_budget = Some(args.integer(scratch_budget) as usize).filter(|&budget| budget > 0);
    expected
}
