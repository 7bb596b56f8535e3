//! The dense product through cuBLASLt.

use std::sync::Arc;

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, Operand, Problem, Slot};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, OP};
use kernary_core::{DType, Error, Refusal, Result};
use once_cell::sync::OnceCell;

use crate::architecture::AMPERE;
use crate::context::Context;
use crate::cublaslt::{self, Instance, Matmul, Stored, WORKSPACE_ALIGNMENT};

/// cuBLASLt on one device, started by the first product.
struct Blas {
    instance: OnceCell<Instance>,
    context: Arc<Context>,
}

pub(crate) fn kernel(capability: u32, context: Option<Arc<Context>>) -> KernelDef {
    let blas = context.map(|context| Arc::new(Blas { instance: OnceCell::new(), context }));
    KernelDef::new("gemm/cublaslt", &OP, &[A, B, C, ALPHA, BETA], move |p| {
        if p.layout(A).dtype() == DType::Bf16 && capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later for bf16")));
        }
        let (slots, matrices) = arrange(p)?;
        let Some(blas) = blas.clone() else { return Ok(Choice::new(|| Ok(NoDevice))) };
        cublaslt::require().map_err(|error| Refusal::new(format!("cannot be used: {error}")))?;
        Ok(Choice::new(move || {
            let _entered = blas.context.enter()?;
            let matmul = Matmul::new(blas.instance.get_or_try_init(Instance::new)?, matrices)?;
            Ok(Product { matmul, slots, blas })
        }))
    })
}

/// `operand`, or with `transpose` its transpose, as a column-major matrix or the transpose of one.
fn stored(operand: Operand, transpose: bool) -> Option<Stored> {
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

/// The operands in cuBLASLt's order. A row-major C is its own transpose there, so that computes `Bᵀ·Aᵀ`.
fn arrange(p: &Problem) -> Result<([Slot; 3], [Stored; 3]), Refusal> {
    if p.layout(A).is_empty() || p.layout(B).is_empty() {
        return Err(Refusal::new("needs matrices that are not empty"));
    }
    let of = |slot: Slot, transpose| {
        stored(p.operands(slot)[0], transpose).ok_or_else(|| {
            Refusal::new(format!(
                "needs {slot} to have dense rows or columns that do not overlap, got {}",
                p.layout(slot)
            ))
        })
    };
    let is_row_major = !of(C, true)?.is_transposed;
    let slots = if is_row_major { [B, A, C] } else { [A, B, C] };
    Ok((slots, [of(slots[0], is_row_major)?, of(slots[1], is_row_major)?, of(C, is_row_major)?]))
}

struct Product {
    matmul: Matmul,
    slots: [Slot; 3],
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Product {
    fn scratch_bytes(&self) -> usize {
        match self.matmul.workspace_bytes() {
            0 => 0,
            bytes => bytes + WORKSPACE_ALIGNMENT,
        }
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (context, instance) =
            (&self.blas.context, self.blas.instance.get().expect("started by the build"));
        let addresses = self.slots.map(|slot| frame.mem(slot).address());
        let scalars = [ALPHA, BETA].map(|slot| frame.scalar(slot) as f32);
        let workspace = frame.scratch().address().next_multiple_of(WORKSPACE_ALIGNMENT as u64);
        let _entered = context.enter()?;
        // SAFETY: the frame matches the problem that the matmul describes, and scratch has room to align.
        unsafe { self.matmul.launch(instance, addresses, scalars, workspace, context.stream(frame.stream())) }
    }
}

/// What a named target builds: there is nothing to compile.
struct NoDevice;

#[allow(unsafe_code)]
impl Kernel for NoDevice {
    unsafe fn launch(&self, _: &Frame<'_>) -> Result<()> {
        Err(Error::unavailable("a launch", "a named target has no device"))
    }
}
