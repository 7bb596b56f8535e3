//! Dense matrix products.

use std::ops::Range;

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::gemm::*;

use super::product::{
    DEPTH, Piece, SplitK, for_row_runs, over_cooperative_tiles, over_dots, over_tiles, require_cooperative,
    require_few_rows,
};
use super::{copy, sums};
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::Matrix;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::tiles;
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let slots = &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT];
    vec![
        gpu.kernel("gemm/few_rows", &OP, slots, few_rows),
        gpu.kernel("gemm/cooperative", &OP, slots, cooperative),
        gpu.kernel("gemm/tiled", &OP, slots, tiled),
    ]
}

fn strides(p: &Problem, slot: Slot) -> [usize; 2] {
    let layout = p.layout(slot);
    [0, 1].map(|dim| if layout.shape()[dim] > 1 { layout.strides()[dim] } else { 0 })
}

/// Pushes `kernel` for pieces of the product that have at most so many `terms`, and whose operands fit a binding.
fn push_pieces(
    p: &Problem,
    recipe: &mut Recipe,
    terms: usize,
    kernel: impl Fn(&Piece) -> Dispatch,
) -> Result<(), Refusal> {
    let (c, k) = (p.layout(C), p.layout(A).shape()[1]);
    let bytes = |slot| strides(p, slot).map(|stride| stride * p.layout(slot).dtype().size());
    let ([am, ak], [bk, bn], [cm, cn]) = (bytes(A), bytes(B), bytes(C));
    let sizes = [c.shape()[0], c.shape()[1], k.min(terms)];
    let pieces = tiles(&recipe.capabilities, sizes, 2, &[[am, 0, ak], [0, bn, bk], [cm, cn, 0]]);
    let split_k = SplitK { terms, scratch_limit: p.integer(SCRATCH_LIMIT).try_into().unwrap_or(usize::MAX) };
    let pieces = pieces.into_iter().map(|[m, n, _]| [m, n, 0..k]).collect();
    split_k.push(recipe, pieces, |piece| with_result(kernel(piece), p, piece))
}

/// Gives the shader part of the tensor in `slot`, to index with its two strides.
fn with_strided(
    dispatch: Dispatch,
    p: &Problem,
    slot: Slot,
    [row_name, column_name]: [&'static str; 2],
    [rows, columns]: [&Range<usize>; 2],
) -> Dispatch {
    let [down, across] = strides(p, slot);
    let matrix = copy::element(p, slot).moving(rows, down).moving(columns, across);
    let used = |range: &Range<usize>, stride| if range.len() > 1 { stride } else { 0 };
    (dispatch.elements(slot.name(), Some(matrix).filter(|_| !rows.is_empty() && !columns.is_empty())))
        .count(row_name, used(rows, down))
        .count(column_name, used(columns, across))
}

fn with_result(dispatch: Dispatch, p: &Problem, [m, n, _]: &Piece) -> Result<Dispatch, Refusal> {
    let dispatch = with_strided(dispatch, p, C, ["c_row_stride", "c_column_stride"], [m, n]);
    Ok(dispatch.elements("device_alpha", Matrix::column(p, DEVICE_ALPHA)?).scalar(ALPHA).scalar(BETA))
}

fn tiled(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    push_pieces(p, recipe, recipe.capabilities.loop_limit(0) * DEPTH, |piece @ [m, n, k]| {
        let dispatch = (over_tiles(&wgsl::ops::GEMM_TILES, piece).number("DEPTH", DEPTH))
            .flag("A_TERMS_ARE_NEAR", strides(p, A)[1] == 1)
            .flag("B_TERMS_ARE_NEAR", strides(p, B)[0] == 1);
        let dispatch = with_strided(dispatch, p, A, ["a_row_stride", "a_column_stride"], [m, k]);
        with_strided(dispatch, p, B, ["b_row_stride", "b_column_stride"], [k, n])
    })
}

fn cooperative(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (c, k) = (Matrix::of(p, C)?, p.layout(A).shape()[1]);
    require_cooperative(&recipe.capabilities, p.layout(A).dtype(), k)?;
    // The matrix as it is stored, and whether that is the transpose.
    let stored = |slot| match (strides(p, slot), p.layout(slot).shape()) {
        ([1, stride @ (2..)], &[rows, columns]) => {
            Ok((Matrix::shaped(p, slot, [columns, rows], stride), true))
        }
        _ => Matrix::of(p, slot).map(|matrix| (matrix, false)),
    };
    let ((a, is_a_transposed), (b, is_b_transposed)) = (stored(A)?, stored(B)?);
    let dispatch = over_cooperative_tiles(
        &wgsl::ops::GEMM_COOPERATIVE,
        &[0..c.rows, 0..c.width, 0..k],
        [!is_a_transposed, is_b_transposed],
    );
    let dispatch = dispatch.quads("a", a).quads("b", b).quads("c", c);
    recipe
        .push(dispatch.elements("device_alpha", Matrix::column(p, DEVICE_ALPHA)?).scalar(ALPHA).scalar(BETA))
}

fn few_rows(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (a, b) = (Matrix::of(p, A)?, p.layout(B));
    require_few_rows(a.rows)?;
    // In an iteration, a thread of either kernel takes eight terms, which are 16 quads.
    let terms = 8 * recipe.capabilities.loop_limit(16);
    if let [1, stride] = strides(p, B) {
        let transposed = Matrix::shaped(p, B, [b.shape()[1], b.shape()[0]], stride);
        return push_pieces(p, recipe, terms * THREADS, |piece @ [m, n, k]| {
            over_dots(&wgsl::ops::GEMM_DOTS, piece, 32)
                .quads("b", transposed.rows(n).columns(k))
                .quads("a", a.rows(m).columns(k))
        });
    }
    let b = Matrix::of(p, B)?;
    push_pieces(p, recipe, terms * sums::SHARES, |piece @ [m, n, k]| {
        for_row_runs(sums::over_strips(&wgsl::ops::GEMM_COLUMNS, n.len()), piece)
            .quads("b", b.rows(k).columns(n))
            .quads("a", a.rows(m).columns(k))
    })
}
