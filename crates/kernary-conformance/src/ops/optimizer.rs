//! What the optimizers share.

use kernary_core::DType::{self, Bf16, F16, F32, I64};
use kernary_core::backend::OpDef;
use kernary_core::ops::families::Optimizer;
use kernary_core::ops::rounding_noise;

use super::shapes::{HUGE_TENSOR, pick, single, tensor_lists};
use crate::Tier::{self, Full, Huge, Quick};
use crate::approx::{Approx, exact, round};
use crate::case::Case;
use crate::oracle::Args;
use crate::spec::{Spec, tensor};

/// The numbers that are the same for every element of a step.
pub(super) struct Step {
    pub(super) t: f64,
    pub(super) c1: Approx,
    pub(super) c2: Approx,
    pub(super) lr: Approx,
    /// The gradient's share of the first moment.
    pub(super) gain: Approx,
    betas: [Approx; 2],
    divisor: Approx,
}

impl Step {
    /// For the call as a whole, or for the `tensor` at a position. `None` if the step is skipped.
    pub(super) fn begin(args: &Args<'_>, clip_eps: Approx, tensor: Option<usize>) -> Option<Self> {
        let slots = Optimizer::of(args.case.op);
        let (norm, limit) = (args.single_or(slots.grad_norm, 0.0), args.scalar(slots.max_grad_norm));
        if args.flag(slots.skip_non_finite) && !norm.is_finite() {
            return None;
        }
        let mut divisor = args.scalar(slots.loss_scale) * args.single_or(slots.loss_scale_factor, 1.0);
        if limit.value.is_finite() {
            divisor = divisor * ((exact(norm) / divisor + clip_eps) / limit).clamp(1.0, f64::INFINITY);
        }
        let own = tensor.and_then(|index| args.list(slots.tensor_steps).get(index)?.values().pop());
        let (t, betas) = (
            own.unwrap_or(args.single_or(slots.step, 0.0)).max(0.0) + 1.0,
            [slots.beta1, slots.beta2].map(|beta| args.scalar(beta)),
        );
        let [c1, c2] = betas.map(|beta| exact(1.0) - beta.pow(t));
        let lr = args.scalar(slots.lr) * args.single_or(slots.lr_factor, 1.0);
        Some(Self { t, c1, c2, lr, gain: exact(1.0) - betas[0], betas, divisor })
    }

    pub(super) fn moments(&self, grad: f64, m: f64, v: f64) -> (Approx, Approx) {
        let (g, [beta1, beta2]) = (exact(grad) / self.divisor, self.betas);
        (beta1 * m + self.gain * g, beta2 * v + (exact(1.0) - beta2) * g * g)
    }

    /// What the `index`th tensor's state holds of a value, given its position and its lane of [`rounding_noise`].
    /// That is one number, unless the value's error reaches across the point where the rounding turns.
    pub(super) fn storing(
        &self,
        args: &Args<'_>,
        index: usize,
    ) -> impl Fn(Approx, usize, usize) -> Approx + Sync + use<> {
        let Optimizer { params, stochastic_rounding: stochastic, seed, .. } = *Optimizer::of(args.case.op);
        let (dtype, is_stochastic) = (args.dtype(params), args.flag(stochastic));
        let noise = rounding_noise(args.integer(seed), self.t as i64, index);
        move |near, at, lane| {
            if dtype == F32 || !near.value.is_finite() {
                return near;
            }
            let stored = |value: f64| match is_stochastic {
                true => {
                    f32::from_bits(((value as f32).to_bits() + u32::from(noise(at)[lane])) & !0xffff).into()
                }
                false => round(value, dtype),
            };
            Approx::between(stored(near.value - near.error), stored(near.value + near.error))
        }
    }
}

/// The `index`th parameter as the step finds it.
pub(super) fn synced_params(args: &Args<'_>, index: usize) -> Vec<f64> {
    let Optimizer { params, synced_copies: synced, .. } = *Optimizer::of(args.case.op);
    let mut values = args.list(params)[index].values();
    if let Some(copy) = args.list(synced).get(index) {
        let edited = values
            .iter_mut()
            .zip(copy.values())
            .filter(|(master, found)| round(**master, copy.dtype) != *found);
        edited.for_each(|(master, found)| *master = found);
    }
    values
}

