//! The host side of each kernel file.

mod adamw;
pub mod attention;
mod cluster;
mod copy;
mod cross_entropy;
mod embedding;
mod embedding_backward;
mod expert_routing;
mod fp6;
pub mod fp6_gemm;
pub mod fp6_grouped;
pub mod fp6_round_rows;
pub mod fp6_scaled;
pub mod fp6_widened;
mod fp8;
mod gather_sum;
pub mod gemm;
mod grad_norm;
mod group_norm;
pub mod grouped;
mod heads;
mod kept_rows;
mod kv_append;
mod lamb;
pub(crate) mod matrix;
mod norm;
mod optimizer;
mod optimizer_begin;
mod ranking;
mod rescale;
mod rope;
mod softmax;
mod tensor_list;

pub use heads::Heads;
use kernary_core::backend::KernelDef;
pub use lamb::on_chip as lamb_on_chip;
pub(crate) use matrix::Matrix;

use crate::Gpu;

/// Every portable kernel, those of each op best first.
pub fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let families = [
        norm::kernels,
        group_norm::kernels,
        rope::kernels,
        attention::kernels,
        kv_append::kernels,
        ranking::kernels,
        softmax::kernels,
        cross_entropy::kernels,
        lamb::kernels,
        adamw::kernels,
        grad_norm::kernels,
        fp6::kernels,
        fp6_gemm::kernels,
        fp8::kernels,
        gemm::kernels,
        expert_routing::kernels,
        grouped::kernels,
        fp6_grouped::kernels,
        gather_sum::kernels,
        embedding::kernels,
        embedding_backward::kernels,
        kept_rows::kernels,
        rescale::kernels,
        copy::kernels,
        crate::formula::kernels,
    ];
    families.into_iter().flat_map(|family| family(gpu)).collect()
}
