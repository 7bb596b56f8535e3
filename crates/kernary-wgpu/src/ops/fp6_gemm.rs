//! Products with FP6 weights.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::fp6_gemm::*;
use kernary_core::ops::fp6_pack::BLOCK;

use super::fp6::{self, BAND_ROWS, CELL_COLUMNS, Packed};
use super::product::{self, SplitK};
use crate::dispatch::THREADS;
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::tiles::tiles;
use crate::wgsl;

/// What a large GPU needs to hide the latency of memory.
const BUSY_THREADS: usize = 1 << 17;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let slots = &[X, WEIGHT, SCALES, Y, BIAS, ROUND_ACTIVATIONS];
    vec![
        gpu.kernel("fp6_gemm/few_rows", &OP, slots, |p, recipe| {
            product::require_few_rows(p.rows(X)?.count)?;
            choose(p, recipe, Way::FewRows)
        }),
        gpu.kernel("fp6_gemm/cooperative", &OP, slots, cooperative),
        gpu.kernel("fp6_gemm/tiled", &OP, slots, |p, recipe| choose(p, recipe, Way::Tiles)),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    FewRows,
    Tiles,
    /// Only the tiles in which a block scale makes weights that f16 lacks.
    TilesBeyondF16,
}

fn cooperative(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (x, y, packed) = (Matrix::of(p, X)?, Matrix::of(p, Y)?, Packed::of(p, WEIGHT)?);
    product::require_cooperative(&recipe.capabilities, x.dtype, x.width)?;
    let piece @ [_, n, k] = &[0..x.rows, 0..y.width, 0..x.width];
    let (words, packed_scales) = packed.part(n, k);
    let dispatch = product::over_cooperative_tiles(&wgsl::ops::FP6_GEMM_COOPERATIVE, piece, [true; 2]);
    recipe.push(
        (dispatch.number("MANTISSA_BITS", fp6::mantissa_bits(p.layout(WEIGHT).dtype())))
            .quads("x", x)
            .quads("packed", words)
            .quads("y", y)
            .elements("packed_scales", packed_scales)
            .elements("scales", Matrix::column(p, SCALES)?)
            .elements("bias", Matrix::column(p, BIAS)?),
    )?;
    if p.has(SCALES) { Ok(()) } else { choose(p, recipe, Way::TilesBeyondF16) }
}

fn choose(p: &Problem, recipe: &mut Recipe, way: Way) -> Result<(), Refusal> {
    let has_few_rows = way == Way::FewRows;
    let (x, y, packed) = (Matrix::of(p, X)?, Matrix::of(p, Y)?, Packed::of(p, WEIGHT)?);
    let per_column = [Matrix::column(p, SCALES)?, Matrix::column(p, BIAS)?];

    // The third dimension is the two ends of a row of x, of a band, and of a band's results.
    let (size, band) = (x.dtype.size(), packed.band_bytes());
    let byte_strides = [
        [x.stride * size, 0, x.width * size],
        [0, band, band],
        [y.stride * size, BAND_ROWS * size, BAND_ROWS * size],
    ];
    let limit = |quads| recipe.capabilities.loop_limit(quads);
    // A iteration fetches three quads of the weight, and a cell of each of four rows of x or one quad of it.
    let terms = CELL_COLUMNS * if has_few_rows { limit(3 + 16) * THREADS } else { limit(3 + 1) };
    let split_k = SplitK { terms: terms.next_multiple_of(BLOCK), scratch_limit: usize::MAX };
    let whole = |[m, bands, _]: [_; 3]| [m, packed.bands(&bands).2, 0..x.width];
    let pieces = tiles(&recipe.capabilities, [x.rows, packed.band_count(), 2], 2, &byte_strides);
    split_k.push(recipe, pieces.into_iter().map(whole).collect(), |piece @ [m, n, k]| {
        let ((words, packed_scales), [scales, bias]) = (packed.part(n, k), rows_of(per_column, n));
        let dispatch = match has_few_rows {
            true => product::over_dots(
                &wgsl::ops::FP6_GEMM_DOTS,
                piece,
                (n.len() / BAND_ROWS * k.len() / BUSY_THREADS).clamp(CELL_COLUMNS, 8 * CELL_COLUMNS),
            ),
            false => product::over_tiles(&wgsl::ops::FP6_GEMM_TILES, piece)
                .flag("ONLY_BEYOND_F16", way == Way::TilesBeyondF16),
        };
        Ok((dispatch.number("MANTISSA_BITS", fp6::mantissa_bits(p.layout(WEIGHT).dtype())))
            .quads("x", x.rows(m).columns(k))
            .quads("packed", words)
            .elements("packed_scales", packed_scales)
            .elements("scales", scales)
            .elements("bias", bias)
            .elements("y", y.rows(m).columns(n)))
    })
}
