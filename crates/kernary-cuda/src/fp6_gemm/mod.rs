//! The FP6 product on tensor cores.

mod cost;
mod mma;
pub(crate) mod scaled;
#[cfg(test)]
mod tests;
mod tiling;
mod wgmma;
mod widened;

use std::sync::Arc;

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::{DType, Refusal};
use kernary_simt::fp6_gemm::Product;
use kernary_simt::{Arch, Gpu};

use crate::architecture::{HOPPER, WITH_SCALED_MMA};
use crate::gemm::Blas;

/// Columns are 32-bit numbers in the kernels, with room to step past the end.
const MAX_LEN: usize = 1 << 30;

pub(crate) fn kernels(gpu: &Gpu, capability: u32, blas: Option<Arc<Blas>>) -> Vec<KernelDef> {
    let context = blas.as_ref().map(|blas| Arc::clone(&blas.context));
    let mut first = widened::ahead_of_wgmma(gpu, capability, blas.clone());
    first.extend((capability == HOPPER).then(|| mma::ahead_of_wgmma(gpu)));
    let card = context.as_ref().map(|_| capability);
    first.extend(WITH_SCALED_MMA.contains(&capability).then(|| scaled::kernel(gpu, card)));
    let others = [
        wgmma::kernel(gpu, capability, context),
        widened::kernel(gpu, capability, blas),
        mma::kernel(gpu, capability),
    ];
    first.into_iter().chain(others).collect()
}

/// The problem, if tensor cores can take it.
fn product(arch: &Arch, p: &Problem) -> Result<Product, Refusal> {
    let product = Product::of(arch, p)?;
    if ![DType::F16, DType::Bf16].contains(&product.dtype()) {
        return Err(Refusal::new("needs f16 or bf16 activations"));
    }
    if product.k() > MAX_LEN {
        return Err(Refusal::new(format!("takes K up to {MAX_LEN}, got {}", product.k())));
    }
    Ok(product)
}
