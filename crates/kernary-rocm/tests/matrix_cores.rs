//! The matrix kernels at the edges of their tiles and at sizes that fill a chip, which no conformance case does.
//!
//! They run on the stand-in for HIP. The data are small multiples of a power of two, so every sum is exact.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use kernary_core::ops::{Fp6Gemm, Fp6Pack, Gemm};
use kernary_core::{Call, DType, Device, Layout, Tensor, bf16};
use stand_in_setup::hip;

/// A target for each way of laying out lanes, and enough columns for a tile of 128 on every multiprocessor.
const CHIPS: [(&str, usize); 3] = [("gfx90a", 110 * 128), ("gfx1100", 48 * 128), ("gfx1201", 32 * 128)];
/// Codes of e3m2 with their values.
const CODES: [(u8, f32); 5] = [(0, 0.0), (0o01, 0.0625), (0o14, 1.0), (0o54, -1.0), (0o62, -3.0)];
const BLOCK_SCALES: [(u8, f32); 3] = [(126, 0.5), (127, 1.0), (129, 4.0)];

fn on_each_chip(test: fn(&Device, usize)) {
    for (target, filling) in CHIPS {
        let stand_in = hip::stand_in(target, true)
            .with("ROCBLAS_USE_HIPBLASLT", "0")
            .with("KERNARY_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
        stand_in.run(|| test(&kernary_rocm::open(0).unwrap(), filling));
    }
}

fn drawn<T: Copy>(choices: &[T], len: usize, seed: u64) -> Vec<T> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| choices[random.usize(..choices.len())]).collect()
}

fn small_integers(len: usize, seed: u64) -> Vec<f32> {
    drawn(&[-2.0, -1.0, 1.0, 2.0, 3.0], len, seed)
}

/// `left · rightᵀ`, for rows of length `k`.
fn product(left: &[f32], right: &[f32], k: usize) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    left.chunks(k).flat_map(|a| right.chunks(k).map(move |b| dot(a, b))).collect()
}

/// Rows of length `k` as bf16, stored as they are or transposed.
fn upload(device: &Device, values: &[f32], k: usize, transposed: bool) -> Tensor {
    let rows = values.len() / k;
    let position = |i| if transposed { i % rows * k + i / rows } else { i };
    let stored: Vec<_> = (0..values.len()).map(|i| bf16::from_f32(values[position(i)])).collect();
    device.upload(&stored, &if transposed { [k, rows] } else { [rows, k] }).unwrap()
}

fn check_gemm(device: &Device, [m, n, k]: [usize; 3], transposed: [bool; 2]) {
    let (a, b, c) = (small_integers(m * k, 1), small_integers(n * k, 2), small_integers(m * n, 3));
    let expected = product(&a, &b, k).into_iter().zip(&c).map(|(sum, held)| 0.5 * sum - held);

    let (a, b) = (upload(device, &a, k, transposed[0]), upload(device, &b, k, transposed[1]));
    let a = a.view().transpose(0, transposed[0].into()).unwrap();
    let b = b.view().transpose(transposed[1].into(), 1).unwrap();
    let mut c = device.upload(&c, &[m, n]).unwrap();
    device.run(Call::from(Gemm::new(a, b, &mut c).alpha(0.5).beta(-1.0)).using("gemm/matrix")).unwrap();
    let found = device.download::<f32>(&c).unwrap();
    assert!(expected.eq(found), "{m}×{n}×{k}, transposed: {transposed:?}");
}

fn check_fp6_gemm(device: &Device, [m, n, k]: [usize; 3], kernel: &str) {
    let (codes, weight): (Vec<_>, Vec<_>) = drawn(&CODES, n * k, 1).into_iter().unzip();
    let (x, scales, bias) = (small_integers(m * k, 2), small_integers(n, 3), small_integers(n, 4));
    let blocks = k.div_ceil(32);
    let (bytes, powers): (Vec<_>, Vec<_>) = drawn(&BLOCK_SCALES, n * blocks, 5).into_iter().unzip();
    let expected = |scale_at: &dyn Fn(usize, usize) -> f32| {
        let weight = Vec::from_iter((0..n * k).map(|at| weight[at] * scale_at(at / k, at % k)));
        let sums = product(&x, &weight, k).into_iter().zip(bias.iter().cycle());
        Vec::from_iter(sums.map(|(sum, bias)| bf16::from_f32(sum + bias)))
    };
    let expected =
        [expected(&|row, _| scales[row]), expected(&|row, column| powers[row * blocks + column / 32])];

    let mut unpacked = device.zeros(Layout::new(DType::E3m2, &[n, k]).unwrap()).unwrap();
    device.write(&mut unpacked, &codes).unwrap();
    let [mut packed, mut block_scaled] = [Fp6Pack::layout, Fp6Pack::block_scaled_layout]
        .map(|layout| device.zeros(layout(device.target(), unpacked.layout()).unwrap()).unwrap());
    let bytes = device.upload(&bytes, &[n, blocks]).unwrap();
    device.run(Fp6Pack::new(&unpacked, &mut packed)).unwrap();
    device.run(Fp6Pack::new(&unpacked, &mut block_scaled).block_scales(&bytes)).unwrap();
    let [scales, bias] = [&scales, &bias].map(|values| device.upload(values, &[n]).unwrap());
    let x = upload(device, &x, k, false);
    let mut found = [(); 2].map(|()| device.zeros(Layout::new(DType::Bf16, &[m, n]).unwrap()).unwrap());
    let [y, mx_y] = &mut found;
    for gemm in [Fp6Gemm::new(&x, &packed, &scales, y), Fp6Gemm::block_scaled(&x, &block_scaled, mx_y)] {
        device.run(Call::from(gemm.bias(&bias)).using(kernel)).unwrap();
    }
    for ((found, expected), kind) in found.iter().zip(expected).zip(["channel", "block"]) {
        assert!(
            device.download::<bf16>(found).unwrap() == expected,
            "{kernel} on {m}×{n}×{k} with {kind} scales"
        );
    }
}

#[test]
#[ignore = "needs g++"]
fn dense_products_are_exact() {
    on_each_chip(|device, filling| {
        // Fewer rows than a vector, in all and in the last tile; a short band of tiles; splits, the last ones empty.
        for size in [[7, 9, 130], [67, 71, 192], [8, 63, 64], [577, 65, 65], [3, 5, 1100], [9, 8, 8256]] {
            for transposed in [[false, false], [false, true], [true, false], [true, true]] {
                check_gemm(device, size, transposed);
            }
        }
        check_gemm(device, [70, filling + 3, 70], [false, true]);
        check_gemm(device, [filling - 3, 70, 70], [true, false]);
    });
}

#[test]
#[ignore = "needs g++"]
fn fp6_products_are_exact() {
    on_each_chip(|device, filling| {
        for size in [[16, 17, 1153], [33, 65, 2049]] {
            check_fp6_gemm(device, size, "fp6_gemm/matrix_narrow");
            check_fp6_gemm(device, size, "fp6_gemm/matrix");
        }
        check_fp6_gemm(device, [17, filling + 3, 136], "fp6_gemm/matrix_narrow");
        check_fp6_gemm(device, [70, filling + 3, 72], "fp6_gemm/matrix");
        check_fp6_gemm(device, [259, 48, 136], "fp6_gemm/rocblas");
    });
}
