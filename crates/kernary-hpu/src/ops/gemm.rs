//! Dense products, on the matrix engine.

use kernary_core::backend::Slot;
use kernary_core::ops::gemm::*;

use super::OpGraph;
use crate::graph::{Float, Region};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 1] {
    // No kernel of this backend takes scratch, so every limit is kept.
    [OpGraph::new("gemm/mme", &OP, &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT], gemm)]
}

/// The matrix as it lies in memory, and whether that is its transpose.
fn stored(s: &Step<'_>, slot: Slot) -> (Region, bool) {
    let (layout, region) = (s.p.layout(slot), s.region(slot));
    if layout.rows().is_none() && layout.strides()[0] == 1 {
        (region.transposed(), true)
    } else {
        (region, false)
    }
}

fn gemm(s: &Step<'_>) {
    let [(a, a_is_transposed), (b, b_is_transposed), (c, c_is_transposed)] =
        [A, B, C].map(|slot| stored(s, slot));
    let [a, b] = [a, b].map(|region| s.load(&region, &region.shape()));
    let product = match c_is_transposed {
        false => Float::product(a, b, [a_is_transposed, b_is_transposed]),
        true => Float::product(b, a, [!b_is_transposed, !a_is_transposed]),
    };
    let mut result = s.vector(DEVICE_ALPHA).map_or_else(|| s.scaled(product, ALPHA), |alpha| product * alpha);
    if s.p.has(BETA) {
        result = result + s.scalar(BETA) * s.load(&c, &c.shape()).float();
    }
    s.put(&c, result.cast(c.elem));
}
