//! The product of e2m3 weights with activations that are rounded to 8 bits, by AVX2's integer dot products.
//!
//! Eight times an e2m3 value is an integer up to 60. A block's products are summed exactly, and then scaled in f32.

use std::arch::x86_64::*;

use fearless_simd::Level;
use kernary_core::backend::Problem;
use kernary_core::ops::fp6_gemm::{OP, ROUND_ACTIVATIONS, WEIGHT, Y};
use kernary_core::ops::fp6_pack::BLOCK;
use kernary_core::{DType, Refusal, Result};

use super::gemm::{self, Layer};
use super::packing::{CELL_DEPTH, Cell, Scales};
use crate::blocks::{load, pieces};
use crate::kernels::{CpuKernel, Needs};
use crate::operands::Operands;
use crate::simd::{Isa, LANES, Vector, math, vectorized};
use crate::{memory, parallel, prefetch};

/// The rows that share each decoded weight.
const GROUP: usize = 4;
/// The rows and the channels of a task.
const TASK: [usize; 2] = [64, 4 * LANES];
/// How far ahead a panel's bytes are asked for.
const AHEAD: usize = 1536;
/// A block below this is scaled as if it reached it, so that its factor is finite.
const LEAST_TOP: f32 = 1e-30;

pub(crate) static KERNEL: CpuKernel =
    CpuKernel { name: "fp6_gemm/integers", op: &OP, last_slot: ROUND_ACTIVATIONS, accept, run };

/// A block of a row of `x`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Rounded {
    /// Four to a word, with each pair swapped.
    integers: [i32; BLOCK / 4],
    /// With the weights' eighth.
    scale: f32,
}

fn accept(p: &Problem) -> Result<Needs, Refusal> {
    if !p.has(ROUND_ACTIVATIONS) || p.dtype(WEIGHT) != Some(DType::E2m3) || Level::new().as_avx2().is_none() {
        return Err(Refusal::new(format!("needs {ROUND_ACTIVATIONS}, a weight in e2m3, and AVX2")));
    }
    gemm::accept(p)?;
    Ok(Needs::scratch::<Rounded>(
        p.rows(Y)?.count.saturating_mul(p.layout(WEIGHT).shape()[1].div_ceil(BLOCK)),
    ))
}

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let Some(avx2) = Level::new().as_avx2().filter(|_| !matches!(isa, Isa::Portable)) else {
        return gemm::blocked(isa, operands);
    };
    let (layer, y, rounded) =
        (Layer::new(isa, operands), operands.rows_mut(Y), operands.scratch::<Rounded>());
    let (depth, blocks) = (layer.x.width(), layer.x.width().div_ceil(BLOCK));
    parallel::try_for_each(
        layer.x.len(),
        rounded.chunks_mut(blocks.max(1)).enumerate(),
        |(row, rounded)| {
            let mut values = memory::workspace(blocks * BLOCK)?;
            load(isa, layer.x, row, 0..depth, &mut values[..depth]);
            round(isa, values.as_chunks().0, rounded);
            Ok(())
        },
    )?;
    parallel::try_for_each(gemm::work(y.len(), depth), y.split(TASK), |y| {
        let mut sums = memory::workspace(y.rows().len() * TASK[1])?;
        for (panel, channels) in pieces(y.cols(), LANES).enumerate() {
            let (cells, scales) =
                (layer.weight.cells(channels.start, 0..depth), layer.weight.scales(channels.start, 0..depth));
            for (rows, sums) in pieces(y.rows(), GROUP).zip(sums.chunks_mut(GROUP * TASK[1])) {
                let x = std::array::from_fn(|at| {
                    &rounded[(rows.start + at).min(rows.end - 1) * blocks..][..blocks]
                });
                let found = if rows.len() == 1 {
                    [single(avx2, cells, scales, [x[0]])[0]; GROUP]
                } else {
                    group(avx2, cells, scales, x)
                };
                sums.chunks_mut(TASK[1])
                    .zip(found)
                    .for_each(|(sums, found)| sums.as_chunks_mut().0[panel] = found);
            }
        }
        layer.finish(sums.chunks(TASK[1]), y);
        Ok(())
    })
}

vectorized! {
    fn round(blocks: &[[f32; BLOCK]], rounded: &mut [Rounded]) {
        // Adding it leaves the nearest integer in the low bits.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        for (block, rounded) in blocks.iter().zip(rounded) {
            let [low, high] = [V::load(block), V::load(&block[LANES..])];
            let top = math::abs(low).max(math::abs(high)).reduce(|a, b| if a > b { a } else { b }).max(LEAST_TOP);
            let nan_unless_finite = (low * V::zero() + high * V::zero()).reduce(|a, b| a + b);
            let round = |at: usize| (block[at ^ 1] * (127.0 / top) + ROUNDER).to_bits() as u8;
            let integers: [u8; BLOCK] = std::array::from_fn(round);
            *rounded = Rounded { integers: bytemuck::cast(integers), scale: top / (127.0 * 8.0) + nan_unless_finite };
        }
    }
}

