//! The FP6 product for many rows, in which cuBLASLt multiplies by the widened weight.

use std::sync::Arc;

use kernary_core::backend::{Frame, Kernel, KernelDef};
use kernary_core::ops::fp6_gemm::OP;
use kernary_core::{Grade, Refusal, Result};
use kernary_simt::device::NoDevice;
use kernary_simt::fp6_gemm::{Product, SLOTS};
use kernary_simt::fp6_widened::{Chunk, Library, Plan};
use kernary_simt::{Arch, Gpu, Launch, Params, Recipe};
use once_cell::sync::OnceCell;

use super::cost::cycles_widened;
use super::tiling::{Instruction, Tiling};
use super::ways::Way;
use crate::architecture::AMPERE;
use crate::cublaslt::{self, Addresses, Description, Matmul, VERSION_WITH_SCALE_VECTORS};
use crate::gemm::Blas;
use crate::tensor_core::KERNELS;

/// Up to here `fp6_gemm/mma` is always taken: on an H100, widening takes as long as multiplying about so many rows.
const ROWS_OF_MMA: usize = 256;
const THREADS: usize = 256;
/// The most blocks that share the tokens of a tile that must be multiplied again.
const MENDERS: usize = 16;

pub(super) fn kernel(gpu: &Gpu, capability: u32, blas: Option<Arc<Blas>>) -> KernelDef {
    gpu.kernel("fp6_gemm/cublaslt", &OP, SLOTS, move |arch, p| {
        if capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later")));
        }
        let product = super::product(arch, p)?;
        let plan =
            Plan::new(product, p, Library { too_few_rows: ROWS_OF_MMA, in_fp8: false, adds_bias: true })?;
        let (size, recipe) =
            (product.size(), mend(multiply(arch, plan, false, blas.as_ref())?, product, false));
        let fused = Tiling::least_cycles(arch, capability, Instruction::Mma, size);
        let is_slower = fused < cycles_widened(arch, capability, size);
        Ok(recipe.graded(Grade::Portable, None).behind(is_slower.then_some(super::mma::NAME)))
    })
}

/// The same in FP8, which on Hopper beats decoding in the product where every size is large.
pub(super) fn in_fp8(gpu: &Gpu, blas: Option<Arc<Blas>>) -> KernelDef {
    gpu.kernel("fp6_gemm/cublaslt_fp8", &OP, SLOTS, move |arch, p| {
        let product = super::rounded_product(arch, p)?;
        let plan =
            Plan::new(product, p, Library { too_few_rows: ROWS_OF_MMA, in_fp8: true, adds_bias: true })?;
        if plan.is_staged() {
            return Err(Refusal::new("needs any bias to be aligned and in the dtype of `x`"));
        }
        let recipe = mend(multiply(arch, plan, true, blas.as_ref())?, product, true);
        Ok(recipe.behind(Way::WidenedFp8.behind(arch, product.size())))
    })
}

fn multiply(arch: &Arch, plan: Plan, in_fp8: bool, blas: Option<&Arc<Blas>>) -> Result<Recipe, Refusal> {
    let version = blas.map(|_| cublaslt::version()).transpose()?;
    if in_fp8 && version.is_some_and(|version| version < VERSION_WITH_SCALE_VECTORS) {
        return Err(Refusal::new("needs cuBLASLt 12.9 or later"));
    }
    let description = move || {
        let [weight, x, y] = plan.matrices();
        Description {
            has_bias: plan.has_bias(),
            is_fast: in_fp8,
            has_scale_vectors: in_fp8,
            ..Description::plain([weight, x, y, y])
        }
    };
    let matmul = Arc::new(OnceCell::new());
    let recipe = plan.recipe(arch, |widened, first| match (blas.cloned(), Arc::clone(&matmul)) {
        (None, _) => widened.then_library(|| Ok(NoDevice)),
        (Some(blas), matmul) => widened.then_library(move || {
            let matmul = matmul.get_or_try_init(|| blas.matmul(&description()).map(Arc::new))?;
            Ok(Multiply { matmul: Arc::clone(matmul), plan, first, blas })
        }),
    });
    Ok(recipe.of_library(version))
}

fn mend(recipe: Recipe, product: Product, in_fp8: bool) -> Recipe {
    let shares = usize::from(product.has_block_scales()) * product.tokens().div_ceil(THREADS).min(MENDERS);
    let launch = Launch::new("fp6_mend", product.channels().div_ceil(THREADS) * shares, THREADS);
    let source =
        product.define(KERNELS.source("fp6_mend.cu")).flag("IN_FP8", in_fp8).number("THREADS", THREADS);
    recipe.then(source, &[launch], Params::of(move |args| product.params(args)))
}

struct Multiply {
    matmul: Arc<Matmul>,
    plan: Plan,
    first: usize,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Multiply {
    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes() + self.matmul.scratch_bytes()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let Chunk { matrices: [weight, x, y], epilogue, workspace } = self.plan.chunk(frame, self.first);
        let (alpha, beta, stream) = (1f32, 0f32, self.blas.context.stream(frame.stream()));
        let addresses = Addresses {
            matrices: [weight, x, y, y],
            scalars: [&raw const alpha, &raw const beta],
            epilogue,
            scratch: workspace,
        };
        let _entered = self.blas.context.runtime().enter_for(stream)?;
        // SAFETY: the frame matches the problem of the plan, the chunk lies within it, and scratch holds every part.
        unsafe { self.matmul.launch(self.blas.instance(), addresses, stream.cast()) }
    }
}
