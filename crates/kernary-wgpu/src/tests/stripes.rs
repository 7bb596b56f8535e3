//! Only in a large matrix does every row kernel hold several quads a thread, and the quick tier has none.

use kernary_conformance::Tier;
use wgpu::Limits;

use super::{assert_conforms, open};

/// Cases of the full tier, with several teams to a workgroup: first of paired quads, then of unaligned rows.
const CASES: [&str; 5] = [
    "layer_norm x=bf16[4099,128]",
    "softmax bf16[4099,128]",
    "cross_entropy bf16[1500,256]",
    "layer_norm x=f16[2050,275]",
    "cross_entropy f16[300,4099]",
];

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn large_matrices_conform() {
    for baseline in [None, Some(Limits::defaults())] {
        assert_conforms(&open(baseline).0, Tier::Full, &CASES);
    }
}
