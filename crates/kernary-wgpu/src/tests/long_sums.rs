//! Work that is cut to keep loops short gives the right results.

use kernary_conformance::Tier;
use kernary_core::ops::{EmbeddingBackward, Gemm, GroupNorm};
use kernary_core::{Device, Tensor};

use super::{assert_conforms, open, open_as};
use crate::runtime::Setup;

fn filled(device: &Device, shape: &[usize], value: impl Fn(usize) -> f32) -> Tensor {
    device.upload(&Vec::from_iter((0..shape.iter().product()).map(value)), shape).unwrap()
}

fn ones(device: &Device, shape: &[usize]) -> Tensor {
    filled(device, shape, |_| 1.0)
}

fn assert_near(device: &Device, found: &Tensor, expected: impl Fn(usize) -> f32, tolerance: f32) {
    for (at, found) in device.download::<f32>(found).unwrap().into_iter().enumerate() {
        assert!((found - expected(at)).abs() <= tolerance, "{found} at {at}, not {}", expected(at));
    }
}

/// Uncut, each of these runs out of iterations on lavapipe.
#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn long_sums_are_whole() {
    let device = &open(None).0;
    let (indices, mut dtable) = (device.upload(&[0i32; 32768], &[32768]).unwrap(), ones(device, &[1, 50]));
    device.run(EmbeddingBackward::new(&ones(device, &[32768, 50]), &indices, &mut dtable)).unwrap();
    assert_near(device, &dtable, |_| 32768.0, 0.0);

    let mut c = ones(device, &[4, 7]);
    device.run(Gemm::new(&ones(device, &[4, 250_001]), &ones(device, &[250_001, 7]), &mut c)).unwrap();
    assert_near(device, &c, |_| 250_001.0, 0.0);

    // One channel for each element makes the longest walk of the fewest.
    let sign = |at: usize| if at.is_multiple_of(2) { 1.0 } else { -1.0 };
    let (x, mut y) = (filled(device, &[1, 1 << 21], sign), ones(device, &[1, 1 << 21]));
    device.run(GroupNorm::new(&x, 1, &mut y)).unwrap();
    assert_near(device, &y, sign, 1e-4);
}

/// Cases of the full tier that reach each kind of cut, if each loop has one iteration.
const CASES: &[&str] = &[
    "fp6_gemm x=f32[3,8192] :mx",
    "fp6_quantize f32[100,3424]",
    "embedding_backward dy=f16[300,275]",
    "embedding lowest-bad-row",
    "kept_rows late-first-row",
    "kept_rows i32[3,275]",
    "add_rms_norm x=bf16[2,16400]",
    "add_layer_norm_backward f32[40,20001]",
    "layer_norm_backward x=f16[150,16400]",
    "layer_norm_backward x=f16[300001,7]",
    "group_norm x=f32[2,16,64,64]",
    "group_norm_backward f16[700,128]",
    "softmax f32[3,4099]",
    "cross_entropy logits_in_place=f16[4,32000]",
    "cross_entropy f16[3000,280]",
    "cross_entropy batch_labels=i64[3000]",
    "cross_entropy f32[1500,256]",
    "cross_entropy lowest-bad-row",
    "jsd x=f32[9001,5]",
    "lowering x=f16[9001,7]",
    "lowering x=bf16[3,20001]",
];

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn cut_work_conforms() {
    let with_iterations = |iterations| open_as(&Setup { iterations: Some(iterations), ..Setup::new(None) }).0;
    assert_conforms(&with_iterations(1), Tier::Full, CASES);
    // One iteration would make thousands of dispatches of these.
    assert_conforms(&with_iterations(128), Tier::Full, &["gemm no-workspace", "gemm a=f32[8,20000]"]);
}
