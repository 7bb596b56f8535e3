use kernary_core::DType::{self, Bf16, F16, F32, I64};
use kernary_core::ops::lamb::*;
use rayon::prelude::*;

use super::OpSuite;
use super::shapes::{HUGE_TENSOR, for_floats, pick, tensor_lists};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, exact, repeated_sum};
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let single = |slot, absent| args.values_or(slot, absent, 1)[0];
    if args.flag(SKIP_NON_FINITE) && !single(GRAD_NORM, 0.0).is_finite() {
        return Expected::default();
    }
    let (one, t) = (exact(1.0), single(STEP, 0.0).max(0.0) + 1.0);
    let [beta1, beta2, eps, decay] = [BETA1, BETA2, EPS, WEIGHT_DECAY].map(|slot| args.scalar(slot));
    let (c1, c2) = (one - beta1.pow(t), one - beta2.pow(t));
    let lr = args.scalar(LR) * single(LR_FACTOR, 1.0);
    let (c1, c2, lr) = match args.choice(BIAS_CORRECTION) {
        "moments" => (c1, c2, lr),
        "step_size" => (one, one, lr * c2.sqrt() / c1),
        _ => (one, one, lr),
    };
    let mut divisor = args.scalar(LOSS_SCALE) * single(LOSS_SCALE_FACTOR, 1.0);
    if args.scalar(MAX_GRAD_NORM).value.is_finite() {
        let excess =
            (exact(single(GRAD_NORM, 0.0)) / divisor + args.scalar(CLIP_EPS)) / args.scalar(MAX_GRAD_NORM);
        divisor = divisor * excess.clamp(1.0, f64::INFINITY);
    }
    let gain = if args.flag(NO_GRAD_AVERAGING) { one } else { one - beta1 };
    let (eps_inside, adapts) =
        (args.flag(EPS_INSIDE_SQRT), decay.value != 0.0 || !args.flag(ADAPT_ONLY_WITH_DECAY));

    let (mut expected, mut ratios) = (Expected::default(), Vec::new());
    for index in 0..args.list(PARAMS).len() {
        let [p, grad, m, v] = [PARAMS, GRADS, M, V].map(|slot| args.list(slot)[index].values());
        let advance = (&p, grad, m, v).into_par_iter().with_min_len(1024).map(|(&p, grad, m, v)| {
            let g = exact(grad) / divisor;
            let (m, v) = (beta1 * m + gain * g, beta2 * v + (one - beta2) * g * g);
            let denominator = if eps_inside { (v / c2 + eps).sqrt() } else { (v / c2).sqrt() + eps };
            let quotient = if denominator.value == 0.0 { exact(0.0) } else { m / c1 / denominator };
            ((m, v), quotient + decay * p)
        });
        let ((m, v), u): ((Vec<_>, Vec<_>), Vec<_>) = advance.unzip();
        let p: Vec<_> = p.into_iter().map(exact).collect();
        let norm = |x: &[Approx]| repeated_sum(x.iter().map(|&x| x * x), args.repeats(PARAMS, index)).sqrt();
        let ratio = match (norm(&p), norm(&u)) {
            (p, u) if !adapts || p.value == 0.0 || u.value == 0.0 => one,
            (p, u) => (p / u).clamp(args.scalar(MIN_TRUST).value, args.scalar(MAX_TRUST).value),
        };
        let p: Vec<_> = p.iter().zip(u).map(|(&p, u)| p - lr * ratio * u).collect();
        expected = expected.near(COPIES, p.clone()).near(PARAMS, p).near(M, m).near(V, v);
        ratios.push(ratio);
    }
    expected.near(TRUST_RATIOS, ratios).near(STEP, vec![exact(t)])
}

/// A step in mid-training. The rate is large, so that the update is not lost in the rounding of `p`.
fn case(lens: &[usize], grads: impl Fn(usize) -> DType, offset: impl Fn(usize) -> usize) -> Case {
    let list = |shift: usize| lens.iter().enumerate().map(move |(index, &len)| (index, len, index + shift));
    let state = |shift| list(shift).map(|(_, len, turn)| tensor(F32, &[len]).offset(offset(turn)));
    Case::new(&OP)
        .list(PARAMS, state(0).enumerate().map(|(index, p)| p.normal(0.0, pick(index, &[1.0, 0.002, 40.0]))))
        .list(
            GRADS,
            list(1)
                .map(|(index, len, turn)| tensor(grads(index), &[len]).offset(offset(turn)).normal(0.0, 0.3)),
        )
        .list(M, state(2).map(|m| m.normal(0.0, 0.1)))
        .list(V, state(3).map(|v| v.uniform(1e-4, 0.01)))
        .tensor(STEP, tensor(I64, &[]).values(&[6.0]))
        .tensor(TRUST_RATIOS, tensor(F32, &[lens.len()]).fill(Fill::Poison))
        .scalar(LR, 0.1)
}

