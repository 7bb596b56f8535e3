//! A dense product as a BLAS library takes it, with column-major matrices.

use kernary_core::backend::{Choice, Operand, Problem, Slot};
use kernary_core::ops::gemm::{A, B, C};
use kernary_core::{DType, Grade, Layout, Refusal};

/// A column-major matrix as it is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stored {
    /// The elements' type.
    pub dtype: DType,
    /// The length of a column. Like `columns` and `leading`, it fits an `i32`.
    pub rows: usize,
    /// The number of columns.
    pub columns: usize,
    /// Elements from one column's start to the next.
    pub leading: usize,
    /// Whether the product uses its transpose.
    pub is_transposed: bool,
    /// The bytes that each column's start is aligned to.
    pub alignment: usize,
}

/// `operand`, or with `transpose` its transpose, as a column-major matrix or the transpose of one.
pub fn stored(operand: Operand, transpose: bool) -> Option<Stored> {
    let Operand { layout, alignment, .. } = operand;
    [false, true].into_iter().find_map(|is_transposed| {
        let down = usize::from(transpose != is_transposed);
        let (rows, columns) = (layout.shape()[down], layout.shape()[1 - down]);
        let leading = if columns == 1 { rows } else { layout.strides()[1 - down] };
        let is_dense = (rows == 1 || layout.strides()[down] == 1) && leading >= rows;
        let fits = leading.max(columns) <= i32::MAX as usize;
        // Each column's start counts, not only the first's.
        let alignment = alignment.min(1 << (leading.max(1) * layout.dtype().size()).trailing_zeros());
        (is_dense && fits).then_some(Stored {
            dtype: layout.dtype(),
            rows,
            columns,
            leading,
            is_transposed,
            alignment,
        })
    })
}

/// The operands of a `gemm` in BLAS's order. A row-major C is its own transpose there, so that computes `Bᵀ·Aᵀ`.
pub fn arrange(p: &Problem) -> Result<([Slot; 3], [Stored; 3]), Refusal> {
    arrange_batch(p, [A, B, C])
}

/// The same for any slots. Of a batch it describes each matrix.
pub fn arrange_batch(p: &Problem, [a, b, c]: [Slot; 3]) -> Result<([Slot; 3], [Stored; 3]), Refusal> {
    if p.layout(a).is_empty() || p.layout(b).is_empty() {
        return Err(Refusal::new("needs matrices that are not empty"));
    }
    let of = |slot: Slot, transpose| {
        let (mut matrix, layout) = (p.operands(slot)[0], p.layout(slot));
        if let [step, strides @ ..] = layout.strides()
            && strides.len() == 2
        {
            matrix.alignment = 1 << (matrix.alignment | (step * layout.dtype().size())).trailing_zeros();
            matrix.layout =
                Layout::strided(layout.dtype(), &layout.shape()[1..], strides).expect("part of a layout");
        }
        stored(matrix, transpose).ok_or_else(|| {
            Refusal::new(format!(
                "needs {slot} to have dense rows or columns that do not overlap, got {}",
                p.layout(slot)
            ))
        })
    };
    let is_row_major = !of(c, true)?.is_transposed;
    let slots = if is_row_major { [b, a, c] } else { [a, b, c] };
    Ok((slots, [of(slots[0], is_row_major)?, of(slots[1], is_row_major)?, of(c, is_row_major)?]))
}

/// The advice for an unaligned product.
pub const ALIGN: &str = "is faster if each matrix and its stride are aligned to 16 bytes";

/// The vendors' fast kernels load 16 bytes at a time.
pub fn graded(choice: Choice, matrices: [Stored; 3]) -> Choice {
    match matrices.iter().all(|matrix| matrix.alignment >= 16 || matrix.columns == 1) {
        true => choice.graded(Grade::Tuned, None),
        false => choice.graded(Grade::Portable, Some(ALIGN)),
    }
}
