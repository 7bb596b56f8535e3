//! The dense product through rocBLAS.

use std::sync::Arc;

use kernary_core::Result;
use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, Slot};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, OP, SCRATCH_LIMIT};
use kernary_simt::blas::{arrange, graded};
use kernary_simt::device::NoDevice;

use crate::architecture::MatrixCores;
use crate::blas::{self, Blas, Product};

pub(crate) fn kernel(cores: MatrixCores, blas: Option<Arc<Blas>>) -> KernelDef {
    // Not `device_alpha`: rocBLAS would wait for the stream and copy it to the host.
    KernelDef::new("gemm/rocblas", &OP, &[A, B, C, ALPHA, BETA, SCRATCH_LIMIT], move |p| {
        blas::require_sound(cores, p.layout(A).dtype())?;
        let (slots, matrices) = arrange(p)?;
        let Some(blas) = blas.clone() else { return Ok(graded(Choice::new(|| Ok(NoDevice)), matrices)) };
        blas.require_usable()?;
        let limit = usize::try_from(p.integer(SCRATCH_LIMIT)).unwrap_or(usize::MAX);
        let choice = Choice::new(move || Ok(Gemm { slots, product: blas.product(matrices, limit)? }));
        Ok(graded(choice, matrices))
    })
}

struct Gemm {
    slots: [Slot; 3],
    product: Product,
}

#[allow(unsafe_code)]
impl Kernel for Gemm {
    fn scratch_bytes(&self) -> usize {
        self.product.scratch_bytes()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let addresses = self.slots.map(|slot| frame.mem(slot).address());
        let scalars = [ALPHA, BETA].map(|slot| frame.scalar(slot) as f32);
        // SAFETY: the frame matches the problem that the matrices describe.
        unsafe { self.product.launch(addresses, scalars, frame.scratch().address(), frame.stream()) }
    }
}
