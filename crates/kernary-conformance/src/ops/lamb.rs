use kernary_core::DType::{self, Bf16, F16, F32};
use kernary_core::ops::lamb::*;
use rayon::prelude::*;

use super::OpSuite;
use super::optimizer::{
    self, Step, quotient, synced_params, with_copies, with_synced_copies, with_tensor_steps,
};
use super::shapes::{for_floats, pick, single, tensor_lists};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{exact, repeated_sum};
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let begin = |tensor| Step::begin(args, args.scalar(CLIP_EPS), tensor);
    let Some(Step { t, .. }) = begin(None) else { return Expected::default() };
    let (one, eps, decay) = (exact(1.0), args.scalar(EPS), args.scalar(WEIGHT_DECAY));
    let (eps_inside, adapts) =
        (args.flag(EPS_INSIDE_SQRT), decay.value != 0.0 || !args.flag(ADAPT_ONLY_WITH_DECAY));

    let whole_squares = args.has(WHOLE_SQUARES).then(|| args.exact_values(WHOLE_SQUARES));
    let (is_first, is_second) = (args.has(SHARD_SQUARES), whole_squares.is_some());

    let (mut expected, mut ratios, mut shard_squares) = (Expected::default(), Vec::new(), Vec::new());
    for index in 0..args.list(PARAMS).len() {
        let mut step = begin(Some(index)).expect("it is not skipped");
        let (c1, c2, lr) = match args.choice(BIAS_CORRECTION) {
            "moments" => (step.c1, step.c2, step.lr),
            "step_size" => (one, one, step.lr * step.c2.sqrt() / step.c1),
            _ => (one, one, step.lr),
        };
        if args.flag(NO_GRAD_AVERAGING) {
            step.gain = one;
        }
        let p = if is_second { args.list(PARAMS)[index].values() } else { synced_params(args, index) };
        let [grad, m, v] = [GRADS, M, V].map(|slot| args.list(slot)[index].values());
        let stored = step.storing(args, index);
        let advance = (0..p.len()).into_par_iter().with_min_len(1024).map(|at| {
            let (m, v) = if is_second {
                (exact(m[at]), exact(v[at]))
            } else {
                let (m, v) = step.moments(grad[at], m[at], v[at]);
                (stored(m, at, 1), stored(v, at, 2))
            };
            let denominator = if eps_inside { (v / c2 + eps).sqrt() } else { (v / c2).sqrt() + eps };
            ((m, v), quotient(m / c1, denominator) + decay * p[at])
        });
        let ((m, v), u): ((Vec<_>, Vec<_>), Vec<_>) = advance.unzip();
        let p: Vec<_> = p.into_iter().map(exact).collect();
        let squares = match &whole_squares {
            Some(sums) => [sums[2 * index], sums[2 * index + 1]],
            None => {
                expected = expected.near(M, m).near(V, v);
                [&p, &u].map(|x| repeated_sum(x.iter().map(|&x| x * x), args.repeats(PARAMS, index)))
            }
        };
        if is_first {
            shard_squares.extend(squares);
            if args.has(SYNCED_COPIES) {
                expected = expected.near(PARAMS, p);
            }
            continue;
        }
        let ratio = match (squares[0].sqrt(), squares[1].sqrt()) {
            (p, u) if !adapts || p.value == 0.0 || u.value == 0.0 => one,
            (p, u) => (p / u).clamp(args.scalar(MIN_TRUST).value, args.scalar(MAX_TRUST).value),
        };
        let p: Vec<_> = (0..p.len()).map(|at| stored(p[at] - lr * ratio * u[at], at, 0)).collect();
        expected = expected.near(COPIES, p.clone()).near(SYNCED_COPIES, p.clone()).near(PARAMS, p);
        expected = expected.near(TENSOR_STEPS, vec![exact(step.t)]);
        ratios.push(ratio);
    }
    if is_first {
        return expected.near(SHARD_SQUARES, shard_squares);
    }
    expected.near(TRUST_RATIOS, ratios).near(STEP, vec![exact(t)])
}

fn observed(case: Case) -> Case {
    let tensors = case.specs_in(PARAMS).map_or(0, <[_]>::len);
    case.tensor(TRUST_RATIOS, tensor(F32, &[tensors]).fill(Fill::Poison))
}

fn case(lens: &[usize], grads: impl Fn(usize) -> DType, offset: impl Fn(usize) -> usize) -> Case {
    observed(optimizer::case(&OP, F32, lens, grads, offset))
}

fn first_step(p: &[f64], grad: &[f64], dtype: DType) -> Case {
    observed(optimizer::first_step(&OP, p, grad, dtype))
}

fn deepspeed(case: Case) -> Case {
    case.choice(BIAS_CORRECTION, "step_size")
        .scalar(EPS, 1e-8)
        .scalar(MIN_TRUST, 0.01)
        .scalar(MAX_TRUST, 10.0)
}

fn apex(case: Case, grad_norm: f64) -> Case {
    single(case, GRAD_NORM, grad_norm).scalar(MAX_GRAD_NORM, 1.0).flag(ADAPT_ONLY_WITH_DECAY)
}

