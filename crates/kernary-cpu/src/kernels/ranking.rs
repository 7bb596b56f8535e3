//! Picking columns from rows: `top_k` and `sample`.

use std::cmp::Ordering;

use kernary_core::ops::{sample, top_k};
use kernary_core::{Fault, FaultKind, Result};

use super::attention::exponentiate;
use super::{CpuKernel, dense};
use crate::blocks::{BLOCK, Reader, blocks, load, store};
use crate::operands::{Matrix, Operands};
use crate::simd::{self, Isa, LANES, Vector, vectorized};
use crate::{memory, parallel};

pub(super) static TOP_K: CpuKernel = {
    use top_k::*;
    CpuKernel {
        name: "top_k/select",
        op: &OP,
        last_slot: VALUES,
        accept: |p| dense(p, &[X, INDICES, VALUES], &[]),
        run: rank,
    }
};

pub(super) static SAMPLE: CpuKernel = {
    use sample::*;
    CpuKernel {
        name: "sample/select",
        op: &OP,
        last_slot: SEED,
        accept: |p| dense(p, &[LOGITS], &[COUNTERS, TOKENS]),
        run: draw,
    }
};

/// The columns that `top_k` can skip at once.
const RUN: usize = 4 * LANES;

/// How finely `top_p` sorts scaled logits into bins, and how many there are. The last takes all that are lower.
const BINS_PER_UNIT: f32 = 64.0;
const BINS: usize = 2048;

fn row_of(isa: Isa, matrix: Matrix<'_>, row: usize) -> Result<Vec<f32>> {
    let mut values = memory::workspace(matrix.width())?;
    load(isa, matrix, row, 0..matrix.width(), &mut values);
    Ok(values)
}

/// Greatest first, and NaN before all.
fn descending(a: &f32, b: &f32) -> Ordering {
    b.partial_cmp(a).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan()))
}

fn rank(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use top_k::*;
    let (x, values) =
        (operands.rows(X), parallel::or_none(operands.optional_mut(VALUES).map(|all| all.bands(1))));
    parallel::try_for_each(x.len(), operands.rows_mut(INDICES).bands(1).zip(values), |(indices, values)| {
        let (row, k, width) = (indices.rows().start, indices.cols().len(), x.width());
        let order = |a: &(usize, f32), b: &(usize, f32)| descending(&a.1, &b.1).then(a.0.cmp(&b.0));
        // Few columns beat the least of the best so far, so most runs are skipped, and the list is seldom cut back.
        let (mut x, mut best, mut least) = (Reader::new(isa, x), Vec::with_capacity(2 * k), None);
        for cols in blocks(0..width) {
            for (run, first) in x.get(row, cols.clone()).chunks(RUN).zip(cols.step_by(RUN)) {
                if least.is_some_and(|least| are_at_most(isa, run, least)) {
                    continue;
                }
                for (column, &value) in (first..).zip(run) {
                    if least.is_none_or(|least| descending(&value, &least).is_lt()) {
                        best.push((column, value));
                        if best.len() == 2 * k {
                            least = Some(best.select_nth_unstable_by(k - 1, order).1.1);
                            best.truncate(k);
                        }
                    }
                }
            }
        }
        best.sort_unstable_by(order);
        indices
            .into_row::<i32>(row)
            .iter_mut()
            .zip(&best)
            .for_each(|(index, &(column, _))| *index = column as i32);
        if let Some(mut values) = values {
            store(isa, &mut values, row, 0..k, &Vec::from_iter(best[..k].iter().map(|&(_, value)| value)));
        }
        Ok(())
    })
}

