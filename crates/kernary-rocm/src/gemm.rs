//! The dense product through rocBLAS.

use std::sync::{Arc, Mutex, PoisonError};

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, Problem, Slot, Stream};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, OP, SCRATCH_LIMIT};
use kernary_core::{DType, Refusal, Result};
use kernary_simt::blas::{Stored, arrange, graded};
use kernary_simt::device::NoDevice;
use once_cell::sync::OnceCell;

use crate::architecture::MatrixCores;
use crate::hip::Address;
use crate::rocblas::{self, Instance};
use crate::runtime::Context;

/// What a handle of rocBLAS's comes with.
const MOST_WORKSPACE_BYTES: usize = 32 << 20;
const WORKSPACE_ALIGNMENT: usize = 256;
/// The workspace holds an f32 result for each part that K is split into. rocBLAS makes do with what it is given.
const MOST_PARTS: usize = 32;

/// rocBLAS on one device, started by the first product.
struct Blas {
    usable: OnceCell<Result<()>>,
    instance: OnceCell<Mutex<Instance>>,
    context: Arc<Context>,
}

pub(crate) fn kernel(architecture: &str, cores: MatrixCores, context: Option<Arc<Context>>) -> KernelDef {
    let blas =
        context.map(|context| Arc::new(Blas { usable: OnceCell::new(), instance: OnceCell::new(), context }));
    let architecture = architecture.to_owned();
    // Not `device_alpha`: rocBLAS would wait for the stream and copy it to the host.
    KernelDef::new("gemm/rocblas", &OP, &[A, B, C, ALPHA, BETA, SCRATCH_LIMIT], move |p| {
        if cores == MatrixCores::Cdna2 && p.layout(A).dtype() == DType::F16 {
            return Err(Refusal::new("would flush subnormal f16 values to zero on gfx90a"));
        }
        if rocblas::may_use_hipblaslt(cores) {
            return Err(Refusal::new(
                "would hand the product to hipBLASLt, which ignores that atomics are off; set ROCBLAS_USE_HIPBLASLT=0 \
                 to prevent that",
            ));
        }
        let (slots, matrices) = arrange(p)?;
        let Some(blas) = blas.clone() else { return Ok(graded(Choice::new(|| Ok(NoDevice)), matrices)) };
        let usable = blas.usable.get_or_init(|| rocblas::require_kernels(&architecture));
        usable.as_ref().map_err(|error| Refusal::new(format!("cannot be used: {error}")))?;
        let workspace_bytes = workspace_bytes(p);
        let choice = Choice::new(move || {
            let _entered = blas.context.enter()?;
            blas.instance.get_or_try_init(|| Instance::new().map(Mutex::new))?;
            Ok(Product { slots, matrices, workspace_bytes, blas })
        });
        Ok(graded(choice, matrices))
    })
}

fn workspace_bytes(p: &Problem) -> usize {
    let limit = usize::try_from(p.integer(SCRATCH_LIMIT)).unwrap_or(usize::MAX) - WORKSPACE_ALIGNMENT;
    p.layout(C).len().saturating_mul(MOST_PARTS * size_of::<f32>()).min(MOST_WORKSPACE_BYTES).min(limit)
}

struct Product {
    slots: [Slot; 3],
    matrices: [Stored; 3],
    workspace_bytes: usize,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Product {
    fn scratch_bytes(&self) -> usize {
        WORKSPACE_ALIGNMENT + self.workspace_bytes
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let Blas { instance, context, .. } = &*self.blas;
        let operands = [0, 1, 2].map(|i| (self.matrices[i], frame.mem(self.slots[i]).address() as Address));
        let scalars = [ALPHA, BETA].map(|slot| frame.scalar(slot) as f32);
        let workspace = frame.scratch().address().next_multiple_of(WORKSPACE_ALIGNMENT as u64) as Address;
        let (_entered, stream) = (context.enter()?, context.stream(frame.stream()));
        let mut instance =
            instance.get().expect("started by the build").lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the frame matches the problem that the matrices describe, and scratch has room for the aligned
        // workspace.
        let queued =
            unsafe { instance.multiply(operands, scalars, (workspace, self.workspace_bytes), stream) };
        // Only the device's own queue is sure to outlive the instance.
        if matches!(frame.stream(), Stream::Raw(_)) { queued.and(instance.leave_stream()) } else { queued }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if let Some(instance) = self.instance.take() {
            self.context.clean_up(|_| {
                drop(instance);
                Ok(())
            });
        }
    }
}
