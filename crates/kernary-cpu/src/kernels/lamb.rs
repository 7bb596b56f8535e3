//! LAMB, with no scratch.
//!
//! A tensor takes two passes: one moves the moments and measures `p` and `u`, and one forms `u` again and
//! applies it. Tensors are finished one at a time, so the second pass finds all but the largest in the cache.
//! Small ones are a task each; a large one is shared among the threads.

use kernary_core::Result;
use kernary_core::backend::Operand;
use kernary_core::ops::lamb::*;

use super::optimizer::{COST, Direction, Parameter, State, Step, advance, descend};
use super::{CpuKernel, dense};
use crate::blocks::{blocks, sum_blocks};
use crate::operands::Operands;
use crate::parallel::{self, GRAIN, or_none};
use crate::prefetch::Ahead;
use crate::simd::{Isa, Vector, vectorized};

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "lamb/two_pass",
    op: &OP,
    last_slot: TENSOR_STEPS,
    accept: |p| {
        dense(
            p,
            &[],
            &[PARAMS, GRADS, M, V, COPIES, SYNCED_COPIES, TRUST_RATIOS, SHARD_SQUARES, WHOLE_SQUARES],
        )
    },
    run,
};

/// A tensor with more elements than this is shared among the threads.
const LARGE: usize = 8 * GRAIN;

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let Some((step, counts)) = Step::begin(isa, operands, operands.scalar(CLIP_EPS)) else { return Ok(()) };
    let lamb = Variant::new(step, operands);
    let mut tensors = Parameter::all(operands, counts)
        .zip(or_none(Some(operands.slice_mut(TRUST_RATIOS).iter_mut())))
        .zip(or_none(Some(operands.slice_mut::<f32>(SHARD_SQUARES).chunks_exact_mut(2))))
        .zip(or_none(Some(operands.slice::<f32>(WHOLE_SQUARES).chunks_exact(2))));

    let both_small = |a: &Operand, b: &Operand| a.layout.len().max(b.layout.len()) <= LARGE;
    for group in operands.problem.operands(PARAMS).chunk_by(both_small) {
        let (tensors, alone) = (tensors.by_ref().take(group.len()), group.len() == 1);
        let work = group.iter().map(|param| param.layout.len()).sum::<usize>().saturating_mul(COST);
        parallel::for_each(work, tensors, |(((mut tensor, trust_ratio), shard_squares), whole_squares)| {
            // A tensor stays on this thread unless it has the others to itself.
            let work = if alone { work } else { 0 };
            let lamb = Variant { step: lamb.step.corrected(&tensor), ..lamb };
            let squares = match whole_squares {
                Some(squares) => [squares[0], squares[1]].map(f64::from),
                None => lamb.move_moments(tensor.reborrow(), work),
            };
            if let Some(shard_squares) = shard_squares {
                return shard_squares.copy_from_slice(&squares.map(|sum| sum as f32));
            }
            let ratio = lamb.trust_ratio(squares);
            lamb.update(tensor, ratio, work);
            if let Some(trust_ratio) = trust_ratio {
                *trust_ratio = ratio as f32;
            }
        });
    }
    Ok(())
}

/// A step, adjusted by the options that tell the variants of LAMB apart.
struct Variant {
    step: Step,
    /// The bounds of the trust ratio, if it applies.
    trust_bounds: Option<[f64; 2]>,
}

impl Variant {
    fn new(mut step: Step, operands: &Operands<'_>) -> Self {
        step.bias_correction = BiasCorrection::of(operands.problem, BIAS_CORRECTION);
        if operands.flag(NO_GRAD_AVERAGING) {
            step.moments.intake[0] = 1.0;
        }
        if operands.flag(EPS_INSIDE_SQRT) {
            step.direction.inner_eps = std::mem::take(&mut step.direction.outer_eps);
        }
        let adapts = operands.scalar(WEIGHT_DECAY) != 0.0 || !operands.flag(ADAPT_ONLY_WITH_DECAY);
        Self { step, trust_bounds: adapts.then(|| [MIN_TRUST, MAX_TRUST].map(|slot| operands.scalar(slot))) }
    }

    /// The first pass, which gives the sums of the squares of `p` and `u`.
    fn move_moments(&self, tensor: Parameter<'_>, work: usize) -> [f64; 2] {
        let Step { isa, moments, direction, .. } = self.step;
        let part = parallel::part_len(tensor.len(), GRAIN);
        parallel::sum(work, tensor.split(part), |part| {
            let State { cols, grad, p, m, v, noise, .. } = &mut State::new(&self.step, part);
            sum_blocks(cols.clone(), |cols| {
                let ahead = [[grad.ahead(0, cols.end), m.ahead(&cols)], [v.ahead(&cols), p.ahead(&cols)]];
                advance(isa, moments, ahead[0], grad.get(0, cols.clone()), [m.get(&cols), v.get(&cols)]);
                p.follow_copy(&cols);
                let noise = noise.draw(&cols);
                m.keep(&cols, noise);
                v.keep(&cols, noise);
                measure(isa, direction, ahead[1], [p.get(&cols), m.get(&cols), v.get(&cols)])
            })
        })
    }

    fn trust_ratio(&self, squares: [f64; 2]) -> f64 {
        match self.trust_bounds {
            Some([least, most]) if !squares.contains(&0.0) => {
                (squares[0] / squares[1]).sqrt().clamp(least, most)
            }
            _ => 1.0,
        }
    }

    /// The second pass.
    fn update(&self, tensor: Parameter<'_>, ratio: f64, work: usize) {
        let Step { isa, lr, direction, .. } = self.step;
        let part = parallel::part_len(tensor.len(), GRAIN);
        parallel::for_each(work, tensor.split(part), |part| {
            let State { cols, p, m, v, noise, .. } = &mut State::new(&self.step, part);
            for cols in blocks(cols.clone()) {
                let (size, ahead) = ((lr * ratio) as f32, [m.ahead(&cols), v.ahead(&cols)]);
                descend(isa, direction, size, ahead, [m.get(&cols), v.get(&cols)], p.get(&cols));
                p.keep(&cols, noise.draw(&cols));
            }
        });
    }
}

vectorized! {
    /// The sums of the squares of `p` and `u`.
    fn measure(direction: Direction, ahead: [Ahead; 2], state: [&[f32]; 3]) -> [f32; 2] {
        V::each_fetching(ahead, state, [], |[p, m, v], []| {
            let u = direction.at(p, m, v);
            [p * p, u * u]
        })
    }
}
