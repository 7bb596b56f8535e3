//! The FP6 product on tensor cores at sizes that reach every tiling, for which the conformance suite's oracle is too
//! slow. Every sum is exact in f32, so the results must equal the plain kernel's. This needs a GPU.
#![allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]

use std::io::Write;

use kernary_core::ops::{CopyInto, Fp6Gemm, Fp6Pack};
use kernary_core::{Call, DType, Device, Layout, Result, Tensor};

const SIZES: [[usize; 3]; 14] = [
    [1, 40, 4096],
    [5, 1000, 2056],
    [30, 2048, 4096],
    [64, 4090, 2048],
    [100, 4096, 1000],
    [16, 8192, 2048],
    [128, 8192, 2048],
    [50, 14336, 512],
    [7, 28672, 384],
    [32, 28672, 384],
    [64, 70001, 256],
    [128, 28672, 640],
    [1100, 9000, 1160],
    [5000, 72, 128],
];

fn check(device: &Device, [m, n, k]: [usize; 3], dtype: DType, format: DType, is_mx: bool) -> Result<()> {
    let mut random = fastrand::Rng::with_seed((m + n + k) as u64);
    let converted = |from: &Tensor, dtype| -> Result<Tensor> {
        let mut to = device.zeros(Layout::new(dtype, from.shape())?)?;
        device.run(CopyInto::new(from, &mut to)).map(|()| to)
    };
    // The first block of `x` is zero, so that its scales can be far below the others and leave the sums exact.
    let x = Vec::from_iter((0..m * k).map(|at| if at % k < 32 { 0.0 } else { f32::from(random.i8(-1..=1)) }));
    let x = converted(&device.upload(&x, &[m, k])?, dtype)?;
    let bias = device.upload(&Vec::from_iter((0..n).map(|_| f32::from(random.i8(..)))), &[n])?;
    let mut codes = device.zeros(Layout::new(format, &[n, k])?)?;
    device.write(&mut codes, &Vec::from_iter((0..n * k).map(|_| random.u8(..64))))?;
    let blocks = k.div_ceil(32);
    let block_scale = |at| if at % (333 * blocks) == 0 { 60 } else { random.u8(126..128) };
    let block_scales = device.upload(&Vec::from_iter((0..n * blocks).map(block_scale)), &[n, blocks])?;
    let scales = device.upload(&Vec::from_iter((0..n).map(|_| 2f32.powi(random.i32(-3..1)))), &[n])?;

    let layout = if is_mx { Fp6Pack::block_scaled_layout } else { Fp6Pack::layout };
    let mut weight = device.zeros(layout(device.target(), codes.layout())?)?;
    let pack = Fp6Pack::new(&codes, &mut weight);
    device.run(if is_mx { pack.block_scales(&block_scales) } else { pack })?;

    let product = |kernel: Option<&str>| -> Result<Vec<f32>> {
        let mut y = device.zeros(Layout::new(dtype, &[m, n])?)?;
        let gemm = if is_mx {
            Fp6Gemm::block_scaled(&x, &weight, &mut y)
        } else {
            Fp6Gemm::new(&x, &weight, &scales, &mut y)
        };
        device.run(kernel.into_iter().fold(Call::from(gemm.bias(&bias)), Call::using))?;
        device.download(&converted(&y, DType::F32)?)
    };
    let (found, expected) = (product(None)?, product(Some("fp6_gemm/plain"))?);
    let wrong =
        (0..m * n).find(|&at| found[at] != expected[at]).map(|at| (at / n, at % n, found[at], expected[at]));
    assert_eq!(wrong, None, "{m}x{n}x{k}, {dtype} by {format}, block scales: {is_mx}");
    Ok(())
}

#[test]
fn every_tiling_gives_the_plain_kernels_result() -> Result<()> {
    if let Err(error) = kernary_cuda::device_count() {
        writeln!(std::io::stderr(), "skipped the FP6 tilings: {error}").unwrap();
        return Ok(());
    }
    let device = &kernary_cuda::open(0)?;
    std::thread::scope(|scope| {
        for (turn, size) in SIZES.into_iter().enumerate() {
            scope.spawn(move || {
                for (dtype, is_mx) in
                    [DType::F16, DType::Bf16].into_iter().flat_map(|t| [(t, false), (t, true)])
                {
                    check(device, size, dtype, DType::FP6[turn % 2], is_mx).unwrap();
                }
            });
        }
    });
    Ok(())
}
