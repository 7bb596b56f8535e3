use kernary_core::DType::{self, I32, I64};
use kernary_core::ops::expert_routing::*;
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use crate::Tier::Full;
use crate::array::Array;
use crate::case::Case;
use crate::oracle::{Args, Expected, Want};
use crate::spec::{Spec, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

/// The choice in each place, and the fault of the first bad one.
pub(super) fn sorted(index: &[i64], experts: usize) -> (Vec<usize>, Option<Fault>) {
    let is_bad = |choice: usize| !(0..=experts as i64).contains(&index[choice]);
    let mut choices = Vec::from_iter(0..index.len());
    let fault = choices
        .iter()
        .find(|&&choice| is_bad(choice))
        .map(|&at| Fault::new(FaultKind::Expert, at as u64, index[at], experts as i64 + 1));
    choices.sort_by_key(|&choice| if is_bad(choice) { i64::MAX } else { index[choice] });
    (choices, fault)
}

fn oracle(args: &Args<'_>) -> Expected {
    let (index, experts, each) =
        (args.integers(TOP_K_INDEX), args.array(ENDS).len(), args.rows(TOP_K_INDEX).1);
    let ((choices, fault), mut places) = (sorted(&index, experts), vec![0; index.len()]);
    choices.iter().enumerate().for_each(|(place, &choice)| places[choice] = place);
    let ends = (0..experts as i64)
        .map(|expert| choices.partition_point(|&choice| (0..=expert).contains(&index[choice])))
        .collect();
    let tokens = choices.iter().map(|choice| choice / each).collect();
    let lists = [(ENDS, ends), (TOKENS, tokens), (CHOICES, choices), (PLACES, places)];
    lists.into_iter().fold(Expected::default().faults(fault), |expected, (slot, list)| {
        expected.want(
            slot,
            Want::Bits(Array::of(I32, &args.array(slot).shape, list.into_iter().map(|it| it as f64))),
        )
    })
}

/// Some choices are of an expert on another device.
pub(crate) fn case(dtype: DType, shape: [usize; 2], experts: usize) -> Case {
    (Case::new(&OP).tensor(TOP_K_INDEX, tensor(dtype, &shape).uniform(0.0, experts as f64 + 1.0)))
        .tensor(ENDS, tensor(I32, &[experts]))
        .tensor(CHOICES, tensor(I32, &[shape[0] * shape[1]]))
        .tensor(TOKENS, tensor(I32, &[shape[0] * shape[1]]))
        .tensor(PLACES, tensor(I32, &shape))
}

fn cases() -> Vec<Case> {
    let bad = |index: Spec| index.with([700], (1u64 << 32) as f64).with([701, 1030], -1.0).with([900], 9.0);
    vec![
        case(I32, [275, 3], 7),
        case(I64, [130, 8], 8).map(TOP_K_INDEX, bad).named("pitfall-bad-expert"),
        case(I64, [1, 4], 1100),
        case(I64, [0, 4], 3).named("pitfall-empty"),
        case(I32, [3, 2], 0).named("pitfall-empty"),
        case(I64, [600, 1], 4).map(TOP_K_INDEX, |index| index.values(&[2.0])).named("one-expert").tier(Full),
        case(I64, [8, 2], 4).map(TOP_K_INDEX, |index| index.strides(&[4, 1])).may_refuse(),
        case(I64, [8192, 8], 128).tier(Full),
    ]
}
