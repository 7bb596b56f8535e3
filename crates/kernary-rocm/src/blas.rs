//! rocBLAS on one device, for the kernels that multiply through it.

use std::sync::{Arc, Mutex, PoisonError};

use kernary_core::backend::Stream;
use kernary_core::{DType, Refusal, Result};
use kernary_simt::blas::Stored;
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

/// Refuses products of `dtype` that rocBLAS would get wrong on `cores`, or compute outside kernary's settings.
pub(crate) fn require_sound(cores: MatrixCores, dtype: DType) -> Result<(), Refusal> {
    if cores == MatrixCores::Cdna2 && dtype == DType::F16 {
        return Err(Refusal::new("would flush subnormal f16 values to zero on gfx90a"));
    }
    if rocblas::may_use_hipblaslt(cores) {
        return Err(Refusal::new(
            "would hand the product to hipBLASLt, which ignores that atomics are off; set ROCBLAS_USE_HIPBLASLT=0 \
             to prevent that",
        ));
    }
    Ok(())
}

/// The library's state, started by the first product.
pub(crate) struct Blas {
    architecture: String,
    usable: OnceCell<Result<()>>,
    instance: OnceCell<Mutex<Instance>>,
    context: Arc<Context>,
}

impl Blas {
    pub fn new(architecture: &str, context: Arc<Context>) -> Arc<Self> {
        let (usable, instance) = Default::default();
        Arc::new(Self { architecture: architecture.into(), usable, instance, context })
    }

    /// Refuses unless the library is there, with kernels for the device.
    pub fn require_usable(&self) -> Result<(), Refusal> {
        let usable = self.usable.get_or_init(|| rocblas::require_kernels(&self.architecture));
        usable.as_ref().copied().map_err(|error| Refusal::new(format!("cannot be used: {error}")))
    }

    /// Prepares a product of `matrices` that takes up to `scratch_limit` bytes.
    pub fn product(self: Arc<Self>, matrices: [Stored; 3], scratch_limit: usize) -> Result<Product> {
        {
            let _entered = self.context.enter()?;
            self.instance.get_or_try_init(|| Instance::new().map(Mutex::new))?;
        }
        let parts = (matrices[2].rows * matrices[2].columns).saturating_mul(MOST_PARTS * size_of::<f32>());
        let workspace_bytes = parts.min(MOST_WORKSPACE_BYTES).min(scratch_limit - WORKSPACE_ALIGNMENT);
        Ok(Product { matrices, workspace_bytes, blas: self })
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

pub(crate) struct Product {
    matrices: [Stored; 3],
    workspace_bytes: usize,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Product {
    pub fn scratch_bytes(&self) -> usize {
        WORKSPACE_ALIGNMENT + self.workspace_bytes
    }

    /// Queues `C = alpha · A·B + beta · C`.
    ///
    /// # Safety
    /// The `addresses` must hold the matrices, and `scratch` its [`scratch_bytes`](Self::scratch_bytes).
    pub unsafe fn launch(
        &self,
        addresses: [u64; 3],
        scalars: [f32; 2],
        scratch: u64,
        on: Stream,
    ) -> Result<()> {
        let Blas { instance, context, .. } = &*self.blas;
        let operands = [0, 1, 2].map(|i| (self.matrices[i], addresses[i] as Address));
        let workspace = scratch.next_multiple_of(WORKSPACE_ALIGNMENT as u64) as Address;
        let (_entered, stream) = (context.enter()?, context.stream(on));
        let mut instance =
            instance.get().expect("started by the build").lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller vouches for the matrices, and scratch has room for the aligned workspace.
        let queued =
            unsafe { instance.multiply(operands, scalars, (workspace, self.workspace_bytes), stream) };
        // Only the device's own queue is sure to outlive the instance.
        if matches!(on, Stream::Raw(_)) { queued.and(instance.leave_stream()) } else { queued }
    }
}
