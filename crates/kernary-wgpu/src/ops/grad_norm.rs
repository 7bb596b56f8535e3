//! The norm of a list of tensors.

use kernary_core::backend::KernelDef;
use kernary_core::formula::lowering::Reduction;
use kernary_core::ops::grad_norm::*;

use super::lists::{CHUNK, Family, Lists};
use super::sums::Total;
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::Matrix;
use crate::recipe::Gpu;
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("grad_norm/segments", &OP, &[GRADS, NORM], |p, recipe| {
        let lists = Lists::new(p, &recipe.capabilities, [GRADS])?;
        let squares = recipe.scratch(1, lists.chunk_count());
        for Family { lists: [grads], segments } in lists.families {
            recipe.push(
                Dispatch::over_segments(&wgsl::ops::GRAD_SQUARES, &segments, CHUNK)
                    .team(THREADS)
                    .number("ITEMS", CHUNK / THREADS / 4)
                    .quads("grads", grads)
                    .elements("squares", squares),
            )?;
        }
        Total { takes_root: true, ..Total::new(Reduction::Sum) }.push(
            recipe,
            squares,
            Matrix::shaped(p, NORM, [1, 1], 0),
        )
    })]
}
