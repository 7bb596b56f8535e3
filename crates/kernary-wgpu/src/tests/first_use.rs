//! Faults in an adapter, which the check on first use must find.

use kernary_conformance::first_use::examine;
use kernary_core::backend::Problem;
use kernary_core::ops::Gemm;
use kernary_core::probation::{Examiner, Flaw};
use kernary_core::{DType, Device, Layout, Result};

use super::latitude::open_planted;

type Plant = fn(&str) -> String;

struct On(Device);

impl Examiner for On {
    fn recall(&self, _: &str) -> Option<Flaw> {
        None
    }

    fn examine(&self, problem: &Problem, kernel: &'static str, _: &str) -> Result<Flaw> {
        examine(&self.0, problem, kernel)
    }
}

/// The kernel that serves a product of few rows in f16, and why any other refuses.
fn served(plant: Plant) -> (&'static str, String) {
    let device = open_planted(plant);
    device.target().put_on_probation(On(open_planted(plant)));
    let [a, b, mut c] = [[4, 512], [256, 512], [4, 256]]
        .map(|shape| device.zeros(Layout::new(DType::F16, &shape).unwrap()).unwrap());
    let b = b.view().transpose(0, 1).unwrap();
    let kernel = device.plan(Gemm::new(&a, b, &mut c)).unwrap().kernel();
    let support = device.query(Gemm::new(&a, b, &mut c)).unwrap();
    assert_eq!(support.kernel(), Some(kernel));
    let refusals = support.refusals().iter().map(ToString::to_string);
    (kernel, refusals.filter(|refusal| !refusal.contains("cooperative")).collect())
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn a_wrong_kernel_steps_aside_for_the_next() {
    const STEP: &str = "sums[r] += unpack_as_a(of_a[item][r]) * weights;";
    assert_eq!(served(|source| source.into()), ("gemm/few_rows", String::new()));
    let transposed = |source: &str| source.replace(STEP, &STEP.replace("weights", "transpose(weights)"));
    let flushing = |source: &str| {
        let flushed = "let x = unpack_as_a(of_a[item][r]); sums[r] += select(x, vec4f(), abs(x) < vec4(0x1p-14f)) * weights;";
        source.replace(STEP, flushed)
    };
    let saturating =
        |source: &str| source.replace(STEP, &format!("{STEP} sums[r] = min(sums[r], vec4(2.0));"));
    let rejected = |source: &str| source.replace(STEP, "no such statement");
    let plants: [(Plant, _); 4] = [
        (transposed, "elements are wrong"),
        (flushing, "`c`[0, "),
        (saturating, "elements are wrong"),
        (rejected, "failed to compile"),
    ];
    for (plant, cause) in plants {
        let (kernel, refusal) = served(plant);
        assert!(
            kernel == "gemm/tiled" && refusal.contains("steps aside") && refusal.contains(cause),
            "{kernel}: {refusal}"
        );
    }
}
