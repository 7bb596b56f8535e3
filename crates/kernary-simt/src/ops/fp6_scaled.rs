//! The host side of `fp6_scaled.h`: the FP6 product on matrix units that take MXFP6 as it is.
//!
//! No size here has been timed.

use kernary_core::backend::Problem;
use kernary_core::ops::fp6_gemm::{BIAS, ROUND_ACTIVATIONS, WEIGHT, Y};
use kernary_core::{DType, Refusal};

use super::Matrix;
use super::fp6::Packing;
use super::fp6_gemm::{Product, TILE_COLUMNS, TILE_ROWS};
use super::fp6_round_rows::{Order, round_rows_alone};
use crate::{Arch, Launch, Params, Recipe, Source, fields};

const TILES: usize = 2;
const BATCHES: usize = 8;
const BLOCK_WAVES: usize = 4;
/// With fewer, the time goes to reading the weight, and rounding gains nothing.
const LEAST_TOKENS: usize = 129;
/// `fp6_round_rows.cu` counts columns in 32 bits.
const MAX_K: usize = 1 << 30;

/// The launches for a vendor's `source`, whose instruction takes so many `tokens`.
///
/// It refuses less than a wave's whole share, so that no check on first use leaves a lane or a register of the
/// instruction untried.
pub fn recipe(arch: &Arch, p: &Problem, source: Source, tokens: usize) -> Result<Recipe, Refusal> {
    let product = Product::of(arch, p)?;
    if !(p.has(ROUND_ACTIVATIONS) && product.has_block_scales()) || product.dtype() == DType::F32 {
        return Err(Refusal::new(format!("needs {ROUND_ACTIVATIONS}, block scales, and f16 or bf16")));
    }
    let size @ [m, n, k] = product.size();
    let least = [LEAST_TOKENS, TILES * TILE_ROWS, TILE_COLUMNS];
    if size.iter().zip(least).any(|(&found, least)| found < least) {
        return Err(Refusal::no_gain(format!("is for M, N and K of at least {least:?}, got {size:?}")));
    }
    let Some(x_stride) = product.aligned_x_stride().filter(|_| k.is_multiple_of(16) && k <= MAX_K) else {
        return Err(Refusal::new(format!(
            "needs rows of `x` that are aligned to 16 bytes, and a multiple of 16 up to {MAX_K} long"
        )));
    };
    let (weight, y) = (p.layout(WEIGHT), Matrix::of(p, Y)?);
    let (rounded, scales) = round_rows_alone(arch, product, x_stride, Order::Plain);
    let source = (Packing::of(arch, weight).define(source, weight.dtype()))
        .dtype("T", y.dtype)
        .dtype("BIAS_T", p.dtype(BIAS).unwrap_or(y.dtype))
        .number("TILES", TILES)
        .number("BATCHES", BATCHES)
        .number("BLOCK_WAVES", BLOCK_WAVES);
    let blocks = product.row_tiles().div_ceil(BLOCK_WAVES * TILES) * m.div_ceil(BATCHES * tokens);
    let params = Params::of(move |args| {
        fields! {
            x: fields! { data: args.scratch(0), stride: k },
            x_scales: args.scratch(scales),
            y: args.rows(y),
            weight: args.address(WEIGHT),
            bias: args.address(BIAS),
            m,
            n,
            k,
        }
    });
    Ok(rounded.then(source, &[Launch::new("fp6_gemm", blocks, BLOCK_WAVES * arch.wave)], params))
}
