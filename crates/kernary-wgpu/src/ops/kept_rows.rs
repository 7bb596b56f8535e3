//! Listing the rows that are not ignored.

use kernary_core::backend::KernelDef;
use kernary_core::ops::kept_rows::*;

use crate::dispatch::{Dispatch, Param};
use crate::matrix::Matrix;
use crate::recipe::Gpu;
use crate::shader::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel(
        "kept_rows/scan",
        &OP,
        &[LABELS, ROWS, KEPT_LABELS, PLACES, IGNORE_INDEX],
        |p, recipe| {
            let mut dispatch = Dispatch::new(&[wgsl!("ops/kept_rows")], 1).may_fault();
            for slot in [LABELS, ROWS, KEPT_LABELS, PLACES] {
                dispatch = dispatch.elements(slot.name(), Matrix::column(p, slot)?);
            }
            recipe.push(dispatch.param("ignore_index", Param::Wide(p.integer(IGNORE_INDEX))))
        },
    )]
}
