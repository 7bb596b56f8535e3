//! Cutting work into pieces whose operands each fit a binding, or whose loops are short enough.

use std::ops::Range;

use crate::capabilities::Capabilities;
use crate::matrix::Matrix;

/// SplitK fall on multiples of this where they can, which keeps aligned operands aligned.
const CUT: usize = 64;
const LARGEST_ELEMENT: usize = 8;

/// A length of 1 to `most` at which to cut.
pub(crate) fn aligned_cut(most: usize) -> usize {
    if most > CUT { most / CUT * CUT } else { most.max(1) }
}

/// Covers `sizes` with boxes, in none of which an operand spans more than a binding. `strides` has each operand's
/// steps in bytes. Only the first `cuttable` dimensions are cut; a box that is still too large is refused later.
pub(crate) fn tiles<const D: usize>(
    capabilities: &Capabilities,
    sizes: [usize; D],
    cuttable: usize,
    strides: &[[usize; D]],
) -> Vec<[Range<usize>; D]> {
    if sizes[..cuttable].contains(&0) {
        return Vec::new();
    }
    let limit = capabilities.span_bytes() - LARGEST_ELEMENT;
    let (mut done, mut pending) = (Vec::new(), vec![sizes.map(|size| 0..size)]);
    while let Some(tile) = pending.pop() {
        let reach =
            |strides: &[usize; D], dim: usize| tile[dim].len().saturating_sub(1).saturating_mul(strides[dim]);
        let span = |strides: &[usize; D], dims: Range<usize>| {
            dims.map(|dim| reach(strides, dim)).fold(0, usize::saturating_add)
        };
        let can_shrink =
            |strides: &&[usize; D]| span(strides, 0..D) > limit && span(strides, cuttable..D) <= limit;
        let widest = |strides| (0..cuttable).max_by_key(|&dim| reach(strides, dim));
        let Some(dim) = strides.iter().find(can_shrink).and_then(widest) else {
            done.push(tile);
            continue;
        };
        let Range { start, end } = tile[dim];
        let middle = start + aligned_cut((end - start) / 2);
        for part in [middle..end, start..middle] {
            pending.push(std::array::from_fn(|d| if d == dim { part.clone() } else { tile[d].clone() }));
        }
    }
    done
}

/// `whole` in runs of `most`, and then the rest. An empty one is one run.
pub(crate) fn runs(whole: Range<usize>, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let starts = (whole.start..whole.end.max(whole.start + 1)).step_by(most);
    starts.map(move |start| start..start.saturating_add(most).min(whole.end))
}

/// Runs of whole rows of `matrices`, which have equally many. There is none if they have none.
pub(crate) fn row_runs(capabilities: &Capabilities, matrices: &[Option<Matrix>]) -> Vec<Range<usize>> {
    let present = || matrices.iter().flatten();
    let rows = present().map(|matrix| matrix.rows).max().unwrap_or(0);
    // The second dimension is a row's two ends.
    let ends = |matrix: &Matrix| [matrix.stride, matrix.width].map(|n| n.saturating_mul(matrix.dtype.size()));
    let strides: Vec<_> = present().map(ends).collect();
    tiles(capabilities, [rows, 2], 1, &strides).into_iter().map(|[run, _]| run).collect()
}
