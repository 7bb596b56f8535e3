//! The frame of an op that treats every element alike.

use kernary_core::backend::{Problem, Slot};
use kernary_core::{DType, Refusal};

use super::{Needs, dense, wide};
use crate::blocks::{Buffer, Reader, blocks, store};
use crate::operands::{Operands, Tile};
use crate::parallel::{self, GRAIN};
use crate::simd::Isa;

type Apply<'a, const I: usize, const O: usize> = dyn Fn([&[f32]; I], [&mut [f32]; O]) + Sync + 'a;

/// Contiguous tensors are taken as one row, so only others must be wide.
pub(super) fn accept(p: &Problem, tensors: &[Slot]) -> Result<Needs, Refusal> {
    dense(p, &[], tensors).or_else(|_| wide(p, tensors, &[]))
}

/// Calls `apply` on matching blocks of tensors that have one shape and dense rows.
pub(super) fn map<const I: usize, const O: usize>(
    isa: Isa,
    operands: &Operands<'_>,
    inputs: [Slot; I],
    outputs: [Slot; O],
    apply: &Apply<'_, I, O>,
) {
    // Contiguous tensors are taken as one long row, so that narrow ones fill their vectors too.
    let flat = inputs.iter().chain(&outputs).all(|&slot| operands.problem.layout(slot).is_contiguous());
    let inputs = inputs.map(|slot| if flat { operands.flat(slot).next() } else { operands.optional(slot) });
    let inputs = inputs.map(|input| input.expect("a required slot"));
    let size = [parallel::rows_per_task(inputs[0].width()), GRAIN];
    let outputs =
        outputs.map(|slot| if flat { operands.flat_mut(slot).next() } else { operands.optional_mut(slot) });
    let mut tiles = outputs.map(|output| output.expect("a required slot").split(size));
    let tasks = std::iter::from_fn(|| {
        let next = tiles.each_mut().map(Iterator::next);
        next[0].is_some().then(|| next.map(|tile| tile.expect("outputs of one shape")))
    });
    parallel::for_each(inputs[0].len() * I, tasks, |mut tiles: [Tile<'_>; O]| {
        let mut readers = inputs.map(|input| Reader::new(isa, input));
        let mut buffers = [(); O].map(|()| Buffer::default());
        let direct = tiles.iter().all(|tile| tile.dtype() == DType::F32);
        for row in tiles[0].rows() {
            for cols in blocks(tiles[0].cols()) {
                let given = readers.each_mut().map(|reader| reader.get(row, cols.clone()));
                if direct {
                    apply(given, tiles.each_mut().map(|tile| tile.row_mut(row, cols.clone())));
                    continue;
                }
                apply(given, buffers.each_mut().map(|buffer| buffer.first(cols.len())));
                for (tile, buffer) in tiles.iter_mut().zip(&mut buffers) {
                    store(isa, tile, row, cols.clone(), buffer.first(cols.len()));
                }
            }
        }
    });
}
