//! The FP6 product on tensor cores.

mod cost;
mod many_rows;
mod mma;
pub(crate) mod scaled;
mod teams;
#[cfg(test)]
mod tests;
mod tiling;
mod ways;
mod wgmma;
mod widened;

use std::sync::Arc;

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::fp6_gemm::ROUND_ACTIVATIONS;
use kernary_core::{DType, Refusal};
use kernary_simt::fp6_gemm::Product;
use kernary_simt::{Arch, Gpu};
pub(crate) use teams::Teams;
pub(crate) use tiling::BlockShape;

use crate::architecture::{HOPPER, WITH_SCALED_MMA};
use crate::gemm::Blas;

/// Columns are 32-bit numbers in the kernels, with room to step past the end.
const MAX_LEN: usize = 1 << 30;

pub(crate) fn kernels(gpu: &Gpu, capability: u32, blas: Option<Arc<Blas>>) -> Vec<KernelDef> {
    let context = blas.as_ref().map(|blas| Arc::clone(&blas.context));
    let mut first = Vec::new();
    if capability == HOPPER {
        first.push(widened::in_fp8(gpu, blas.clone()));
        first.extend([true, false].map(|in_fp8| many_rows::kernel(gpu, in_fp8, context.clone())));
        first.push(mma::ahead_of_wgmma(gpu));
    }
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

/// The same for a kernel that rounds `x` to FP8.
fn rounded_product(arch: &Arch, p: &Problem) -> Result<Product, Refusal> {
    match p.has(ROUND_ACTIVATIONS) {
        true => product(arch, p),
        false => Err(Refusal::no_gain(format!("is for calls with {ROUND_ACTIVATIONS}"))),
    }
}
