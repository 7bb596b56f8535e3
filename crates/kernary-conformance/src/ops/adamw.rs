use kernary_core::DType::{self, Bf16, F16, F32};
use kernary_core::ops::adamw::*;
use rayon::prelude::*;

use super::OpSuite;
use super::optimizer::{
    Step, bf16_cases, case, edge_cases, first_step, frontend_cases, quotient, synced_params, with_copies,
};
use super::shapes::{pick, single, sweep, tensor_lists};
use crate::Tier::Full;
use crate::approx::{Approx, exact};
use crate::array::Array;
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::tensor;

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let begin = |tensor| Step::begin(args, Approx::constant(CLIP_EPS), tensor);
    let Some(step) = begin(None) else { return Expected::default() };
    let (eps, remainder) = (args.scalar(EPS), exact(1.0) - step.lr * args.scalar(WEIGHT_DECAY));
    let sign = if args.flag(MAXIMIZE) { -1.0 } else { 1.0 };
    let mut expected = Expected::default().near(STEP, vec![exact(step.t)]);
    for index in 0..args.list(PARAMS).len() {
        let (step, p) = (begin(Some(index)).expect("it is not skipped"), synced_params(args, index));
        expected = expected.near(TENSOR_STEPS, vec![exact(step.t)]);
        let [grad, m, v] = [GRADS, M, V].map(|slot| args.list(slot)[index].values());
        let (max_v, stored) = (args.list(MAX_V).get(index).map(Array::values), step.storing(args, index));
        let advance = |at: usize| {
            let (m, v) = step.moments(sign * grad[at], m[at], v[at]);
            let peak = max_v.as_ref().map_or(v, |max_v| v.clamp(max_v[at], f64::INFINITY));
            let update = quotient(m / step.c1, (peak / step.c2).sqrt() + eps);
            [remainder * p[at] - step.lr * update, m, v, peak]
        };
        let states: Vec<_> = (0..p.len()).into_par_iter().with_min_len(1024).map(advance).collect();
        for (slot, lane) in [(PARAMS, 0), (COPIES, 0), (SYNCED_COPIES, 0), (M, 1), (V, 2), (MAX_V, 3)] {
            let values = states.iter().enumerate().map(|(at, state)| stored(state[lane], at, lane));
            expected = expected.near(slot, values.collect());
        }
    }
    expected
}

/// About half of the maxima are above `v`.
fn amsgrad(case: Case) -> Case {
    let like_v = case.specs_in(V).unwrap_or_default().to_vec();
    case.list(MAX_V, like_v)
}

fn with_options(case: Case, turn: usize) -> Case {
    match turn % 5 {
        0 => case,
        1 => amsgrad(case).flag(MAXIMIZE).scalar(WEIGHT_DECAY, 0.3),
        2 => {
            let case = single(single(single(case, GRAD_NORM, 70.0), LR_FACTOR, 0.5), LOSS_SCALE_FACTOR, 2.0);
            case.scalar(MAX_GRAD_NORM, 1.5).scalar(LOSS_SCALE, 8.0).scalar(EPS, 0.01)
        }
        3 => case.scalar(BETA1, 0.55).scalar(BETA2, 0.95).scalar(WEIGHT_DECAY, 0.0).scalar(LOSS_SCALE, 3.0),
        _ => single(amsgrad(case), GRAD_NORM, 0.5).scalar(MAX_GRAD_NORM, 1.0).flag(SKIP_NON_FINITE),
    }
}

fn cases() -> Vec<Case> {
    let lists = tensor_lists();
    let sized = sweep(&lists).map(|(turn, dtype, tier, lens)| {
        let grads = |index| if turn % 2 == 1 && index > 0 { pick(index, DType::FLOATS) } else { dtype };
        let offset = |index| if turn % 3 == 0 { 0 } else { pick(index, &[0, 0, 0, 0, 0, 1, 3]) };
        let case = with_options(case(&OP, F32, lens, grads, offset), turn);
        case.when(dtype != F32, |case| with_copies(case, lens, turn)).tier(tier)
    });
    let pure = bf16_cases(&OP).into_iter().zip(3..).map(|(case, turn)| with_options(case, turn));
    let small = |dtype| case(&OP, F32, &[275, 33, 7], move |_| dtype, |_| 0);
    let special = [
        with_options(small(Bf16), 2),
        with_options(small(F32), 4).tier(Full),
        amsgrad(small(F32)).map(MAX_V, |max_v| max_v.offset(1)).tier(Full),
        single(small(F32), GRAD_NORM, 1e-6).scalar(MAX_GRAD_NORM, 1e-6).named("clip-eps"),
        first_step(&OP, &[1.0, -2.0, 0.5], &[0.0], F16)
            .list(COPIES, [tensor(F16, &[3])])
            .scalar(WEIGHT_DECAY, 0.0)
            .named("pitfall-tiny-eps"),
    ];
    sized.chain(pure).chain(edge_cases(&OP, Full)).chain(special).chain(frontend_cases(&OP)).collect()
}
