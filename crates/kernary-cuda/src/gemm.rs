//! The dense product through cuBLASLt.

use std::sync::Arc;

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, Mem, Slot};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, DEVICE_ALPHA, OP, SCRATCH_LIMIT};
use kernary_core::{DType, Refusal, Result};
use kernary_simt::blas::{arrange, graded};
use kernary_simt::device::NoDevice;
use once_cell::sync::OnceCell;

use crate::architecture::AMPERE;
use crate::cublaslt::{self, Addresses, Description, Instance, Matmul, WORKSPACE_ALIGNMENT};
use crate::driver::call;
use crate::runtime::Context;

/// Scratch starts with alpha and beta, in case they must be on the device.
const HEADER_BYTES: usize = 2 * size_of::<f32>();

/// cuBLASLt on one device, started by the first product.
pub(crate) struct Blas {
    instance: OnceCell<Instance>,
    pub context: Arc<Context>,
}

impl Blas {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { instance: OnceCell::new(), context })
    }

    pub fn matmul(&self, description: &Description) -> Result<Matmul> {
        let _entered = self.context.enter()?;
        Matmul::new(self.instance.get_or_try_init(Instance::new)?, description)
    }

    pub fn instance(&self) -> &Instance {
        self.instance.get().expect("started by the build")
    }
}

pub(crate) fn kernel(capability: u32, blas: Option<Arc<Blas>>) -> KernelDef {
    KernelDef::new("gemm/cublaslt", &OP, &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT], move |p| {
        if p.layout(A).dtype() == DType::Bf16 && capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later for bf16")));
        }
        let (slots, matrices) = arrange(p)?;
        let Some(blas) = blas.clone() else { return Ok(graded(Choice::new(|| Ok(NoDevice)), matrices)) };
        let version = cublaslt::version()?;
        // For a beta of 1 that it can see, cuBLASLt rounds the product to 16 bits and then adds it to C.
        let would_round_twice = p.has(BETA) && p.layout(C).dtype() != DType::F32;
        let scalars_on_device = p.has(DEVICE_ALPHA) || would_round_twice;
        let workspace_limit = usize::try_from(p.integer(SCRATCH_LIMIT)).unwrap_or(usize::MAX)
            - HEADER_BYTES
            - WORKSPACE_ALIGNMENT;
        let [a, b, c] = matrices;
        let description =
            Description { scalars_on_device, workspace_limit, ..Description::plain([a, b, c, c]) };
        let choice = Choice::new(move || {
            Ok(Product { matmul: blas.matmul(&description)?, slots, scalars_on_device, blas })
        });
        Ok(graded(choice.of_library(version), matrices))
    })
}

struct Product {
    matmul: Matmul,
    slots: [Slot; 3],
    scalars_on_device: bool,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Product {
    fn scratch_bytes(&self) -> usize {
        match self.matmul.scratch_bytes() {
            0 if !self.scalars_on_device => 0,
            bytes => HEADER_BYTES + bytes,
        }
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (context, [a, b, c]) = (&self.blas.context, self.slots.map(|slot| frame.mem(slot).address()));
        let [alpha, beta] = [ALPHA, BETA].map(|slot| frame.scalar(slot) as f32);

        let (scratch, stream) = (frame.scratch().address(), context.stream(frame.stream()));
        let (_entered, mut scalars) =
            (context.runtime().enter_for(stream)?, [&raw const alpha, &raw const beta]);
        // SAFETY: the frame matches the problem that the matmul describes, and scratch has room for the scalars and
        // the workspace.
        unsafe {
            if self.scalars_on_device {
                let put = |address, value: f32| {
                    call!(cuMemsetD32Async(address, value.to_bits(), 1, stream.cast())).map(|()| address)
                };
                let alpha = match frame.mem(DEVICE_ALPHA) {
                    Mem::NULL => put(scratch, alpha)?,
                    given => given.address(),
                };
                scalars = [alpha, put(scratch + size_of::<f32>() as u64, beta)?]
                    .map(|address| address as *const f32);
            }
            let addresses = Addresses {
                matrices: [a, b, c, c],
                scalars,
                epilogue: [0; 3],
                scratch: scratch + HEADER_BYTES as u64,
            };
            self.matmul.launch(self.blas.instance(), addresses, stream.cast())
        }
    }
}