fn with_options(case: Case, turn: usize) -> Case {
    match turn % 7 {
        0 => case,
        1 => deepspeed(case).scalar(WEIGHT_DECAY, 0.05),
        2 => apex(case, 3.0).scalar(WEIGHT_DECAY, 0.01).flag(NO_GRAD_AVERAGING),
        3 => deepspeed(case).flag(EPS_INSIDE_SQRT).scalar(EPS, 1e-3).choice(BIAS_CORRECTION, "none"),
        4 => apex(case, 0.5).flag(SKIP_NON_FINITE).scalar(BETA1, 0.5).scalar(BETA2, 0.9),
        5 => {
            let case = single(single(apex(case, 70.0), LR_FACTOR, 0.5), LOSS_SCALE_FACTOR, 2.0);
            case.scalar(LOSS_SCALE, 8.0)
                .scalar(CLIP_EPS, 0.25)
                .scalar(WEIGHT_DECAY, 0.1)
                .flag(EPS_INSIDE_SQRT)
        }
        _ => case.scalar(LOSS_SCALE, 3.0).scalar(MAX_TRUST, 1.0).scalar(EPS, 0.01),
    }
}

/// Each of the two calls of a step on shards. Outputs that a call must leave alone hold numbers.
fn on_shards(case: Case) -> [Case; 2] {
    let squares = tensor(F32, &[case.specs_in(PARAMS).map_or(0, <[_]>::len), 2]).offset(1);
    let case = case.map(COPIES, |copy| copy.normal(0.0, 1.0));
    [
        case.clone().tensor(SHARD_SQUARES, squares.clone().fill(Fill::Poison)),
        case.tensor(WHOLE_SQUARES, squares.uniform(1.0, 900.0)),
    ]
    .map(|case| case.named("shards"))
}

fn shard_cases() -> impl Iterator<Item = Case> {
    let (lens, many) = ([4099, 0, 33, 1], Vec::from_iter((0..1500).map(|index| index * 37 % 211)));
    let plain = |lens: &[usize]| case(lens, |_| F32, |_| 0);
    let pure = observed(optimizer::case(&OP, Bf16, &[275, 0, 7], |_| Bf16, |_| 0));
    let steps = [
        with_options(with_copies(plain(&lens), &lens, 0), 1),
        with_options(pure.flag(STOCHASTIC_ROUNDING), 4),
        deepspeed(with_synced_copies(with_tensor_steps(plain(&lens)))),
        single(plain(&[33]), GRAD_NORM, f64::NAN).flag(SKIP_NON_FINITE),
        with_options(plain(&lens), 5).tier(Full),
        plain(&many).tier(Full),
        plain(&[3_000_001, 1024]).tier(Full),
        plain(&[0]).tier(Full),
        plain(&[]).tier(Full),
    ];
    let zero_norms = tensor(F32, &[2, 2]).values(&[0.0, 4.0, 9.0, 0.0]);
    let zero_norms = plain(&[33, 7]).tensor(WHOLE_SQUARES, zero_norms).scalar(MIN_TRUST, 2.0).named("shards");
    steps.into_iter().flat_map(on_shards).chain([zero_norms])
}

/// A tensor past 2³¹ elements, and more than that in tensors that a GPU can hold on chip. A kernel made for those
/// must take the large one along.
fn huge_among_many() -> Case {
    const BLOCK: usize = 1152;
    let mut case = case(&[BLOCK; 458], |_| Bf16, |_| 0);
    for slot in [PARAMS, GRADS, M, V] {
        let blocks = case.specs_in(slot).unwrap_or_default().to_vec();
        let tiled = blocks
            .into_iter()
            .zip(0..)
            .map(|(block, at)| block.tiled(if at == 1 { 1_864_400 } else { 4096 }));
        case = case.list(slot, tiled);
    }
    case.named("pitfall-32-bit-offset").tier(Huge)
}

fn cases() -> Vec<Case> {
    let lists = tensor_lists();
    let sized = for_floats(&lists).map(|(turn, dtype, (tier, lens))| {
        let grads = |index| if turn % 2 == 1 && index > 0 { pick(index, DType::FLOATS) } else { dtype };
        let case =
            case(lens, grads, |index| if turn % 3 == 1 { 0 } else { pick(index, &[0, 0, 0, 0, 0, 1, 3]) });
        with_options(case, turn).when(dtype != F32, |case| with_copies(case, lens, turn)).tier(*tier)
    });
    let lens = [275, 33, 7];
    let small = || case(&lens, |_| F32, |_| 0);
    let options = (0..7).map(|turn| with_options(small(), turn));
    let pure = optimizer::bf16_cases(&OP).into_iter().zip(1..).map(|(case, turn)| with_options(case, turn));
    let frontends = optimizer::frontend_cases(&OP).into_iter().zip([1, 0].into_iter().cycle());
    let frontends = frontends.map(|(case, turn)| with_options(case, turn));
    let shared = pure.chain(optimizer::edge_cases(&OP, Quick)).chain(frontends).map(observed);
    let worked = || first_step(&[3.0, 4.0], &[0.6, 0.8], F32).named("pitfall-variant");
    let special = [
        worked(),
        deepspeed(worked()),
        apex(worked(), 1.0),
        deepspeed(first_step(&[0.0, 0.0], &[0.6, 0.8], F32))
            .scalar(MIN_TRUST, 2.0)
            .named("pitfall-zero-norm"),
        first_step(&[1.0, -2.0, 0.5], &[0.0], F16).scalar(EPS, 1e-8).named("pitfall-tiny-eps"),
        optimizer::case(&OP, F32, &lens, |_| F32, |_| 0),
        huge_among_many(),
    ];
    sized.chain(options).chain(shared).chain(special).chain(shard_cases()).collect()
}
