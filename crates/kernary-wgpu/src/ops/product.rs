//! What the dense and FP6 products share: their grids, and cutting long sums.

use std::ops::Range;

use kernary_core::{DType, Refusal};

use crate::capabilities::Capabilities;
use crate::dispatch::{Dispatch, THREADS, team_for};
use crate::recipe::Recipe;
use crate::shader::File;
use crate::tiles::runs;

/// `SIDE` in the tiled kernels.
pub(super) const SIDE: usize = 64;
/// The terms that `tile_product.wgsl` takes in an iteration.
pub(super) const DEPTH: usize = 16;
/// Up to this many rows, reading the other operand again for each run of them beats padding them to a tile.
const FEW_ROWS: usize = 16;
const RUN_ROWS: usize = 4;
/// The most scratch for sums on their way from one run of terms to the next: 2048 tiles.
const CARRIED_BYTES: usize = 32 << 20;

/// The rows, columns and terms of a piece of a product.
pub(super) type Piece = [Range<usize>; 3];

fn sized(dispatch: Dispatch, [m, n, k]: &Piece) -> Dispatch {
    dispatch.count("m", m.len()).count("n", n.len()).count("k", k.len())
}

/// A workgroup for each square of [`SIDE`] by [`SIDE`] results.
pub(super) fn over_tiles(kernel: &'static File, piece: &Piece) -> Dispatch {
    let workgroups = piece[0].len().div_ceil(SIDE) * piece[1].len().div_ceil(SIDE);
    sized(Dispatch::new(kernel, workgroups), piece)
}

/// A workgroup for each square of `cooperative.wgsl`.
pub(super) fn over_cooperative_tiles(
    kernel: &'static File,
    piece: &Piece,
    terms_are_near: [bool; 2],
) -> Dispatch {
    let workgroups = piece[0].len().div_ceil(2 * SIDE) * piece[1].len().div_ceil(2 * SIDE);
    (sized(Dispatch::new(kernel, workgroups).team(32), piece))
        .flag("A_TERMS_ARE_NEAR", terms_are_near[0])
        .flag("B_TERMS_ARE_NEAR", terms_are_near[1])
}

/// Cooperative matrices take a whole sum at once. In an iteration, a thread fetches eight quads.
pub(super) fn require_cooperative(
    capabilities: &Capabilities,
    dtype: DType,
    terms: usize,
) -> Result<(), Refusal> {
    let most = 32 * capabilities.loop_limit(8);
    Err(Refusal::new(match dtype {
        _ if !capabilities.cooperative => "needs cooperative matrices of 16×16, in subgroups of 32".into(),
        DType::F16 if terms <= most => return Ok(()),
        _ => format!("takes up to {most} terms of f16, got {terms} of {dtype}"),
    }))
}

pub(super) fn require_few_rows(rows: usize) -> Result<(), Refusal> {
    if rows > FEW_ROWS {
        return Err(Refusal::new(format!("takes up to {FEW_ROWS} rows, got {rows}")));
    }
    Ok(())
}

/// Repeats the workgroups of `dispatch` for each run of rows.
pub(super) fn for_row_runs(dispatch: Dispatch, piece: &Piece) -> Dispatch {
    let (rows, runs) = (piece[0].len(), piece[0].len().div_ceil(RUN_ROWS));
    let dispatch = Dispatch { workgroups: dispatch.workgroups * runs, ..dispatch };
    sized(dispatch, piece).number("ROWS", rows.div_ceil(runs.max(1))).count("row_runs", runs)
}

/// A team for every four columns of the result, whose members take about `terms_each` terms.
pub(super) fn over_dots(kernel: &'static File, piece: &Piece, terms_each: usize) -> Dispatch {
    let team = team_for(piece[2].len(), terms_each, THREADS);
    for_row_runs(Dispatch::in_teams(kernel, piece[1].len().div_ceil(4), team), piece)
}

/// How a long sum is cut into runs of terms.
pub(super) struct SplitK {
    /// The most in a run.
    pub terms: usize,
    pub scratch_limit: usize,
}

impl SplitK {
    /// Pushes `kernel` for each run of terms of `pieces`, which have all the terms. If there are several runs, pieces
    /// are also cut into blocks whose sums fit the scratch.
    pub fn push(
        self,
        recipe: &mut Recipe,
        pieces: Vec<Piece>,
        kernel: impl Fn(&Piece) -> Result<Dispatch, Refusal>,
    ) -> Result<(), Refusal> {
        let largest = |dim: usize| pieces.iter().map(|piece| piece[dim].len()).max().unwrap_or(0);
        let (mut block, mut carried) = ([usize::MAX; 2], None);
        if largest(2) > self.terms {
            let bytes = self.scratch_limit.min(CARRIED_BYTES).min(recipe.capabilities.span_bytes());
            let sums: usize = 1 << (bytes / size_of::<f32>()).ilog2();
            let rows = largest(0).min(1 << (sums.ilog2() / 2));
            block = [rows, sums / rows.next_power_of_two()];
            carried = Some(recipe.scratch(rows, block[1].min(largest(1))));
        }
        for [m, n, k] in pieces {
            for m in runs(m, block[0]) {
                for n in runs(n.clone(), block[1]) {
                    for terms in runs(k.clone(), self.terms) {
                        let dispatch = kernel(&[m.clone(), n.clone(), terms.clone()])?;
                        recipe.push(
                            (dispatch.elements("carried", carried))
                                .count("is_first", (terms.start == 0).into())
                                .count("is_last", (terms.end == k.end).into()),
                        )?;
                    }
                }
            }
        }
        Ok(())
    }
}