pub(super) fn quotient(numerator: Approx, denominator: Approx) -> Approx {
    if denominator.value == 0.0 { exact(0.0) } else { numerator / denominator }
}

/// A step in mid-training. The rate is large, so that the update is not lost in the rounding of `p`.
pub(super) fn case(
    op: &'static OpDef,
    state: DType,
    lens: &[usize],
    grads: impl Fn(usize) -> DType,
    offset: impl Fn(usize) -> usize,
) -> Case {
    let Optimizer { params, grads: gradients, m, v, step, lr, .. } = *Optimizer::of(op);
    let nth = |dtype, index: usize, shift: usize| tensor(dtype, &[lens[index]]).offset(offset(index + shift));
    let all = || 0..lens.len();
    Case::new(op)
        .list(params, all().map(|index| nth(state, index, 0).normal(0.0, pick(index, &[1.0, 0.002, 40.0]))))
        .list(gradients, all().map(|index| nth(grads(index), index, 1).normal(0.0, 0.3)))
        .list(m, all().map(|index| nth(state, index, 2).normal(0.0, 0.1)))
        .list(v, all().map(|index| nth(state, index, 3).uniform(1e-4, 0.01)))
        .tensor(step, tensor(I64, &[]).values(&[6.0]))
        .scalar(lr, 0.1)
}

pub(super) fn first_step(op: &'static OpDef, p: &[f64], grad: &[f64], dtype: DType) -> Case {
    let Optimizer { params, grads, m, v, step, .. } = *Optimizer::of(op);
    let values = [(params, p), (grads, grad), (m, &[0.0]), (v, &[0.0]), (step, &[0.0])];
    let case = case(op, F32, &[p.len()], |_| dtype, |_| 0);
    values.into_iter().fold(case, |case, (slot, values)| case.map(slot, |spec| spec.values(values)))
}

pub(super) fn with_copies(case: Case, lens: &[usize], turn: usize) -> Case {
    let copy = |(index, &len): (usize, &usize)| {
        tensor(pick(index + turn, &[Bf16, F16]), &[if index % 5 == 2 { 0 } else { len }])
            .offset(index / 4 % 2)
    };
    let copies = Optimizer::of(case.op).copies;
    case.list(copies, lens.iter().enumerate().map(copy))
}

/// Gives each tensor a count of its own, but for some that are empty.
pub(super) fn with_tensor_steps(case: Case) -> Case {
    let count = |(index, param): (usize, &Spec)| match param.layout.is_empty() && index % 2 == 0 {
        true => tensor(I64, &[0]),
        false => tensor(I64, &[]).values(&[pick(index, &[0.0, 40.0, 2.0, -3.0, 5e9])]),
    };
    let Optimizer { params, tensor_steps: counts, .. } = *Optimizer::of(case.op);
    let specs = Vec::from_iter(case.specs_in(params).unwrap_or_default().iter().enumerate().map(count));
    case.list(counts, specs)
}

/// Each is the rounding of a master weight in both 16-bit formats, which loses more than a step's error.
const ROUNDED: [f64; 3] = [1.0, -0.5, 0.0];
const MASTERS: [f64; 3] = [1.0003, -0.5002, 1e-45];

/// Master weights, of whose copies a few elements, or all, have been written to.
pub(super) fn with_synced_copies(case: Case) -> Case {
    let Optimizer { params, synced_copies: copies, .. } = *Optimizer::of(case.op);
    let case = case.map(params, |param| param.values(&MASTERS));
    let copy = |(index, param): (usize, &Spec)| {
        let shape = if index % 7 == 5 { &[0] } else { param.layout.shape() };
        let copy = tensor(pick(index, &[Bf16, F16]), shape).offset(index / 4 % 2);
        let written = (0..copy.layout.len()).step_by(17);
        if index % 3 == 2 { copy.normal(0.0, 1.0) } else { copy.values(&ROUNDED).with(written, 5.0) }
    };
    let specs = Vec::from_iter(case.specs_in(params).unwrap_or_default().iter().enumerate().map(copy));
    case.list(copies, specs)
}

