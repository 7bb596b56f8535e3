//! LAMB, with no scratch.
//!
//! A tensor takes two passes: one moves the moments and measures `p` and `u`, and one forms `u` again and
//! applies it. Tensors are finished one at a time, so the second pass finds all but the largest in the cache.
//! Small ones are a task each; a large one is shared among the threads.

use kernary_core::Result;
use kernary_core::backend::Operand;
use kernary_core::ops::lamb::*;

use super::{CpuKernel, dense};
use crate::blocks::{Reader, blocks, store, sum_blocks};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, GRAIN, or_none};
use crate::simd::{Isa, Vector, vectorized};

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "lamb/two_pass",
    op: &OP,
    slots: &[
        PARAMS,
        GRADS,
        M,
        V,
        STEP,
        COPIES,
        TRUST_RATIOS,
        GRAD_NORM,
        LR_FACTOR,
        LOSS_SCALE_FACTOR,
        LR,
        BETA1,
        BETA2,
        EPS,
        WEIGHT_DECAY,
        LOSS_SCALE,
        MAX_GRAD_NORM,
        CLIP_EPS,
        MIN_TRUST,
        MAX_TRUST,
        BIAS_CORRECTION,
        EPS_INSIDE_SQRT,
        ADAPT_ONLY_WITH_DECAY,
        NO_GRAD_AVERAGING,
        SKIP_NON_FINITE,
    ],
    accept: |p| dense(p, &[], &[PARAMS, GRADS, M, V, COPIES, TRUST_RATIOS]),
    run,
};

/// A tensor with more elements than this is shared among the threads.
const LARGE: usize = 8 * GRAIN;

/// The cost of a parameter, in elements of a simple op.
const COST: usize = 4;

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    if operands.flag(SKIP_NON_FINITE) && !operands.single(GRAD_NORM).is_some_and(f64::is_finite) {
        return Ok(());
    }
    let count = &mut operands.slice_mut::<i64>(STEP)[0];
    *count = (*count).max(0).saturating_add(1);
    let step = Step::new(isa, operands, *count as f64);

    let state = operands.flat_mut(PARAMS).zip(operands.flat_mut(M)).zip(operands.flat_mut(V));
    let reports = or_none(Some(operands.flat_mut(COPIES)))
        .zip(or_none(Some(operands.slice_mut(TRUST_RATIOS).iter_mut())));
    let mut tensors =
        state.zip(operands.flat(GRADS)).zip(reports).map(|((((p, m), v), grad), (copy, trust_ratio))| {
            Parameter { state: [p, m, v], grad, copy, trust_ratio }
        });

    let both_small = |a: &Operand, b: &Operand| a.layout.len().max(b.layout.len()) <= LARGE;
    for group in operands.problem.operands(PARAMS).chunk_by(both_small) {
        let (tensors, alone) = (tensors.by_ref().take(group.len()), group.len() == 1);
        let work = group.iter().map(|param| param.layout.len()).sum::<usize>().saturating_mul(COST);
        parallel::for_each(work, tensors, |tensor| step.apply_to(tensor, alone));
    }
    Ok(())
}

struct Parameter<'a> {
    /// `p`, `m` and `v`.
    state: [Tile<'a>; 3],
    grad: Matrix<'a>,
    copy: Option<Tile<'a>>,
    trust_ratio: Option<&'a mut f32>,
}

/// The constants of one step, worked out in f64.
struct Step {
    isa: Isa,
    lr: f64,
    /// The bounds of the trust ratio, if it applies.
    trust_bounds: Option<[f64; 2]>,
    moments: Moments,
    direction: Direction,
}

#[derive(Clone, Copy)]
struct Moments {
    grad_factor: f32,
    decay: [f32; 2],
    intake: [f32; 2],
}

#[derive(Clone, Copy)]
struct Direction {
    correction: [f32; 2],
    inner_eps: f32,
    outer_eps: f32,
    weight_decay: f32,
}

impl Direction {
    #[inline(always)]
    fn at<V: Vector>(self, p: V, m: V, v: V) -> V {
        let root = v.mul_add(V::splat(self.correction[1]), V::splat(self.inner_eps)).sqrt();
        let denominator = root + V::splat(self.outer_eps);
        let quotient = m * V::splat(self.correction[0]) / denominator;
        let least_positive = V::splat(f32::from_bits(1));
        p.mul_add(V::splat(self.weight_decay), denominator.if_below(least_positive, V::zero(), quotient))
    }
}

