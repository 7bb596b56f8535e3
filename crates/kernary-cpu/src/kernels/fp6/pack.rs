//! Packing and unpacking, a panel to a task.

use kernary_core::ops::{fp6_pack, fp6_unpack};
use kernary_core::{Error, Fault, FaultKind, Result};

use super::packing::{self, CELL_DEPTH, Cell, Panels, Scales};
use crate::blocks::pieces;
use crate::kernels::{CpuKernel, Needs, dense};
use crate::operands::{Matrix, Operands};
use crate::parallel;
use crate::simd::{Isa, LANES, Portable};

pub(crate) static PACK: CpuKernel = {
    use fp6_pack::{BLOCK_SCALES, CODES, OP, PACKED};
    CpuKernel {
        name: "fp6_pack/panels",
        op: &OP,
        last_slot: BLOCK_SCALES,
        accept: |p| {
            packing::require(p, PACKED)?;
            let packed_layout = Some(packing::layout(p.layout(CODES), p.has(BLOCK_SCALES))?);
            Ok(Needs { packed_layout, ..dense(p, &[CODES, BLOCK_SCALES], &[])? })
        },
        run: pack,
    }
};

pub(crate) static UNPACK: CpuKernel = {
    use fp6_unpack::{BLOCK_SCALES, CODES, OP, PACKED};
    CpuKernel {
        name: "fp6_unpack/panels",
        op: &OP,
        last_slot: BLOCK_SCALES,
        accept: |p| packing::require(p, PACKED).and_then(|()| dense(p, &[CODES, BLOCK_SCALES], &[])),
        run: unpack,
    }
};

fn pack(_: Isa, operands: &Operands<'_>) -> Result<()> {
    use fp6_pack::{BLOCK_SCALES, CODES, PACKED};
    if !operands.problem.has(PACKED) {
        return Err(Error::invalid("fp6_pack", format!("{PACKED} is missing")));
    }
    let cell_bytes = packing::cell_bytes(operands.problem.layout(CODES).shape());
    let (cells, scales) = operands.slice_mut::<u8>(PACKED).split_at_mut(cell_bytes);
    let scales =
        operands.optional(BLOCK_SCALES).map_or(Ok(()), |given| pack_scales(given, scales.as_chunks_mut().0));
    pack_codes(operands.rows(CODES), bytemuck::cast_slice_mut(cells)).and(scales)
}

fn pack_scales(given: Matrix<'_>, packed: &mut [Scales]) -> Result<()> {
    let panels = packed.chunks_mut(given.width().max(1));
    parallel::try_for_each(given.len(), panels.zip(pieces(0..given.height(), LANES)), |(panel, rows)| {
        bytemuck::fill_zeroes(panel);
        let mut fault = None;
        for (lane, row) in rows.enumerate() {
            let given = given.row::<u8>(row, 0..given.width());
            panel.iter_mut().zip(given).for_each(|(scales, &scale)| scales[lane] = scale.min(254));
            if given.contains(&255) {
                fault.get_or_insert(Fault::new(FaultKind::BlockScale, row as u64, 0, 0));
            }
        }
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    })
}

fn pack_codes(codes: Matrix<'_>, cells: &mut [Cell]) -> Result<()> {
    let panels = cells.chunks_mut(codes.width().div_ceil(CELL_DEPTH).max(1));
    parallel::try_for_each(codes.len(), panels.zip(pieces(0..codes.height(), LANES)), |(panel, rows)| {
        bytemuck::fill_zeroes(panel);
        let mut fault = None;
        for (lane, row) in rows.enumerate() {
            let codes = codes.row::<u8>(row, 0..codes.width());
            let (whole, rest) = codes.as_chunks();
            let last = std::array::from_fn(|col| rest.get(col).copied().unwrap_or(0));
            panel
                .iter_mut()
                .zip(whole.iter().chain([&last]))
                .for_each(|(cell, codes)| packing::put(cell, lane, *codes));
            if fault.is_none() && codes.iter().fold(0, |all, code| all | code) > 63 {
                let bad = codes.iter().find(|code| **code > 63);
                fault = bad.map(|&code| Fault::new(FaultKind::Code, row as u64, code.into(), 64));
            }
        }
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    })
}

fn unpack(_: Isa, operands: &Operands<'_>) -> Result<()> {
    use fp6_unpack::{BLOCK_SCALES, CODES, PACKED};
    let codes = operands.rows_mut(CODES);
    let (panels, depth) = (Panels::of(operands, PACKED), codes.cols());
    if let Some(scales) = operands.optional_mut(BLOCK_SCALES) {
        parallel::for_each(scales.len(), scales.bands(LANES), |mut scales| {
            let packed = panels.scales(scales.rows().start, depth.clone()).unwrap_or_default();
            for (lane, row) in scales.rows().enumerate() {
                scales.set(row, scales.cols(), packed.iter().map(|block| block[lane]));
            }
        });
    }
    parallel::for_each(codes.len(), codes.bands(LANES), |mut codes| {
        let cells = panels.cells(codes.rows().start, codes.cols());
        for (cell, cols) in cells.iter().zip(pieces(codes.cols(), CELL_DEPTH)) {
            let columns = packing::columns::<Portable>(cell);
            for (lane, row) in codes.rows().enumerate() {
                codes.set(row, cols.clone(), columns.iter().map(|column| (column[lane] >> 10) as u8));
            }
        }
    });
    Ok(())
}