/// Defines `$name`, which gives a panel's sums for so many rows. Its two vectors of sums hold channels 0 to 3 and 8 to
/// 11, and the others.
macro_rules! panel_sums {
    ($name:ident, $rows:expr) => {
        fearless_simd::kernel!(
            fn $name(
                _token: Avx2,
                cells: &[Cell],
                scales: Option<&[Scales]>,
                x: [&[Rounded]; $rows],
            ) -> [[f32; LANES]; $rows] {
                let bytes = |byte: u8| _mm256_set1_epi8(byte as i8);
                // What the two highest binades add to a code's magnitude.
                let steps: __m256i =
                    bytemuck::cast([[0u8, 1, 2, 3, 4, 5, 6, 7, 8, 11, 14, 17, 20, 23, 26, 29]; 2]);
                let magnitudes = |codes| {
                    let bits = _mm256_and_si256(_mm256_srli_epi16::<2>(codes), bytes(31));
                    _mm256_add_epi8(bits, _mm256_shuffle_epi8(steps, _mm256_subs_epu8(bits, bytes(16))))
                };
                let mut totals = [[_mm256_setzero_ps(); 2]; $rows];
                for (block, cells) in cells.chunks(BLOCK / CELL_DEPTH).enumerate() {
                    let (mut sums, x) = ([[_mm256_setzero_si256(); 2]; $rows], x.map(|row| &row[block]));
                    for (at, cell) in cells.iter().enumerate().take(BLOCK / CELL_DEPTH) {
                        let later = std::ptr::from_ref(cell).cast::<u8>().wrapping_add(AHEAD);
                        prefetch::line(later);
                        prefetch::line(later.wrapping_add(size_of::<Cell>() / 2));
                        let [a, b, c]: [__m256i; 3] = bytemuck::cast(*cell);
                        let nibble = |words| _mm256_and_si256(words, _mm256_set1_epi16(15));
                        let d = _mm256_or_si256(
                            _mm256_slli_epi16::<12>(a),
                            _mm256_or_si256(
                                _mm256_slli_epi16::<8>(nibble(b)),
                                _mm256_slli_epi16::<4>(nibble(c)),
                            ),
                        );
                        // Each code at the top of a byte, with the later column of a pair first.
                        let spread = |words| {
                            _mm256_blendv_epi8(words, _mm256_srli_epi16::<2>(words), _mm256_set1_epi16(0xff))
                        };
                        let (a, b, c, d) = (spread(a), spread(b), spread(c), spread(d));
                        for half in 0..2 {
                            let interleave = |p, q| {
                                if half == 0 {
                                    _mm256_unpacklo_epi16(p, q)
                                } else {
                                    _mm256_unpackhi_epi16(p, q)
                                }
                            };
                            let (first, second) = (interleave(a, b), interleave(c, d));
                            let (first_sizes, second_sizes) = (magnitudes(first), magnitudes(second));
                            for row in 0..$rows {
                                let signed = |word: usize, codes| {
                                    _mm256_sign_epi8(_mm256_set1_epi32(x[row].integers[2 * at + word]), codes)
                                };
                                // Four products fit 16 bits.
                                let fours = _mm256_add_epi16(
                                    _mm256_maddubs_epi16(first_sizes, signed(0, first)),
                                    _mm256_maddubs_epi16(second_sizes, signed(1, second)),
                                );
                                sums[row][half] = _mm256_add_epi32(
                                    sums[row][half],
                                    _mm256_madd_epi16(fours, _mm256_set1_epi16(1)),
                                );
                            }
                        }
                    }
                    let exponents = _mm256_cvtepu8_epi16(bytemuck::cast(
                        scales.map_or([127; LANES], |scales| scales[block]),
                    ));
                    let (words, zero) = (
                        _mm256_max_epu16(_mm256_slli_epi16::<7>(exponents), _mm256_set1_epi16(1 << 6)),
                        bytes(0),
                    );
                    let powers = [_mm256_unpacklo_epi16(zero, words), _mm256_unpackhi_epi16(zero, words)];
                    for row in 0..$rows {
                        for half in 0..2 {
                            let sum = _mm256_mul_ps(
                                _mm256_cvtepi32_ps(sums[row][half]),
                                _mm256_set1_ps(x[row].scale),
                            );
                            totals[row][half] =
                                _mm256_fmadd_ps(sum, _mm256_castsi256_ps(powers[half]), totals[row][half]);
                        }
                    }
                }
                totals.map(|[low, high]| {
                    bytemuck::cast([
                        _mm256_permute2f128_ps::<0x20>(low, high),
                        _mm256_permute2f128_ps::<0x31>(low, high),
                    ])
                })
            }
        );
    };
}

panel_sums!(single, 1);
panel_sums!(group, GROUP);
