//! The host side of each kernel file.

mod copy;
mod cross_entropy;
mod elementwise;
mod embedding;
mod fp6;
pub mod fp6_gemm;
mod gated;
mod gemm;
mod grad_norm;
mod lamb;
mod matrix;
mod norm;
mod optimizer;
mod row_share;
mod tensor_list;

use kernary_core::backend::KernelDef;
pub(crate) use matrix::Matrix;

use crate::Gpu;

/// Every portable kernel, those of each op best first.
pub fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let families = [
        norm::kernels,
        gated::kernels,
        cross_entropy::kernels,
        lamb::kernels,
        grad_norm::kernels,
        fp6::kernels,
        fp6_gemm::kernels,
        gemm::kernels,
        embedding::kernels,
        copy::kernels,
    ];
    families.into_iter().flat_map(|family| family(gpu)).collect()
}
