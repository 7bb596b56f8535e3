//! Weighted sums of a table's rows: a task for some sums, a block of columns at a time.

use kernary_core::Result;
use kernary_core::ops::gather_sum::*;

use super::{CpuKernel, dense, index_below};
use crate::blocks::{BLOCK, Reader, Writer};
use crate::operands::Operands;
use crate::parallel::{self, rows_per_task};
use crate::simd::Isa;

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "gather_sum/blocks",
    op: &OP,
    last_slot: WEIGHTS,
    accept: |p| dense(p, &[TABLE, Y], &[ROWS, WEIGHTS]),
    run,
};

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let (table, y, terms) =
        (operands.rows(TABLE), operands.rows_mut(Y), operands.problem.layout(ROWS).shape()[1]);
    let (rows, weights) = (operands.slice::<i32>(ROWS), operands.slice::<f32>(WEIGHTS));
    let size = [rows_per_task(table.width().min(BLOCK).saturating_mul(terms)), BLOCK];
    parallel::for_each(y.len().saturating_mul(terms), y.split(size), |y| {
        let (sums, cols) = (y.rows(), y.cols());
        let (mut reader, mut y) = (Reader::new(isa, table), Writer::new(isa, y));
        for sum in sums {
            y.put(sum, cols.clone(), |totals| {
                totals.fill(0.0);
                for (term, &row) in rows.iter().enumerate().skip(sum * terms).take(terms) {
                    let Some(row) = index_below(table.height(), row.into()) else { continue };
                    let (weight, values) = (weights.get(term).unwrap_or(&1.0), reader.get(row, cols.clone()));
                    totals.iter_mut().zip(values).for_each(|(total, value)| *total += weight * value);
                }
            });
        }
    });
    Ok(())
}
