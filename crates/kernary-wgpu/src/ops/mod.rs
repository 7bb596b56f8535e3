//! The host side of `kernels/wgsl/ops`.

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
mod kept_rows;
mod lists;
mod norm;
mod optimizers;
mod product;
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
        norm::kernels,
        optimizers::kernels,
        rope::kernels,
        softmax::kernels,
        swiglu::kernels,
        formula::kernels,
    ];
    Target::with_policy(name, families.into_iter().flat_map(|kernels| kernels(gpu)).collect(), policy)
}