/// Steps as the frontends take them, with a count for each tensor and synced copies.
pub(super) fn frontend_cases(op: &'static OpDef) -> Vec<Case> {
    let slots = Optimizer::of(op);
    let mixed = |lens: &[usize]| with_synced_copies(with_tensor_steps(case(op, F32, lens, |_| Bf16, |_| 0)));
    let lens = [9000, 4099, 33, 0, 0, 7];
    let pure =
        with_tensor_steps(case(op, Bf16, &[275, 33, 0], |_| Bf16, |_| 0)).flag(slots.stochastic_rounding);
    let skipped = single(mixed(&lens), slots.grad_norm, f64::NAN).flag(slots.skip_non_finite);
    let healed = mixed(&[33]).map(slots.params, |master| master.with([1, 2], f64::NAN));
    vec![
        mixed(&lens).named("pitfall-written-parameter"),
        pure.named("pitfall-late-parameter"),
        skipped.named("skipped-step"),
        healed.tier(Full),
        mixed(&Vec::from_iter((0..4200).map(|index| index * 37 % 11))).tier(Full),
        mixed(&[3_000_001, 1024]).tier(Full),
    ]
}

/// Each list with bf16 state, rounded to nearest and stochastically.
pub(super) fn bf16_cases(op: &'static OpDef) -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, (tier, lens)) in tensor_lists().into_iter().enumerate() {
        let grads = |index| if turn % 2 == 0 { Bf16 } else { pick(index, DType::FLOATS) };
        let case = case(op, Bf16, &lens, grads, |index| turn % 2 * pick(index, &[0, 0, 0, 0, 0, 1, 3]));
        let Optimizer { stochastic_rounding: stochastic, seed, .. } = *Optimizer::of(op);
        cases.push(case.clone().tier(if turn == 0 { Quick } else { Full }));
        let case = case.flag(stochastic).integer(seed, pick(turn, &[0, -0x1234_5678_9abc, 7]));
        cases.push(case.tier(if turn == 0 { Full } else { tier }));
    }
    cases
}

/// Misaligned, empty, skipped and extreme steps. `misaligned` is the tier for shifting each list on its own.
pub(super) fn edge_cases(op: &'static OpDef, misaligned: Tier) -> Vec<Case> {
    let slots = Optimizer::of(op);
    let dense = |lens: &[usize], dtype| case(op, F32, lens, |_| dtype, |_| 0);
    let lens = [275, 33, 7];
    let small = || dense(&lens, F32);
    let lists = [slots.params, slots.grads, slots.m, slots.v, slots.copies];
    let shifted = lists.map(|slot| {
        with_copies(dense(&[4099], Bf16), &[4099], 0).map(slot, |spec| spec.offset(1)).tier(misaligned)
    });
    let moving_empty = (0..100).map(|empty| {
        let lens: Vec<_> = (0..100).map(|index| if index == empty { 0 } else { 1 + index % 9 }).collect();
        dense(&lens, F32).named("pitfall-empty-in-list").tier(if empty == 99 { Quick } else { Full })
    });
    let skipped = [f64::INFINITY, f64::NAN].map(|norm| {
        let case = with_copies(small(), &lens, 0).map(slots.copies, |copy| copy.normal(0.0, 1.0));
        let case = single(case.map(slots.grads, |grad| grad.with([1], norm)), slots.grad_norm, norm);
        case.flag(slots.skip_non_finite).named("skipped-step")
    });
    let at_step = |step| small().map(slots.step, |spec| spec.values(&[step]));
    let special = [
        first_step(op, &[1.0, -2.0, 0.5], &[0.0, 1.0], F32).scalar(slots.eps, 0.0).named("zero-denominator"),
        first_step(op, &[1.0, -2.0], &[65504.0, 1e-7], F16)
            .scalar(slots.loss_scale, 65536.0)
            .named("f16-range"),
        dense(&[], F32).named("pitfall-empty"),
        dense(&[0], F32).named("pitfall-empty"),
        at_step(-5.0),
        at_step(5e9),
        small().scalar(slots.beta1, 0.0).scalar(slots.beta2, 0.0),
        small().map(slots.grads, |grad| grad.strides(&[2])).named("pitfall-strided-gradient").may_refuse(),
        with_copies(dense(&[HUGE_TENSOR.0], Bf16), &[HUGE_TENSOR.0], 0)
            .tiled(&lists, HUGE_TENSOR.1)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ];
    shifted.into_iter().chain(moving_empty).chain(skipped).chain(special).collect()
}
