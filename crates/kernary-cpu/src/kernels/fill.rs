//! Sets every element of a tensor in any layout.

use kernary_core::Result;
use kernary_core::ops::fill::{DST, OP, VALUE};

use super::copy::plane_dims;
use super::{CpuKernel, Needs};
use crate::blocks::{BLOCK, blocks, store};
use crate::operands::{Operands, Tile};
use crate::parallel::{self, GRAIN};
use crate::simd::Isa;

pub(super) static KERNEL: CpuKernel =
    CpuKernel { name: "fill/tiles", op: &OP, last_slot: VALUE, accept: |_| Ok(Needs::default()), run };

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let layout = operands.problem.layout(DST);
    if layout.is_empty() {
        return Ok(());
    }
    let planes: &mut (dyn Iterator<Item = Tile<'_>> + Send) = if layout.is_contiguous() {
        &mut operands.flat_mut(DST)
    } else {
        &mut operands.planes_mut(DST, plane_dims(&layout, &layout))
    };
    let tasks = planes.flat_map(|plane| {
        let height = parallel::rows_per_task(plane.cols().len());
        plane.split([height, GRAIN])
    });
    let values = [operands.scalar(VALUE) as f32; BLOCK];
    parallel::for_each(layout.len(), tasks, |mut dst| {
        for row in dst.rows() {
            blocks(dst.cols())
                .for_each(|cols| store(isa, &mut dst, row, cols.clone(), &values[..cols.len()]));
        }
    });
    Ok(())
}
