//! The host side of `kernels/wgsl/ops`.

mod attention;
mod copy;
mod cross_entropy;
mod embedding;
mod experts;
mod formula;
mod fp6;
mod fp6_gemm;
mod gemm;
mod grad_norm;
mod group_norm;
mod heads;
mod kept_rows;
mod kv_append;
mod lists;
mod norm;
mod optimizers;
mod product;
mod ranking;
mod rope;
mod softmax;
mod sums;
mod swiglu;

use kernary_core::backend::PolicyDefaults;
use kernary_core::policy::Overrides;
use kernary_core::{Result, Target};

use crate::recipe::Gpu;

pub(crate) fn target(name: &str, gpu: &Gpu, overrides: &Overrides) -> Result<Target> {
    // wgpu takes no compiler flags and has no collectives, so little but the choice of kernels is left.
    let policy = PolicyDefaults::new("wgpu").first_use_check().resolve(overrides)?;
    let families = [
        attention::kernels,
        copy::kernels,
        cross_entropy::kernels,
        embedding::kernels,
        experts::kernels,
        fp6::kernels,
        fp6_gemm::kernels,
        gemm::kernels,
        grad_norm::kernels,
        group_norm::kernels,
        kept_rows::kernels,
        kv_append::kernels,
        norm::kernels,
        optimizers::kernels,
        ranking::kernels,
        rope::kernels,
        softmax::kernels,
        swiglu::kernels,
        formula::kernels,
    ];
    Target::with_policy(name, families.into_iter().flat_map(|kernels| kernels(gpu)).collect(), policy)
}
