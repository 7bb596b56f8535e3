//! Copies, casts and fills.

use kernary_core::backend::{Axis, KernelDef, Problem, Slot};
use kernary_core::ops::{copy, fill};
use kernary_core::{DType, Refusal};

use crate::dispatch::Dispatch;
use crate::matrix::Matrix;
use crate::params::Param;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::tiles;
use crate::wgsl;

const MAX_RANK: usize = 6;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("copy/strided", &copy::OP, &[copy::SRC, copy::DST], |p, recipe| {
            push(
                recipe,
                Some(element(p, copy::SRC)),
                element(p, copy::DST),
                axes(p, [copy::SRC, copy::DST]),
                None,
            )
        }),
        gpu.kernel("fill/strided", &fill::OP, &[fill::DST, fill::VALUE], |p, recipe| {
            push(recipe, None, element(p, fill::DST), axes(p, [fill::DST; 2]), Some(fill::VALUE))
        }),
    ]
}

/// The first element of the tensor in `slot`.
pub(super) fn element(p: &Problem, slot: Slot) -> Matrix {
    Matrix::shaped(p, slot, [1, 1], 0)
}

pub(super) fn axes(p: &Problem, [src, dst]: [Slot; 2]) -> Vec<Axis> {
    Axis::of(p.layout(src), p.layout(dst))
}

/// The length of the run that is dense on both sides, and the other axes in the order of the destination's memory.
fn run_and_rest(axes: Vec<Axis>) -> (usize, Vec<Axis>) {
    let mut axes = Axis::merged(axes);
    let is_dense = axes.first().is_some_and(|inner| inner.strides == [1, 1]);
    (if is_dense { axes.remove(0).size } else { 1 }, axes)
}

/// Copies along `axes` from the first element of `src` to that of `dst`. With no source it writes `value`, or 0.
pub(super) fn push(
    recipe: &mut Recipe,
    src: Option<Matrix>,
    dst: Matrix,
    axes: Vec<Axis>,
    value: Option<Slot>,
) -> Result<(), Refusal> {
    if axes.iter().any(|axis| axis.size == 0) {
        return Ok(());
    }
    let (width, mut outer) = run_and_rest(axes);
    let mut sides = [src.unwrap_or(dst), dst].map(|side| Matrix { width, ..side });
    let keeps_bits = src.is_some_and(|src| src.dtype == dst.dtype);
    if keeps_bits {
        // Bits move as words where they can, and otherwise as any dtype of their size.
        let size = dst.dtype.size();
        let strides = outer.iter().flat_map(|axis| axis.strides).chain([width]).map(|n| n * size);
        let in_words = strides.chain(sides.map(|side| side.alignment)).all(|bytes| bytes.is_multiple_of(4));
        let carrier = if in_words {
            DType::F32
        } else if size == 2 {
            DType::Bf16
        } else {
            DType::U8
        };
        sides = sides.map(|side| side.recast(carrier));
        outer
            .iter_mut()
            .for_each(|axis| axis.strides = axis.strides.map(|stride| stride * size / carrier.size()));
    }

    let all: [Axis; MAX_RANK + 1] = std::array::from_fn(|dim| match dim {
        0 => Axis { size: sides[1].width, strides: [1, 1] },
        _ => outer.get(dim - 1).copied().unwrap_or(Axis { size: 1, strides: [0, 0] }),
    });
    let byte_strides = [0, 1].map(|side| all.map(|axis| axis.strides[side] * sides[side].dtype.size()));
    for [columns, positions @ ..] in
        tiles(&recipe.capabilities, all.map(|axis| axis.size), all.len(), &byte_strides)
    {
        let moves = || positions.iter().zip(&all[1..]);
        let [from, to] = [0, 1].map(|side| {
            moves().fold(sides[side].columns(&columns), |matrix, (range, axis)| {
                matrix.moving(range, axis.strides[side])
            })
        });
        let rows = positions.iter().map(|range| range.len()).product();
        let kernel = if keeps_bits { &wgsl::ops::COPY_BITS } else { &wgsl::ops::COPY_CAST };
        let table = moves().map(|(range, axis)| [range.len(), axis.strides[0], axis.strides[1], 0]).collect();
        recipe.push(
            Dispatch::over_quads(kernel, [rows, columns.len()], 8 / to.dtype.size())
                .number("RANK", outer.len())
                .quads("dst", to)
                .quads("src", src.map(|_| from))
                .count("rows", rows)
                .float("value", move |frame| value.map_or(0.0, |slot| frame.scalar(slot)))
                .param("axes", Param::Table(table)),
        )?;
    }
    Ok(())
}
