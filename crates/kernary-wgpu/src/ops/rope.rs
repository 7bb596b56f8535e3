//! Rotary position embedding.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::rope::*;

use super::copy;
use crate::dispatch::Dispatch;
use crate::matrix::Matrix;
use crate::params::Param;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::tiles;
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let slots = &[Q, Q_OUT, Q_IN_PLACE, K, K_OUT, K_IN_PLACE, COS, SIN, INTERLEAVED, BACKWARD, LANE_TABLES];
    vec![gpu.kernel("rope/quads", &OP, slots, |p, recipe| {
        let pairs = [[Q, Q_OUT], [Q_IN_PLACE; 2], [K, K_OUT], [K_IN_PLACE; 2]];
        pairs.into_iter().filter(|[input, _]| p.has(*input)).try_for_each(|slots| turn(p, recipe, slots))
    })]
}

/// The strides of a tensor along batches, heads and positions, with 0 where it broadcasts.
fn outer_strides(p: &Problem, slot: Slot) -> Result<[usize; 3], Refusal> {
    let layout = p.layout(slot);
    let stride = |dim: usize| if layout.shape()[dim] == 1 { 0 } else { layout.strides()[dim] };
    let last = layout.shape().len() - 1;
    p.require_dense_last_dimension(slot)?;
    Ok(if last == 3 { [stride(0), stride(1), stride(2)] } else { [stride(0), 0, stride(1)] })
}

fn turn(p: &Problem, recipe: &mut Recipe, [input, output]: [Slot; 2]) -> Result<(), Refusal> {
    let (layout, pairs) = (p.layout(input), Arguments(p).pairs());
    if layout.is_empty() {
        return Ok(());
    }
    if input != output {
        let mut passed = copy::axes(p, [input, output]);
        passed[3].size -= 2 * pairs;
        let [from, to] = [input, output]
            .map(|slot| copy::element(p, slot).advance(2 * pairs * p.layout(slot).strides()[3]));
        copy::push(recipe, Some(from), to, passed, None)?;
    }
    if pairs == 0 {
        return Ok(());
    }

    let lanes = if p.has(INTERLEAVED) { [1, 2 * pairs] } else { [2, pairs] };
    let (mut operands, entries) = (Vec::new(), if p.has(LANE_TABLES) { lanes } else { [1, pairs] });
    for (slot, shape) in [(input, lanes), (output, lanes), (COS, entries), (SIN, entries)] {
        operands.push((Matrix::shaped(p, slot, shape, pairs), outer_strides(p, slot)?));
    }
    // Threads follow the input's memory.
    let mut order = [2, 1, 0];
    order.sort_by_key(|&dim| operands[0].1[dim]);
    // The last dimension is a head's two ends.
    let in_bytes = |(matrix, strides): &(Matrix, [usize; 3])| {
        let [a, b, c] = order.map(|dim| strides[dim] * matrix.dtype.size());
        [a, b, c, matrix.span_bytes()]
    };
    let [a, b, c] = order.map(|dim| layout.shape()[dim]);
    let byte_strides: Vec<_> = operands.iter().map(in_bytes).collect();
    for [ranges @ .., _] in tiles(&recipe.capabilities, [a, b, c, 2], 3, &byte_strides) {
        let moves = || ranges.iter().zip(order);
        let matrices = [0, 1, 2, 3].map(|index| {
            let (matrix, strides) = operands[index];
            Some(moves().fold(matrix, |matrix, (range, dim)| matrix.moving(range, strides[dim])))
        });
        let (stride, heads) =
            (|index: usize, dim: usize| operands[index].1[dim], ranges.iter().map(|r| r.len()).product());
        let axes = moves().map(|(range, dim)| [range.len(), stride(0, dim), stride(1, dim), 0]).collect();
        let direction = if p.has(BACKWARD) { -1.0 } else { 1.0 };
        recipe.push(
            Dispatch::over_quads(&wgsl::ops::ROPE, [heads, pairs], 1)
                .flag("INTERLEAVED", p.has(INTERLEAVED))
                .flag("BY_LANE", p.has(LANE_TABLES))
                .each_by_quads(["x", "y", "cosines", "sines"], matrices)
                .count("heads", heads)
                .float("direction", move |_| direction)
                .param("axes", Param::Table(axes))
                .param(
                    "table_strides",
                    Param::Table(order.map(|dim| [stride(2, dim), stride(3, dim), 0, 0]).into()),
                ),
        )?;
    }
    Ok(())
}
