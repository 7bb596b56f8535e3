//! Work that passes a limit of the adapter is split, or refused by the limit's name.

use kernary_conformance::{Tier, run};
use kernary_core::ops::{CrossEntropy, Fill, Gemm, RmsNorm};
use kernary_core::{DType, Error, Layout};
use wgpu::Limits;

use super::{assert_conforms, open};

const BINDING_LIMIT: &str = "max_storage_buffer_binding_size";

#[test]
fn a_query_names_the_limit_that_a_call_passes() {
    let target = crate::target("webgpu").unwrap();
    let answer = |shape: &[usize]| {
        let rows = Layout::new(DType::F32, shape).unwrap();
        target.query(RmsNorm::new(rows, rows)).unwrap().to_string()
    };
    assert_eq!(answer(&[50_000, 1024]), "rms_norm/formula");
    assert_eq!(answer(&[1, 50 << 20]), "rms_norm/formula");
    assert!(answer(&[1 << 40, 1024]).contains("max_buffer_size"));

    let layouts = [(DType::F32, &[1, 50 << 20][..]), (DType::I32, &[1]), (DType::F32, &[])];
    let [logits, labels, loss] = layouts.map(|(dtype, shape)| Layout::new(dtype, shape).unwrap());
    assert!(
        target.query(CrossEntropy::new(logits, labels, loss)).unwrap().to_string().contains(BINDING_LIMIT)
    );
}

#[test]
fn tensors_that_take_no_memory_cannot_overflow_a_count() {
    let target = crate::target("webgpu").unwrap();
    let [tall, none] = [[1 << 60, 0], [0, 0]].map(|shape| Layout::new(DType::F32, &shape).unwrap());
    assert_eq!(target.query(Gemm::new(tall, none, tall)).unwrap().kernel(), Some("gemm/tiled"));

    let [a, b] =
        [[1, 1 << 50], [1 << 50, 1]].map(|shape| Layout::strided(DType::F32, &shape, &[0, 0]).unwrap());
    let answer =
        target.query(Gemm::new(a, b, Layout::new(DType::F32, &[1, 1]).unwrap())).unwrap().to_string();
    assert!(answer.contains("needs over 65536 dispatches"), "{answer}");
}

/// Limits so low that the suite's small cases are cut into many pieces.
#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn split_work_conforms() {
    let (device, _) = open(Some(Limits {
        max_storage_buffer_binding_size: 4 << 10,
        max_compute_workgroups_per_dimension: 24,
        ..Limits::defaults()
    }));
    let report = run(&device, Tier::Quick, "bf16", |_| {}).unwrap();
    let failures = report.failures().map(ToString::to_string);
    let wrong: Vec<_> = failures.filter(|failure| !failure.contains("but the adapter's max_")).collect();
    assert!(wrong.is_empty() && report.passed() > 2 * report.failed(), "{}\n{report}", wrong.join("\n"));
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn a_tensor_of_640_mb_runs_or_names_the_limit() {
    let layout = Layout::new(DType::F32, &[40_000, 4000]).unwrap();
    let error = open(Some(Limits::defaults())).0.zeros(layout).unwrap_err();
    assert!(
        matches!(error, Error::OutOfMemory { .. }) && error.to_string().contains("max_buffer_size"),
        "{error}"
    );

    let (device, _) = open(None);
    let (mut x, mut y) = (device.zeros(layout).unwrap(), device.zeros(layout).unwrap());
    device.run(Fill::new(&mut x, -3.0)).unwrap();
    device.run(RmsNorm::new(&x, &mut y)).unwrap();
    for row in (0..40_000).step_by(3333).chain([39_999]) {
        let values = device.download::<f32>(y.view().narrow(0, row, 1).unwrap()).unwrap();
        assert!(values.iter().all(|value| (value + 1.0).abs() < 1e-5), "row {row}");
    }
}

/// Tall, wide and unaligned matrices in several tiles each, with every kind of reduction.
#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn a_formula_in_tiles_conforms() {
    let (device, _) = open(Some(Limits { max_storage_buffer_binding_size: 32 << 10, ..Limits::defaults() }));
    let cases = [
        "lowering x=f16[9001,7]",
        "lowering x=bf16[1031,768]",
        "poly_norm_backward x=f32[3,20001]",
        "jsd x=f32[9001,5]",
    ];
    assert_conforms(&device, Tier::Full, &cases);
}
