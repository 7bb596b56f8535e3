//! The grouped products. One group after another has its rows gathered in f32, and is then a dense product.

use std::ops::Range;

use kernary_core::backend::Slot;
use kernary_core::ops::families::Grouped;
use kernary_core::ops::{grouped_gemm, grouped_outer};
use kernary_core::{Fault, FaultKind, Result};

use super::gemm::{dense_product, for_each_tile};
use super::{CpuKernel, dense, index_below};
use crate::blocks::{Reader, load, pieces, store};
use crate::operands::{Matrix, Operands, Tile};
use crate::simd::Isa;
use crate::{memory, parallel};

pub(super) static GEMM: CpuKernel = {
    use grouped_gemm::*;
    CpuKernel {
        name: "grouped_gemm/tiles",
        op: &OP,
        last_slot: BIAS,
        accept: |p| dense(p, &[A, C, BIAS], &[ENDS, A_ROWS]),
        run: gemm,
    }
};

pub(super) static OUTER: CpuKernel = {
    use grouped_outer::*;
    CpuKernel {
        name: "grouped_outer/tiles",
        op: &OP,
        last_slot: B_ROWS,
        accept: |p| dense(p, &[A, B], &[ENDS, A_ROWS, B_ROWS]),
        run: outer,
    }
};

/// The most rows that are gathered at once where they need not all be.
const MOST_ROWS: usize = 4096;

/// A matrix, and the list of the rows to take from it if there is one.
#[derive(Clone, Copy)]
struct Factor<'a>(Matrix<'a>, Option<&'a [i32]>);

impl<'a> Factor<'a> {
    fn new(operands: &Operands<'a>, matrix: Slot, rows: Slot) -> Self {
        Self(operands.rows(matrix), operands.problem.has(rows).then(|| operands.slice(rows)))
    }

    fn len(self) -> usize {
        self.1.map_or(self.0.height(), <[i32]>::len)
    }

    fn gather(self, isa: Isa, places: Range<usize>) -> Result<Vec<f32>> {
        let (Self(matrix, listed), width) = (self, self.0.width());
        let mut gathered = memory::workspace(places.len() * width)?;
        parallel::for_each(
            gathered.len(),
            gathered.chunks_mut(width.max(1)).zip(places),
            |(values, place)| {
                if let Some(row) =
                    listed.map_or(Some(place), |rows| index_below(matrix.height(), rows[place].into()))
                {
                    load(isa, matrix, row, 0..width, values);
                }
            },
        );
        Ok(gathered)
    }
}

fn groups(ends: &[i32], rows: usize) -> impl Iterator<Item = Range<usize>> {
    ends.iter().scan(0, move |start, &end| {
        let end = usize::try_from(end).unwrap_or(0).clamp(*start, rows);
        Some(std::mem::replace(start, end)..end)
    })
}

/// A problem with nothing to compute has no faults.
fn check_ends(operands: &Operands<'_>, rows: usize) -> Result<()> {
    let slots = Grouped::of(operands.problem.op());
    let ends = operands.slice::<i32>(slots.ends);
    let is_bad = |&at: &usize| !(0..=rows as i32).contains(&ends[at]) || (at > 0 && ends[at] < ends[at - 1]);
    match (0..ends.len()).find(is_bad).filter(|_| !operands.problem.layout(slots.c).is_empty()) {
        Some(at) => Err(Fault::new(FaultKind::GroupEnd, at as u64, ends[at].into(), rows as i64 + 1).into()),
        None => Ok(()),
    }
}

/// `c = a · b + bias`, where `bias` is one row.
fn multiply(isa: Isa, a: Matrix<'_>, b: Matrix<'_>, bias: Option<Matrix<'_>>, c: Tile<'_>) -> Result<()> {
    let depth = a.width();
    for_each_tile(c, depth, &|mut c| {
        let (rows, cols) = (c.rows(), c.cols());
        let mut sums = dense_product(isa, a.part(rows.clone(), 0..depth), b.part(0..depth, cols.clone()))?;
        let mut bias = bias.map(|bias| Reader::new(isa, bias));
        let bias = bias.as_mut().map_or(&[][..], |bias| bias.get(0, cols.clone()));
        for (row, sums) in rows.zip(sums.chunks_exact_mut(cols.len())) {
            sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            store(isa, &mut c, row, cols.clone(), sums);
        }
        Ok(())
    })
}

/// Calls `product` with a group's number, some of its rows of `a`, and those of `c`. The rows of no group become zeros.
pub(super) fn for_each_group(
    isa: Isa,
    operands: &Operands<'_>,
    product: impl Fn(usize, Matrix<'_>, Tile<'_>) -> Result<()>,
) -> Result<()> {
    let slots = Grouped::of(operands.problem.op());
    let (a, mut c) = (Factor::new(operands, slots.a, slots.a_rows), operands.rows_mut(slots.c));
    let (width, mut end) = (c.cols().len(), 0);
    for (group, rows) in groups(operands.slice(slots.ends), a.len()).enumerate() {
        end = rows.end;
        for rows in pieces(rows, MOST_ROWS) {
            let gathered = a.gather(isa, rows.clone())?;
            product(group, Matrix::of(&gathered, [rows.len(), a.0.width()]), c.band(rows).renumbered())?;
        }
    }
    let rest = c.band(end..a.len()).renumbered();
    multiply(isa, Matrix::of(&[], [a.len() - end, 0]), Matrix::of(&[], [0, width]), None, rest)?;
    check_ends(operands, a.len())
}

fn gemm(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use grouped_gemm::*;
    let (b, bias) = (Vec::from_iter(operands.planes(B, [1, 2])), operands.optional(BIAS));
    for_each_group(isa, operands, |group, a, c| {
        multiply(isa, a, b[group], bias.map(|bias| bias.part(group..group + 1, c.cols())), c)
    })
}

fn outer(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use grouped_outer::*;
    let (a, b) = (Factor::new(operands, A, A_ROWS), Factor::new(operands, B, B_ROWS));
    for (rows, c) in groups(operands.slice(ENDS), a.len()).zip(operands.planes_mut(C, [1, 2])) {
        let (left, right) = (a.gather(isa, rows.clone())?, b.gather(isa, rows.clone())?);
        let [left, right] =
            [(&left, a), (&right, b)].map(|(values, it)| Matrix::of(values, [rows.len(), it.0.width()]));
        multiply(isa, left.transposed(), right, None, c)?;
    }
    check_ends(operands, a.len())
}
