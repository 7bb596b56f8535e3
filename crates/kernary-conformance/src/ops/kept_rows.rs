use kernary_core::DType::{self, I32, I64};
use kernary_core::ops::kept_rows::*;
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use crate::Tier::Full;
use crate::array::Array;
use crate::case::Case;
use crate::oracle::{Args, Expected, Want};
use crate::spec::tensor;

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

/// The rows that get one of `places`, and the fault if some get none.
pub(super) fn fitting(labels: &[i64], ignore_index: i64, places: usize) -> (Vec<usize>, Option<Fault>) {
    let mut kept: Vec<_> = (0..labels.len()).filter(|&row| labels[row] != ignore_index).collect();
    let fault =
        (kept.len() > places).then(|| Fault::new(FaultKind::KeptRows, 0, kept.len() as i64, places as i64));
    kept.truncate(places);
    (kept, fault)
}

/// The label that marks an overflow.
pub(super) fn bad_label(ignore_index: i64) -> i64 {
    if ignore_index == -1 { -2 } else { -1 }
}

fn oracle(args: &Args<'_>) -> Expected {
    let (labels, ignore_index, count) =
        (args.integers(LABELS), args.integer(IGNORE_INDEX), args.array(ROWS).len());
    let (kept, fault) = fitting(&labels, ignore_index, count);
    let rows = (0..count).map(|place| kept.get(place).or(kept.first()).map_or(0.0, |&row| row as f64));
    let places = (0..labels.len()).map(|row| kept.binary_search(&row).unwrap_or(count) as f64);
    let label = |place: usize| match fault {
        Some(_) => bad_label(ignore_index),
        None => kept.get(place).map_or(ignore_index, |&row| labels[row]),
    };
    let bytes = (0..count).map(label).flat_map(i64::to_ne_bytes).collect();
    Expected::default()
        .want(ROWS, Want::Bits(Array::of(I32, &[count], rows)))
        .want(KEPT_LABELS, Want::Bits(Array { dtype: I64, shape: vec![count], bytes }))
        .want(PLACES, Want::Bits(Array::of(I32, &args.array(LABELS).shape, places)))
        .faults(fault)
}

/// Labels of 0, 1 and 2, of which the first is ignored.
fn case(dtype: DType, shape: &[usize], places: usize) -> Case {
    Case::new(&OP)
        .tensor(LABELS, tensor(dtype, shape).uniform(0.0, 3.0))
        .tensor(ROWS, tensor(I32, &[places]))
        .tensor(KEPT_LABELS, tensor(I64, &[places]))
        .tensor(PLACES, tensor(I32, shape))
        .integer(IGNORE_INDEX, 0)
}

fn cases() -> Vec<Case> {
    let labelled = |labels: &[f64], places| {
        case(I64, &[labels.len()], places).map(LABELS, |spec| spec.values(labels)).integer(IGNORE_INDEX, -100)
    };
    let some = [-100.0, 5.0, -100.0, -1.0, (1u64 << 32) as f64 - 100.0];
    vec![
        case(I32, &[3, 275], 700),
        case(I64, &[4099], 4099).map(LABELS, |labels| labels.offset(1)),
        labelled(&some, 3).named("exact-bound"),
        labelled(&some, 9).named("more-places-than-rows"),
        labelled(&some, 2).named("low-bound"),
        labelled(&some, 0).named("low-bound"),
        labelled(&some, 2).integer(IGNORE_INDEX, -1).named("low-bound"),
        labelled(&[-100.0; 4], 2).named("pitfall-all-ignored"),
        labelled(&[-100.0; 4], 0).named("pitfall-all-ignored"),
        case(I64, &[0], 0).named("pitfall-empty"),
        case(I32, &[2, 0], 3).named("pitfall-empty"),
        case(I64, &[], 1),
        case(I64, &[8], 8).map(LABELS, |labels| labels.strides(&[2])).may_refuse(),
        case(I64, &[5000], 300)
            .map(LABELS, |labels| labels.with(0..4700, 0.0))
            .named("late-first-row")
            .tier(Full),
        case(I64, &[300_001], 210_000).tier(Full),
        case(I32, &[300_001], 70_000).named("low-bound").tier(Full),
    ]
}