impl Step {
    fn new(isa: Isa, operands: &Operands<'_>, count: f64) -> Self {
        let [beta1, beta2, eps, weight_decay] =
            [BETA1, BETA2, EPS, WEIGHT_DECAY].map(|slot| operands.scalar(slot));
        let [c1, c2] = [beta1, beta2].map(|beta| 1.0 - beta.powf(count));
        let (correction, warm_up) = match BiasCorrection::of(operands.problem, BIAS_CORRECTION) {
            BiasCorrection::Moments => ([1.0 / c1, 1.0 / c2], 1.0),
            BiasCorrection::StepSize => ([1.0; 2], c2.sqrt() / c1),
            _ => ([1.0; 2], 1.0),
        };
        let loss_scale = operands.scalar(LOSS_SCALE) * operands.single(LOSS_SCALE_FACTOR).unwrap_or(1.0);
        let clip = operands.single(GRAD_NORM).map_or(1.0, |norm| {
            ((norm / loss_scale + operands.scalar(CLIP_EPS)) / operands.scalar(MAX_GRAD_NORM)).max(1.0)
        });
        let first_intake = if operands.flag(NO_GRAD_AVERAGING) { 1.0 } else { 1.0 - beta1 };
        let (inner_eps, outer_eps) = if operands.flag(EPS_INSIDE_SQRT) { (eps, 0.0) } else { (0.0, eps) };
        let adapts = weight_decay != 0.0 || !operands.flag(ADAPT_ONLY_WITH_DECAY);
        Self {
            isa,
            lr: operands.scalar(LR) * operands.single(LR_FACTOR).unwrap_or(1.0) * warm_up,
            trust_bounds: adapts.then(|| [MIN_TRUST, MAX_TRUST].map(|slot| operands.scalar(slot))),
            moments: Moments {
                grad_factor: (loss_scale * clip).recip() as f32,
                decay: [beta1 as f32, beta2 as f32],
                intake: [first_intake as f32, (1.0 - beta2) as f32],
            },
            direction: Direction {
                correction: correction.map(|factor| factor as f32),
                inner_eps: inner_eps as f32,
                outer_eps: outer_eps as f32,
                weight_decay: weight_decay as f32,
            },
        }
    }

    /// Steps one tensor, on this thread alone unless it has the others to itself.
    fn apply_to(&self, Parameter { mut state, grad, copy, trust_ratio }: Parameter<'_>, has_threads: bool) {
        let Self { isa, moments, direction, .. } = *self;
        let part = [1, parallel::part_len(grad.len(), GRAIN)];
        let work = if has_threads { grad.len().saturating_mul(COST) } else { 0 };

        let squares = parallel::sum(work, split(&mut state, part), |mut state| {
            let mut grad = Reader::new(isa, grad);
            sum_blocks(state[0].cols(), |cols| {
                let [p, m, v] = state.each_mut().map(|tile| tile.row_mut(0, cols.clone()));
                advance(isa, moments, direction, [grad.get(0, cols), p], [m, v])
            })
        });
        let ratio = match self.trust_bounds {
            Some([least, most]) if !squares.contains(&0.0) => {
                (squares[0] / squares[1]).sqrt().clamp(least, most)
            }
            _ => 1.0,
        };
        if let Some(trust_ratio) = trust_ratio {
            *trust_ratio = ratio as f32;
        }

        let size = (self.lr * ratio) as f32;
        let tasks = split(&mut state, part).zip(or_none(copy.map(|copy| copy.split(part))));
        parallel::for_each(work, tasks, |(mut state, mut copy)| {
            for cols in blocks(state[0].cols()) {
                let [p, m, v] = state.each_mut().map(|tile| tile.row_mut(0, cols.clone()));
                descend(isa, direction, size, [m, v], p);
                if let Some(copy) = &mut copy {
                    store(isa, copy, 0, cols, p);
                }
            }
        });
    }
}

fn split<'a>(state: &'a mut [Tile<'_>; 3], part: [usize; 2]) -> impl Iterator<Item = [Tile<'a>; 3]> + Send {
    let [p, m, v] = state.each_mut().map(|tile| tile.reborrow().split(part));
    p.zip(m).zip(v).map(|((p, m), v)| [p, m, v])
}

vectorized! {
    /// Moves the moments, and returns the sums of the squares of `p` and `u`.
    fn advance(moments: Moments, direction: Direction, given: [&[f32]; 2], state: [&mut [f32]; 2]) -> [f32; 2] {
        V::each(given, state, |[grad, p], [m, v]| {
            let g = grad * V::splat(moments.grad_factor);
            *m = m.mul_add(V::splat(moments.decay[0]), g * V::splat(moments.intake[0]));
            *v = v.mul_add(V::splat(moments.decay[1]), g * V::splat(moments.intake[1]) * g);
            let u = direction.at(p, *m, *v);
            [p * p, u * u]
        })
    }

    fn descend(direction: Direction, size: f32, moments: [&[f32]; 2], p: &mut [f32]) {
        V::each(moments, [p], |[m, v], [p]| *p = direction.at(*p, m, v).mul_add(V::splat(-size), *p));
    }
}
