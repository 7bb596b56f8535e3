use kernary_core::DType::{self, Bf16, F16, F32};
use kernary_core::ops::grad_norm::*;

use super::OpSuite;
use super::shapes::{HUGE_TENSOR, for_floats, pick, tensor_lists};
use crate::Tier::Huge;
use crate::approx::{exact, repeated_sum, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, Want};
use crate::spec::{Spec, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let squares = args.list(GRADS).iter().enumerate().map(|(index, grad)| {
        repeated_sum(grad.values().into_iter().map(|g| exact(g) * g), args.repeats(GRADS, index))
    });
    let norm = sum(squares).sqrt();
    Expected::default()
        .want(NORM, if norm.value.is_finite() { Want::Near(vec![norm]) } else { Want::NonFinite })
}

fn case(grads: impl IntoIterator<Item = Spec>) -> Case {
    Case::new(&OP).list(GRADS, grads).tensor(NORM, tensor(F32, &[]))
}

fn cases() -> Vec<Case> {
    let lists = tensor_lists();
    let sized = for_floats(&lists).map(|(turn, dtype, (tier, lens))| {
        // The last element is as large as all the others together, so that losing it shows.
        let grad = |(index, &len): (usize, &usize)| {
            let dtype = if turn % 2 == 1 && index > 0 { pick(index, DType::FLOATS) } else { dtype };
            tensor(dtype, &[len]).offset(index * turn % 3).with(len.checked_sub(1), (len as f64).sqrt())
        };
        case(lens.iter().enumerate().map(grad)).tier(*tier)
    });
    let with = |dtype, value| case([tensor(F32, &[33]), tensor(dtype, &[275]).with([274], value)]);
    let special = [
        case([]).named("pitfall-empty"),
        case([tensor(F32, &[0, 3])]).named("pitfall-empty"),
        case([tensor(F32, &[]), tensor(Bf16, &[3, 4, 5])]),
        with(F16, f64::INFINITY).named("non-finite"),
        with(Bf16, f64::NAN).named("non-finite"),
        case([tensor(F16, &[275]).values(&[65504.0])]).named("squares-overflow-f16"),
        case([tensor(F16, &[275]).normal(0.0, 1e-6)]).named("subnormal-f16"),
        case([tensor(F32, &[4, 8]).transposed()]).may_refuse(),
        case([tensor(F32, &[4, 8]).strides(&[9, 1])]).may_refuse(),
        case([tensor(Bf16, &[HUGE_TENSOR.0]).tiled(HUGE_TENSOR.1)]).named("pitfall-32-bit-offset").tier(Huge),
    ];
    sized.chain(special).collect()
}
