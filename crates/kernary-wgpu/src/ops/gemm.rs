//! Dense matrix products, and the grids that the FP6 product shares with them.

use std::ops::Range;

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::gemm::*;

use super::{copy, sums};
use crate::dispatch::{Dispatch, THREADS, team_for};
use crate::matrix::Matrix;
use crate::recipe::{Gpu, Recipe};
use crate::shader::{File, wgsl};
use crate::tiles::tiles;

/// `SIDE` and `DEPTH` in `product_tiles.wgsl`.
const SIDE: usize = 64;
const DEPTH: usize = 16;
/// Up to this many rows, reading the other operand again for each run of them beats padding them to a tile.
const FEW_ROWS: usize = 16;
const RUN_ROWS: usize = 4;
const PRODUCT: File = wgsl!("ops/product");

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let slots = &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT];
    vec![gpu.kernel("gemm/few_rows", &OP, slots, few_rows), gpu.kernel("gemm/tiled", &OP, slots, tiled)]
}

/// The rows, columns and terms of a piece of a product.
pub(super) type Piece = [Range<usize>; 3];

fn sized(dispatch: Dispatch, [m, n, k]: &Piece) -> Dispatch {
    dispatch.count("m", m.len()).count("n", n.len()).count("k", k.len())
}

/// A workgroup for each square of [`SIDE`] by [`SIDE`] results.
pub(super) fn over_tiles(files: &[File], piece: &Piece) -> Dispatch {
    let workgroups = piece[0].len().div_ceil(SIDE) * piece[1].len().div_ceil(SIDE);
    sized(Dispatch::new(&[&[PRODUCT], files].concat(), workgroups), piece)
}

pub(super) fn require_few_rows(rows: usize) -> Result<(), Refusal> {
    if rows > FEW_ROWS {
        return Err(Refusal::new(format!("takes up to {FEW_ROWS} rows, got {rows}")));
    }
    Ok(())
}

/// Repeats the workgroups of `dispatch` for each run of rows.
fn for_row_runs(dispatch: Dispatch, piece: &Piece) -> Dispatch {
    let (rows, runs) = (piece[0].len(), piece[0].len().div_ceil(RUN_ROWS));
    let dispatch = Dispatch { workgroups: dispatch.workgroups * runs, ..dispatch };
    sized(dispatch, piece).number("ROWS", rows.div_ceil(runs.max(1))).count("row_runs", runs)
}

/// A team for every four columns of the result, whose members take about `terms_each` terms.
pub(super) fn over_dots(files: &[File], piece: &Piece, terms_each: usize) -> Dispatch {
    let team = team_for(piece[2].len(), terms_each, THREADS);
    for_row_runs(Dispatch::in_teams(&[&[PRODUCT], files].concat(), piece[1].len().div_ceil(4), team), piece)
}

fn strides(p: &Problem, slot: Slot) -> [usize; 2] {
    let layout = p.layout(slot);
    [0, 1].map(|dim| if layout.shape()[dim] > 1 { layout.strides()[dim] } else { 0 })
}

/// The sum is never cut, since a 16-bit result would be rounded once for each part.
fn pieces(p: &Problem, recipe: &Recipe) -> Vec<Piece> {
    let (c, k) = (p.layout(C), p.layout(A).shape()[1]);
    let bytes = |slot| strides(p, slot).map(|stride| stride * p.layout(slot).dtype().size());
    let ([am, ak], [bk, bn], [cm, cn]) = (bytes(A), bytes(B), bytes(C));
    tiles(&recipe.capabilities, [c.shape()[0], c.shape()[1], k], 2, &[[am, 0, ak], [0, bn, bk], [cm, cn, 0]])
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
    let files = [wgsl!("ops/gemm"), wgsl!("ops/gemm_operands"), wgsl!("ops/product_tiles")];
    pieces(p, recipe).iter().try_for_each(|piece @ [m, n, k]| {
        let dispatch = (over_tiles(&files, piece).number("DEPTH", DEPTH))
            .flag("A_TERMS_ARE_NEAR", strides(p, A)[1] == 1)
            .flag("B_TERMS_ARE_NEAR", strides(p, B)[0] == 1);
        let dispatch = with_strided(dispatch, p, A, ["a_row_stride", "a_column_stride"], [m, k]);
        let dispatch = with_strided(dispatch, p, B, ["b_row_stride", "b_column_stride"], [k, n]);
        recipe.push(with_result(dispatch, p, piece)?)
    })
}

fn few_rows(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (a, b, epilogue) = (Matrix::of(p, A)?, p.layout(B), wgsl!("ops/gemm"));
    require_few_rows(a.rows)?;
    let transposed = match strides(p, B) {
        [1, stride] => Some(Matrix::shaped(p, B, [b.shape()[1], b.shape()[0]], stride)),
        _ => None,
    };
    pieces(p, recipe).iter().try_for_each(|piece @ [m, n, _]| {
        let dispatch = match transposed {
            Some(b) => over_dots(&[epilogue, wgsl!("ops/gemm_dots")], piece, 32).quads("b", b.rows(n)),
            None => for_row_runs(
                sums::over_strips(&[PRODUCT, epilogue, wgsl!("ops/gemm_columns")], n.len()),
                piece,
            )
            .quads("b", Matrix::of(p, B)?.columns(n)),
        };
        recipe.push(with_result(dispatch.quads("a", a.rows(m)), p, piece)?)
    })
}