fn draw(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use sample::*;
    let (logits, op) = (operands.rows(LOGITS), Arguments(operands.problem));
    let (temperature, top_p) = (operands.scalar(TEMPERATURE) as f32, operands.scalar(TOP_P));
    let (top_k, seed) = (usize::try_from(op.top_k()).unwrap_or(usize::MAX), op.seed());
    let tasks =
        operands.slice_mut::<i32>(COUNTERS).iter_mut().zip(operands.slice_mut::<i32>(TOKENS)).enumerate();
    parallel::try_for_each(logits.len(), tasks, |(row, (counter, token))| {
        let (given, share) = (row_of(isa, logits, row)?, f64::from(uniform(seed, *counter, row)));
        let top = simd::max(isa, &given);
        (*counter, *token) = (counter.wrapping_add(1), 0);
        if !top.is_finite() || !are_at_most(isa, &given, top) {
            return Err(Fault::new(FaultKind::Logits, row as u64, 0, 0).into());
        }
        if temperature == 0.0 {
            *token = given.iter().position(|&logit| logit == top).unwrap_or(0) as i32;
            return Ok(());
        }
        let mut weights = Vec::from_iter(given.iter().map(|logit| (logit - top) / temperature));
        let bins = (top_p < 1.0).then(|| bins_of(isa, &weights));
        exponentiate(isa, &mut weights, 0.0);
        if top_k < given.len() {
            cut(isa, *given.clone().select_nth_unstable_by(top_k - 1, descending).1, &given, &mut weights);
        }
        if let Some(bins) = bins {
            cut(isa, nucleus(&given, &weights, &bins, top_p), &given, &mut weights);
        }
        let totals = Vec::from_iter(weights.chunks(BLOCK).map(|block| total(isa, block)));
        let (block, left) = passing(share * totals.iter().sum::<f64>(), totals);
        let (column, _) =
            passing(left, weights[block * BLOCK..].iter().take(BLOCK).map(|&weight| weight.into()));
        *token = (block * BLOCK + column) as i32;
        Ok(())
    })
}

/// The first of `weights` at which their running total passes `goal`, or else the last that is not 0. With it comes
/// what the earlier ones leave of `goal`.
fn passing(mut goal: f64, weights: impl IntoIterator<Item = f64>) -> (usize, f64) {
    let mut found = (0, goal);
    for (at, weight) in weights.into_iter().enumerate().filter(|(_, weight)| *weight > 0.0) {
        (found, goal) = ((at, goal), goal - weight);
        if goal < 0.0 {
            break;
        }
    }
    found
}

/// The least logit that `top_p` keeps. Only the bin that holds it is sorted.
fn nucleus(logits: &[f32], weights: &[f32], bins: &[u16], top_p: f64) -> f32 {
    let mut totals = [0.0; BINS];
    bins.iter().zip(weights).for_each(|(&bin, &weight)| totals[usize::from(bin) % BINS] += f64::from(weight));
    // A token is cut once the total above it reaches the share, so the last one kept passes anything less.
    let (last, left) = passing((top_p * totals.iter().sum::<f64>()).next_down(), totals);
    let members = bins.iter().enumerate().filter(|(_, bin)| usize::from(**bin) == last);
    let mut members = Vec::from_iter(members.map(|(column, _)| (logits[column], weights[column])));
    members.sort_unstable_by(|a, b| descending(&a.0, &b.0));
    members[passing(left, members.iter().map(|&(_, weight)| weight.into())).0].0
}

vectorized! {
    /// False if any is NaN.
    fn are_at_most(values: &[f32], limit: f32) -> bool {
        values.iter().fold(true, |all, &value| all & (value <= limit))
    }

    fn bins_of(scaled: &[f32]) -> Vec<u16> {
        // Adding this leaves a whole number in the low bits.
        const ROUNDER: f32 = (1 << 23) as f32;
        let mut bins = vec![0; scaled.len()];
        for (bin, logit) in bins.iter_mut().zip(scaled) {
            *bin = ((logit * -BINS_PER_UNIT).min((BINS - 1) as f32) + ROUNDER).to_bits() as u16;
        }
        bins
    }

    fn cut(floor: f32, logits: &[f32], weights: &mut [f32]) {
        V::each([logits], [weights], |[logit], [weight]| *weight = *weight * logit.if_below(V::splat(floor), V::zero(), V::splat(1.0)));
    }

    fn total(weights: &[f32]) -> f64 {
        let mut sums = [0.0; LANES];
        let (whole, last) = weights.as_chunks::<LANES>();
        for lanes in whole {
            sums.iter_mut().zip(lanes).for_each(|(sum, &weight)| *sum += f64::from(weight));
        }
        sums.into_iter().chain(last.iter().map(|&weight| weight.into())).sum()
    }
}
