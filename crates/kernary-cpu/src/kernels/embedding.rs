//! Embedding lookup and its gradient.
//!
//! The gradient sorts the positions by index, so that each row of the table is summed by one task, in order.

use kernary_core::ops::{embedding as forward, embedding_backward as backward};
use kernary_core::{Fault, FaultKind, Result};

use super::copy::copy_bits;
use super::{CpuKernel, Needs, dense, index_below};
use crate::blocks::{BLOCK, Reader, Writer, blocks};
use crate::column_sums::{accumulate, round};
use crate::operands::{Indices, Operands};
use crate::parallel::{self, rows_per_task};
use crate::simd::Isa;

pub(super) static FORWARD: CpuKernel = {
    use forward::{INDICES, OP, TABLE, Y};
    CpuKernel {
        name: "embedding/rows",
        op: &OP,
        last_slot: Y,
        accept: |p| dense(p, &[TABLE, Y], &[INDICES]),
        run: look_up,
    }
};

pub(super) static BACKWARD: CpuKernel = {
    use backward::{ACCUMULATE, DTABLE, DY, INDICES, OP};
    CpuKernel {
        name: "embedding_backward/sorted",
        op: &OP,
        last_slot: ACCUMULATE,
        accept: |p| {
            dense(p, &[DY, DTABLE], &[INDICES])?;
            Ok(Needs::scratch::<Use>(p.layout(INDICES).len()))
        },
        run: sum_uses,
    }
};

/// A row of the table, and a position that looks it up.
type Use = [usize; 2];

fn check(indices: Indices<'_>, positions: usize, entries: usize) -> Result<()> {
    let bad = (0..positions).find(|&position| index_below(entries, indices.get(position)).is_none());
    bad.map_or(Ok(()), |at| {
        Err(Fault::new(FaultKind::Index, at as u64, indices.get(at), entries as i64).into())
    })
}

fn look_up(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use forward::{INDICES, TABLE, Y};
    let (table, indices, y) = (operands.rows(TABLE), operands.indices(INDICES), operands.rows_mut(Y));
    let (positions, width) = (y.rows().len(), table.width());
    parallel::for_each(y.len(), y.bands(rows_per_task(width)), |y| {
        for y in y.bands(1) {
            let position = y.rows().start;
            match index_below(table.height(), indices.get(position)) {
                Some(entry) => copy_bits(table.part(entry..entry + 1, 0..width), y),
                None => {
                    let mut y = Writer::new(isa, y);
                    blocks(0..width).for_each(|cols| y.put(position, cols, |values| values.fill(0.0)));
                }
            }
        }
    });
    check(indices, positions, table.height())
}

fn sum_uses(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use backward::{ACCUMULATE, DTABLE, DY, INDICES};
    let (dy, indices, dtable) = (operands.rows(DY), operands.indices(INDICES), operands.rows_mut(DTABLE));
    let (entries, adds) = (dtable.rows().len(), operands.flag(ACCUMULATE));

    let uses = operands.scratch::<Use>();
    for (position, slot) in uses.iter_mut().enumerate() {
        *slot = [index_below(entries, indices.get(position)).unwrap_or(usize::MAX), position];
    }
    uses.sort_unstable();

    let (uses, work) = (&*uses, dy.len().saturating_add(dtable.len()));
    parallel::for_each(work, dtable.split([rows_per_task(dy.width().min(BLOCK)), BLOCK]), |dtable| {
        let (rows, cols) = (dtable.rows(), dtable.cols());
        let (mut dy, mut dtable) = (Reader::new(isa, dy), Writer::new(isa, dtable));
        let totals = &mut [0.0; BLOCK][..cols.len()];
        let mut later = &uses[uses.partition_point(|&[entry, _]| entry < rows.start)..];
        for row in rows {
            let own;
            (own, later) = later.split_at(later.iter().take_while(|&&[entry, _]| entry == row).count());
            if own.is_empty() {
                if !adds {
                    dtable.put(row, cols.clone(), |values| values.fill(0.0));
                }
                continue;
            }
            totals.fill(0.0);
            own.iter().for_each(|&[_, position]| accumulate(isa, dy.get(position, cols.clone()), totals));
            dtable.update(row, cols.clone(), |values| {
                if adds {
                    accumulate(isa, values, totals);
                }
                round(totals, values);
            });
        }
    });
    check(indices, dy.height(), entries)
}