fn first_step(p: &[f64], grad: &[f64], dtype: DType) -> Case {
    let case = case(&[p.len()], |_| dtype, |_| 0)
        .map(PARAMS, |spec| spec.values(p))
        .map(GRADS, |spec| spec.values(grad));
    [M, V, STEP].into_iter().fold(case, |case, slot| case.map(slot, |spec| spec.values(&[0.0])))
}

fn single(case: Case, slot: kernary_core::backend::Slot, value: f64) -> Case {
    case.tensor(slot, tensor(F32, &[]).values(&[value]))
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

fn with_copies(case: Case, lens: &[usize], turn: usize) -> Case {
    let copy = |(index, &len): (usize, &usize)| {
        tensor(pick(index + turn, &[Bf16, F16]), &[if index % 5 == 2 { 0 } else { len }])
            .offset(index / 4 % 2)
    };
    case.list(COPIES, lens.iter().enumerate().map(copy))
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
    let misaligned = [PARAMS, GRADS, M, V, COPIES]
        .map(|slot| with_copies(case(&[4099], |_| Bf16, |_| 0), &[4099], 0).map(slot, |spec| spec.offset(1)));
    let moving_empty = (0..100).map(|empty| {
        let lens: Vec<_> = (0..100).map(|index| if index == empty { 0 } else { 1 + index % 9 }).collect();
        case(&lens, |_| F32, |_| 0).named("pitfall-empty-in-list").tier(if empty == 99 {
            Quick
        } else {
            Full
        })
    });
    let skipped = [f64::INFINITY, f64::NAN].map(|norm| {
        let case = with_copies(small(), &lens, 0).map(COPIES, |copy| copy.normal(0.0, 1.0));
        let case =
            case.map(GRADS, |grad| grad.with([1], norm)).map(TRUST_RATIOS, |ratios| ratios.values(&[2.0]));
        single(case, GRAD_NORM, norm).flag(SKIP_NON_FINITE).named("skipped-step")
    });
    let at_step = |step| small().map(STEP, |spec| spec.values(&[step]));
    let worked = || first_step(&[3.0, 4.0], &[0.6, 0.8], F32).named("pitfall-variant");
    let mut unobserved = small();
    unobserved.tensors.retain(|(slot, _)| *slot != TRUST_RATIOS);
    let special = [
        worked(),
        deepspeed(worked()),
        apex(worked(), 1.0),
        deepspeed(first_step(&[0.0, 0.0], &[0.6, 0.8], F32))
            .scalar(MIN_TRUST, 2.0)
            .named("pitfall-zero-norm"),
        first_step(&[1.0, -2.0, 0.5], &[0.0], F16).scalar(EPS, 1e-8).named("pitfall-tiny-eps"),
        first_step(&[1.0, -2.0, 0.5], &[0.0, 1.0], F32).scalar(EPS, 0.0).named("zero-denominator"),
        first_step(&[1.0, -2.0], &[65504.0, 1e-7], F16).scalar(LOSS_SCALE, 65536.0).named("f16-range"),
        case(&[], |_| F32, |_| 0).named("pitfall-empty"),
        case(&[0], |_| F32, |_| 0).named("pitfall-empty"),
        at_step(-5.0),
        at_step(5e9),
        small().scalar(BETA1, 0.0).scalar(BETA2, 0.0),
        unobserved,
        small().map(GRADS, |grad| grad.strides(&[2])).named("pitfall-strided-gradient").may_refuse(),
        with_copies(case(&[HUGE_TENSOR.0], |_| Bf16, |_| 0), &[HUGE_TENSOR.0], 0)
            .tiled(&[PARAMS, GRADS, M, V, COPIES], HUGE_TENSOR.1)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ];
    sized.chain(options).chain(misaligned).chain(moving_empty).chain(skipped).chain(special).collect()
}
