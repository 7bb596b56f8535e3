//! Picking columns from rows: `top_k` and `sample`.

use std::cmp::Ordering;

use kernary_core::ops::{sample, top_k};
use kernary_core::{Fault, FaultKind, Result};

use super::attention::exponentiate;
use super::{CpuKernel, dense};
use crate::blocks::{load, store};
use crate::operands::{Matrix, Operands};
use crate::simd::{self, Isa};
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
        let (row, k) = (indices.rows().start, indices.cols().len());
        let given = row_of(isa, x, row)?;
        let order = |a: &usize, b: &usize| descending(&given[*a], &given[*b]).then(a.cmp(b));
        // Few columns beat the least of the best so far, so the list is seldom cut back.
        let (mut best, mut least) = (Vec::with_capacity(2 * k), None);
        for (column, value) in given.iter().enumerate() {
            if least.is_none_or(|least| descending(value, &least).is_lt()) {
                best.push(column);
                if best.len() == 2 * k {
                    least = Some(given[*best.select_nth_unstable_by(k - 1, order).1]);
                    best.truncate(k);
                }
            }
        }
        best.sort_unstable_by(order);
        indices
            .into_row::<i32>(row)
            .iter_mut()
            .zip(&best)
            .for_each(|(index, &column)| *index = column as i32);
        if let Some(mut values) = values {
            store(
                isa,
                &mut values,
                row,
                0..k,
                &Vec::from_iter(best[..k].iter().map(|&column| given[column])),
            );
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
        if !top.is_finite() || given.iter().fold(false, |found, logit| found | logit.is_nan()) {
            return Err(Fault::new(FaultKind::Logits, row as u64, 0, 0).into());
        }
        if temperature == 0.0 {
            *token = given.iter().position(|&logit| logit == top).unwrap_or(0) as i32;
            return Ok(());
        }
        let mut weights = Vec::from_iter(given.iter().map(|logit| (logit - top) / temperature));
        exponentiate(isa, &mut weights, 0.0);
        let cut = |weights: &mut [f32], floor: f32| {
            weights
                .iter_mut()
                .zip(&given)
                .for_each(|(weight, &logit)| *weight = if logit < floor { 0.0 } else { *weight });
        };
        if top_k < given.len() {
            cut(&mut weights, *given.clone().select_nth_unstable_by(top_k - 1, descending).1);
        }
        if top_p < 1.0 {
            let floor = nucleus(&given, &weights, top_p);
            cut(&mut weights, floor);
        }
        let (mut left, mut drawn) = (share * total(&weights), 0);
        for (column, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
            (drawn, left) = (if left >= 0.0 { column } else { drawn }, left - f64::from(weight));
        }
        *token = drawn as i32;
        Ok(())
    })
}

fn total(weights: &[f32]) -> f64 {
    weights.iter().map(|&weight| f64::from(weight)).sum()
}

/// The least logit that `top_p` keeps.
fn nucleus(logits: &[f32], weights: &[f32], top_p: f64) -> f32 {
    let whole = total(weights);
    // The tokens below this add up to less than is cut, so they need no sorting.
    let least = ((1.0 - top_p) * whole / logits.len() as f64).min(1.0) as f32;
    let mut likely = Vec::from_iter(logits.iter().zip(weights).filter(|(_, weight)| **weight >= least));
    likely.sort_unstable_by(|a, b| descending(a.0, b.0));
    let mut above = 0.0;
    let last = likely.iter().find(|(_, weight)| {
        above += f64::from(**weight);
        above >= top_p * whole
    });
    last.map_or(f32::NEG_INFINITY, |(logit, _)| **logit)
}
