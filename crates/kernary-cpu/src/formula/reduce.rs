//! Reductions over a tile, and the broadcast that undoes one. Running results are f64, so a long sum is as accurate
//! as a short one.

use kernary_core::formula::lowering::Reduction;

use crate::simd::{LANES, Vector, specialized, vectorized};

/// Rows with fewer elements cost less one element at a time than combining a vector's lanes does.
const FEW: usize = 8;

pub(super) fn identity(reduction: Reduction) -> f64 {
    match reduction {
        Reduction::Sum => 0.0,
        Reduction::Max => f64::NEG_INFINITY,
    }
}

#[inline(always)]
pub(super) fn combine<T: PartialOrd + std::ops::Add<Output = T>>(reduction: Reduction, a: T, b: T) -> T {
    match reduction {
        Reduction::Sum => a + b,
        Reduction::Max if a > b => a,
        Reduction::Max => b,
    }
}

vectorized! {
    /// Combines each of `totals` with a row of `width` terms. `terms` may go on beyond the last row.
    pub(super) fn along_rows(reduction: Reduction, terms: &[f32], width: usize, totals: &mut [f64]) {
        let identity = V::splat(identity(reduction) as f32);
        specialized!(reduction == Reduction::Sum, if width < FEW {
            for col in 0..width {
                for (total, &term) in totals.iter_mut().zip(terms[col..].iter().step_by(width)) {
                    *total = combine(reduction, *total, term.into());
                }
            }
        } else {
            for (row, total) in totals.iter_mut().enumerate() {
                let (whole, last) = terms[row * width..].split_at(width / LANES * LANES);
                let mut lanes = V::load(last).first(width % LANES, identity);
                for terms in whole.as_chunks().0 {
                    let terms = V::from_array(*terms);
                    lanes = if reduction == Reduction::Sum { lanes + terms } else { lanes.max(terms) };
                }
                *total = combine(reduction, *total, lanes.reduce(|a, b| combine(reduction, a, b)).into());
            }
        });
    }

    /// Combines each of `totals` with one term.
    pub(super) fn pairwise(reduction: Reduction, terms: &[f32], totals: &mut [f64]) {
        specialized!(reduction == Reduction::Sum, for (total, &term) in totals.iter_mut().zip(terms) {
            *total = combine(reduction, *total, term.into());
        });
    }

    /// Fills a row of `width` with each of `values`. What `rows` has beyond the last may change too.
    pub(super) fn broadcast(values: &[f32], width: usize, rows: &mut [f32]) {
        for (row, &value) in values.iter().enumerate() {
            // A vector that runs into the next row is overwritten by that one's.
            for vector in 0..width.div_ceil(LANES) {
                V::splat(value).store(&mut rows[row * width + vector * LANES..]);
            }
        }
    }
}
