use kernary_core::backend::{Choice, Frame, Kernel, KernelDef};
use kernary_core::ops::embedding::{INDICES, OP, TABLE, Y};
use kernary_core::{DType, Fault, FaultKind, Refusal, Result, Rows};

use crate::memory::{elements, elements_mut};
use crate::queue::Queue;

pub fn define(queue: Queue) -> KernelDef {
    KernelDef::new("embedding/rows", &OP, &[TABLE, INDICES, Y], move |problem| {
        let dtype = problem.layout(INDICES).dtype();
        if dtype != DType::I64 {
            return Err(Refusal::new(format!("needs i64 indices, got {dtype}")));
        }
        problem.require_contiguous(&[INDICES])?;
        let (table_rows, y_rows) = (problem.rows(TABLE)?, problem.rows(Y)?);
        let (size, queue) = (problem.layout(Y).dtype().size(), queue.clone());
        Ok(Choice::new(move || Ok(Embedding { table_rows, y_rows, size, queue })))
    })
}

struct Embedding {
    table_rows: Rows,
    y_rows: Rows,
    /// Bytes an element. Rows are copied as bytes, which serves every dtype.
    size: usize,
    queue: Queue,
}

impl Kernel for Embedding {
    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let Self { table_rows, y_rows, size, .. } = *self;
        let (table, indices, y) = (frame.mem(TABLE), frame.mem(INDICES), frame.mem(Y));
        self.queue.launch(frame, move || {
            let (entries, mut first_fault) = (table_rows.count as i64, None);
            // SAFETY: there is an i64 for each row of `y`.
            for (row, &index) in unsafe { elements::<i64>(indices, 0, y_rows.count) }.iter().enumerate() {
                // SAFETY: the row is in `y`, which overlaps no input.
                let y = unsafe { elements_mut::<u8>(y, row * y_rows.stride * size, y_rows.width * size) };
                if (0..entries).contains(&index) {
                    let start = index as usize * table_rows.stride * size;
                    // SAFETY: the index is within the table.
                    y.copy_from_slice(unsafe { elements(table, start, y.len()) });
                } else {
                    y.fill(0);
                    first_fault.get_or_insert(Fault::new(FaultKind::Index, row as u64, index, entries));
                }
            }
            first_fault
        })
    }
}
