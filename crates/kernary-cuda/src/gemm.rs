//! The dense product through cuBLASLt.

use std::sync::Arc;

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, Mem, Problem, Slot};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, DEVICE_ALPHA, OP, SCRATCH_LIMIT};
use kernary_core::{DType, Refusal, Result};
use kernary_simt::blas::{self, Stored, graded};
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

pub(crate) const SLOTS: &[Slot] = &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT];

pub(crate) fn kernel(capability: u32, blas: Option<Arc<Blas>>) -> KernelDef {
    KernelDef::new("gemm/cublaslt", &OP, SLOTS, move |p| {
        let (slots, matrices) = arrange(p, capability)?;
        let Some(blas) = blas.clone() else { return Ok(graded(Choice::new(|| Ok(NoDevice)), matrices)) };
        let (version, request) = (cublaslt::version()?, Request::new(p, matrices, slots.map(Place::Slot), 0));
        Ok(graded(Choice::new(move || request.build(blas)).of_library(version), matrices))
    })
}

pub(crate) fn arrange(p: &Problem, capability: u32) -> Result<([Slot; 3], [Stored; 3]), Refusal> {
    if p.layout(A).dtype() == DType::Bf16 && capability < AMPERE {
        return Err(Refusal::new(format!("needs sm_{AMPERE} or later for bf16")));
    }
    blas::arrange(p)
}

/// Where a launch finds a matrix.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Slot(Slot),
    Scratch(usize),
}

pub(crate) struct Request {
    description: Description,
    places: [Place; 3],
    /// Where its own part of scratch starts.
    start: usize,
}

impl Request {
    pub fn new(p: &Problem, [a, b, c]: [Stored; 3], places: [Place; 3], start: usize) -> Self {
        // For a beta of 1 that it can see, cuBLASLt rounds the product to 16 bits and then adds it to C.
        let would_round_twice = p.has(BETA) && p.layout(C).dtype() != DType::F32;
        let scalars_on_device = p.has(DEVICE_ALPHA) || would_round_twice;
        let limit = usize::try_from(p.integer(SCRATCH_LIMIT)).unwrap_or(usize::MAX);
        let workspace_limit = limit - start - HEADER_BYTES - WORKSPACE_ALIGNMENT;
        let description =
            Description { scalars_on_device, workspace_limit, ..Description::plain([a, b, c, c]) };
        Self { description, places, start }
    }

    pub fn build(self, blas: Arc<Blas>) -> Result<impl Kernel> {
        Ok(Product { matmul: blas.matmul(&self.description)?, request: self, blas })
    }
}

struct Product {
    matmul: Matmul,
    request: Request,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Product {
    fn scratch_bytes(&self) -> usize {
        self.request.start
            + match self.matmul.scratch_bytes() {
                0 if !self.request.description.scalars_on_device => 0,
                bytes => HEADER_BYTES + bytes,
            }
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (context, Request { description, places, start }) = (&self.blas.context, &self.request);
        let [a, b, c] = places.map(|place| match place {
            Place::Slot(slot) => frame.mem(slot).address(),
            Place::Scratch(offset) => frame.scratch().advance(offset).address(),
        });
        let [alpha, beta] = [ALPHA, BETA].map(|slot| frame.scalar(slot) as f32);

        let (scratch, stream) = (frame.scratch().advance(*start).address(), context.stream(frame.stream()));
        let (_entered, mut scalars) =
            (context.runtime().enter_for(stream)?, [&raw const alpha, &raw const beta]);
        // SAFETY: the frame matches the problem that the matmul describes, and scratch has room for the scalars and
        // the workspace.
        unsafe {
            if description.scalars_on_device {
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
