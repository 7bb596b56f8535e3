//! Matrix products, and the casts that feed them.

use kernary::DType::{Bf16, E2m3, E3m2, E4m3, F16, F32};
use kernary::ops::fp8::transposed_shape;
use kernary::ops::{Fp6Gemm, Fp8Quantize, GatedActivationFp8, Gemm, Linear};
use kernary::{DType, Result};

use super::activations::ACTIVATIONS;
use super::{Benchmark, NATIVE, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation};

/// Its last default shape measures the matrix rate.
pub const GEMM: Benchmark = Benchmark::new("gemm", &PRODUCTS, NATIVE, gemm).multiplying();

pub const ALL: &[Benchmark] = &[
    GEMM,
    Benchmark::new("fp6_gemm", &FP6_LAYERS, [F16; 2], |w| fp6_gemm(w, E3m2, false)).multiplying(),
    Benchmark::new("fp6_gemm.bf16", &FP6_LAYERS, [Bf16; 2], |w| fp6_gemm(w, E3m2, false)).multiplying(),
    Benchmark::new("fp6_gemm.mx", &FP6_LAYERS, [F16; 2], |w| fp6_gemm(w, E3m2, true)).multiplying(),
    Benchmark::new("fp6_gemm.mx.e2m3", &FP6_LAYERS, [Bf16; 2], |w| fp6_gemm(w, E2m3, true)).multiplying(),
    Benchmark::new("fp6_gemm.mx.e2m3.a8", &PROMPT_LAYERS, [Bf16; 2], |w| fp6_product(w, E2m3, true, true))
        .multiplying(),
    Benchmark::new("linear.f16", &DECODE_LAYERS, [F16; 2], linear).multiplying(),
    Benchmark::new("linear.fp8", &PRODUCTS, NATIVE, linear_in_fp8).multiplying(),
    Benchmark::new("fp8_quantize", &ACTIVATIONS, NATIVE, fp8_quantize),
    Benchmark::new("gated_activation_fp8.fwd", &ACTIVATIONS, NATIVE, gate_in_fp8),
];

const PRODUCTS: Shapes =
    Shapes { forms: &["{m}x{n}x{k}"], accelerator: &[&["8192x8192x8192"]], cpu: &[&["1024x1024x1024"]] };
const FP6_LAYERS: Shapes = Shapes {
    forms: &["m{m}n{n}k{k}"],
    accelerator: &[&["m1", "m16", "m32", "m64", "m128", "m512", "m4096"], WEIGHTS],
    cpu: &[&["m1", "m16"], &["n8192k8192"]],
};
const DECODE_LAYERS: Shapes = Shapes { accelerator: &[&["m1", "m16"], WEIGHTS], ..FP6_LAYERS };
const PROMPT_LAYERS: Shapes = Shapes { accelerator: &[&["m1024", "m4096"], WEIGHTS], ..FP6_LAYERS };
const WEIGHTS: &[&str] = &["n4096k4096", "n14336k4096", "n8192k8192", "n28672k8192", "n8192k28672"];

fn multiplies([m, n, k]: [usize; 3], bytes: f64) -> Result<Cost> {
    Ok(Cost { bytes, flops: 2.0 * m as f64 * n as f64 * k as f64 })
}

fn gemm(w: &mut Workload<'_>) -> Result<Cost> {
    let [m, n, k] = w.dims();
    let (a, b, mut c) = (w.input(&[m, k])?, w.input(&[k, n])?, w.output(&[m, n])?);
    w.repeat(4, |w, _| w.call(Gemm::new(a, b, c.view_mut())))?;
    multiplies([m, n, k], w.bytes(&[m, k]) + w.bytes(&[k, n]) + w.bytes(&[m, n]))
}

/// The dense twin of `fp6_gemm`.
fn linear(w: &mut Workload<'_>) -> Result<Cost> {
    let [m, n, k] = w.dims();
    let (x, mut y) = (w.input(&[m, k])?, w.output(&[m, n])?);
    w.repeat(rotation(w.bytes(&[n, k])), |w, _| {
        let weight = w.input(&[n, k])?.transpose(0, 1)?;
        w.call(Gemm::new(x, weight, y.view_mut()))
    })?;
    multiplies([m, n, k], w.bytes(&[n, k]) + w.bytes(&[m, k]) + w.bytes(&[m, n]))
}

fn linear_in_fp8(w: &mut Workload<'_>) -> Result<Cost> {
    let [m, n, k] = w.dims();
    let mut codes_of = |rows| -> Result<_> {
        let (x, codes, scale) = (w.input(&[rows, k])?, w.tensor(E4m3, &[rows, k])?, w.tensor(F32, &[])?);
        w.prepare(Fp8Quantize::new([x], &mut *scale).codes([&mut *codes]))?;
        Ok((&*codes, &*scale))
    };
    let ((x, x_scale), (weight, weight_scale)) = (codes_of(m)?, codes_of(n)?);
    let mut y = w.output(&[m, n])?;
    w.repeat(4, |w, _| {
        w.call(Linear::new(x, weight, y.view_mut()).x_scale(x_scale).weight_scale(weight_scale))
    })?;
    multiplies([m, n, k], ((m + n) * k) as f64 + w.bytes(&[m, n]))
}

fn fp8_quantize(w: &mut Workload<'_>) -> Result<Cost> {
    let shape = w.dims::<2>();
    let (mut codes, mut transposed) = (w.zeros(E4m3, &shape)?, w.zeros(E4m3, &transposed_shape(shape))?);
    let mut scale = w.zeros(F32, &[])?;
    w.repeat(rotation(w.bytes(&shape)), |w, _| {
        let cast = Fp8Quantize::new([w.input(&shape)?], scale.view_mut());
        w.call(cast.codes([codes.view_mut()]).transposed([transposed.view_mut()]))
    })?;
    moves(w.bytes(&shape) + 2.0 * codes.layout().len() as f64)
}

fn gate_in_fp8(w: &mut Workload<'_>) -> Result<Cost> {
    let shape = w.dims::<2>();
    let (mut y, mut scale) = (w.zeros(E4m3, &shape)?, w.zeros(F32, &[])?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let (gate, up) = (w.input(&shape)?, w.input(&shape)?);
        w.call(GatedActivationFp8::new(gate, y.view_mut(), scale.view_mut()).up(up))
    })?;
    moves(2.0 * w.bytes(&shape) + y.layout().len() as f64)
}

fn fp6_gemm(w: &mut Workload<'_>, format: DType, in_blocks: bool) -> Result<Cost> {
    fp6_product(w, format, in_blocks, false)
}

fn fp6_product(w: &mut Workload<'_>, format: DType, in_blocks: bool, rounds: bool) -> Result<Cost> {
    let [m, n, k] = w.dims();
    let weight_bytes = n as f64 * k as f64 * if in_blocks { 6.25 } else { 6.0 } / 8.0;
    let (x, mut y) = (w.input(&[m, k])?, w.output(&[m, n])?);
    let (weights, scales) = w.fp6_weights(format, in_blocks, [n, k], rotation(weight_bytes))?;
    w.repeat(weights.len(), |w, set| {
        let product = match in_blocks {
            true => Fp6Gemm::block_scaled(x, weights[set], y.view_mut()),
            false => Fp6Gemm::new(x, weights[set], scales, y.view_mut()),
        };
        w.call(product.round_activations(rounds))
    })?;
    multiplies([m, n, k], weight_bytes + w.bytes(&[m, k]) + w.bytes(&[m, n]))
}
