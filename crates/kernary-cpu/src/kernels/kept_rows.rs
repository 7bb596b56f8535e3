//! Lists the rows that are not ignored. One label a row is too little work to share among threads.

use kernary_core::ops::kept_rows::{IGNORE_INDEX, KEPT_LABELS, LABELS, OP, PLACES, ROWS};
use kernary_core::{Fault, FaultKind, Result};

use super::{CpuKernel, dense};
use crate::operands::Operands;
use crate::simd::Isa;

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "kept_rows/serial",
    op: &OP,
    last_slot: IGNORE_INDEX,
    accept: |p| dense(p, &[], &[LABELS, ROWS, KEPT_LABELS, PLACES]),
    run,
};

fn run(_: Isa, operands: &Operands<'_>) -> Result<()> {
    let (labels, ignore_index) = (operands.indices(LABELS), operands.problem.integer(IGNORE_INDEX));
    let (rows, kept_labels) = (operands.slice_mut::<i32>(ROWS), operands.slice_mut::<i64>(KEPT_LABELS));
    let (bound, mut kept) = (rows.len(), 0);
    for (row, (label, place)) in labels.iter().zip(operands.slice_mut::<i32>(PLACES)).enumerate() {
        *place = bound as i32;
        if label != ignore_index {
            if kept < bound {
                (rows[kept], kept_labels[kept], *place) = (row as i32, label, kept as i32);
            }
            kept += 1;
        }
    }
    if kept > bound {
        kept_labels.fill(if ignore_index == -1 { -2 } else { -1 });
        return Err(Fault::new(FaultKind::KeptRows, 0, kept as i64, bound as i64).into());
    }
    let spare = if kept == 0 { 0 } else { rows[0] };
    rows[kept..].fill(spare);
    kept_labels[kept..].fill(ignore_index);
    Ok(())
}
