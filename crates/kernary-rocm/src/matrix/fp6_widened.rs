//! The FP6 product for many rows, in which rocBLAS multiplies by the widened weight.

use std::sync::Arc;

use kernary_core::Result;
use kernary_core::backend::{Frame, Kernel, KernelDef};
use kernary_core::ops::fp6_gemm::OP;
use kernary_simt::device::NoDevice;
use kernary_simt::fp6_gemm::{Product, SLOTS};
use kernary_simt::fp6_widened::{Chunk, Library, Plan};
use kernary_simt::{Arch, Gpu, Launch, Params, Recipe};

use super::{MatrixCores, for_cores, require_16_bits};
use crate::blas::{self, Blas};

/// The rows are those at which widening pays on NVIDIA's cards.
const ROCBLAS: Library = Library { too_few_rows: 256, in_fp8: false, adds_bias: false };
/// The blocks that share the tokens of a tile that must be multiplied again.
const MENDERS: usize = 16;

pub(super) fn kernel(gpu: &Gpu, cores: MatrixCores, blas: Option<Arc<Blas>>) -> KernelDef {
    gpu.kernel("fp6_gemm/rocblas", &OP, SLOTS, move |arch, p| {
        let product = Product::of(arch, p)?;
        require_16_bits(product.dtype())?;
        let plan = Plan::new(product, p, ROCBLAS)?;
        blas::require_sound(cores, product.dtype())?;
        blas.iter().try_for_each(|blas| blas.require_usable())?;
        let recipe = plan.recipe(arch, |widened, first| match blas.clone() {
            None => widened.then_library(|| Ok(NoDevice)),
            Some(blas) => widened.then_library(move || {
                Ok(Multiply { product: blas.product(plan.matrices(), usize::MAX)?, plan, first })
            }),
        });
        Ok(mend(recipe, arch, cores, product))
    })
}

fn mend(recipe: Recipe, arch: &Arch, cores: MatrixCores, product: Product) -> Recipe {
    let blocks = usize::from(product.has_block_scales()) * product.row_tiles() * MENDERS;
    let (source, launch) =
        (product.define(for_cores("fp6_mend.cu", cores)), Launch::new("fp6_mend", blocks, arch.wave));
    recipe.then(source, &[launch], Params::of(move |args| product.params(args)))
}

struct Multiply {
    product: blas::Product,
    plan: Plan,
    first: usize,
}

#[allow(unsafe_code)]
impl Kernel for Multiply {
    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes() + self.product.scratch_bytes()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let Chunk { matrices, workspace, .. } = self.plan.chunk(frame, self.first);
        // SAFETY: the frame matches the problem of the plan, the chunk lies within it, and scratch holds every part.
        unsafe { self.product.launch(matrices, [1.0, 0.0], workspace, frame.stream()) }
    }
}
