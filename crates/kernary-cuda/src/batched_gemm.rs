//! A batch of dense products through cuBLASLt.

use std::sync::Arc;

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, Slot};
use kernary_core::ops::batched_gemm::{A, ALPHA, B, C, OP};
use kernary_core::{DType, Refusal, Result};
use kernary_simt::blas::{arrange_batch, graded};
use kernary_simt::device::NoDevice;

use crate::architecture::AMPERE;
use crate::cublaslt::{self, Addresses, Description, Matmul};
use crate::gemm::Blas;

/// With `beta` it may round twice, so that is left to a `gemm` for each matrix.
pub(crate) fn kernel(capability: u32, blas: Option<Arc<Blas>>) -> KernelDef {
    KernelDef::new("batched_gemm/cublaslt", &OP, &[A, B, C, ALPHA], move |p| {
        if p.layout(A).dtype() == DType::Bf16 && capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later for bf16")));
        }
        let (slots, matrices @ [a, b, c]) = arrange_batch(p, [A, B, C])?;
        let count =
            p.layout(A).shape()[0].try_into().map_err(|_| Refusal::new("needs fewer than 2³¹ matrices"))?;
        let Some(blas) = blas.clone() else { return Ok(graded(Choice::new(|| Ok(NoDevice)), matrices)) };
        let strides = [0, 1, 2, 2].map(|operand| p.layout(slots[operand]).strides()[0] as i64);
        let description = Description { batch: Some((count, strides)), ..Description::plain([a, b, c, c]) };
        let choice = Choice::new(move || Ok(Batch { matmul: blas.matmul(&description)?, slots, blas }));
        Ok(graded(choice.of_library(cublaslt::version()?), matrices))
    })
}

struct Batch {
    matmul: Matmul,
    slots: [Slot; 3],
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Batch {
    fn scratch_bytes(&self) -> usize {
        self.matmul.scratch_bytes()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let [a, b, c] = self.slots.map(|slot| frame.mem(slot).address());
        let (alpha, beta, stream) =
            (frame.scalar(ALPHA) as f32, 0f32, self.blas.context.stream(frame.stream()));
        let (scalars, scratch) = ([&raw const alpha, &raw const beta], frame.scratch().address());
        let addresses = Addresses { matrices: [a, b, c, c], scalars, epilogue: [0; 3], scratch };
        let _entered = self.blas.context.runtime().enter_for(stream)?;
        // SAFETY: the frame matches the problem that the matmul describes, and scratch holds the workspace.
        unsafe { self.matmul.launch(self.blas.instance(), addresses, stream.cast()) }
    }
}
