//! Packing and unpacking, a panel to a task.

use kernary_core::ops::{fp6_pack, fp6_unpack};
use kernary_core::{Error, Fault, FaultKind, Result};

use super::packing::{self, CELL_DEPTH, Cell, Panels};
use crate::blocks::pieces;
use crate::kernels::{CpuKernel, Needs, dense};
use crate::operands::Operands;
use crate::parallel;
use crate::simd::portable::Halves;
use crate::simd::{Isa, LANES, Words};

pub(crate) static PACK: CpuKernel = {
    use fp6_pack::{CODES, OP, PACKED};
    CpuKernel {
        name: "fp6_pack/panels",
        op: &OP,
        slots: &[CODES, PACKED],
        accept: |p| {
            packing::require(p, PACKED)?;
            Ok(Needs { packed_layout: Some(packing::layout(p.layout(CODES))?), ..dense(p, &[CODES], &[])? })
        },
        run: pack,
    }
};

pub(crate) static UNPACK: CpuKernel = {
    use fp6_unpack::{CODES, OP, PACKED};
    CpuKernel {
        name: "fp6_unpack/panels",
        op: &OP,
        slots: &[PACKED, CODES],
        accept: |p| packing::require(p, PACKED).and_then(|()| dense(p, &[CODES], &[])),
        run: unpack,
    }
};

fn pack(_: Isa, operands: &Operands<'_>) -> Result<()> {
    use fp6_pack::{CODES, PACKED};
    if !operands.problem.has(PACKED) {
        return Err(Error::invalid("fp6_pack", format!("{PACKED} is missing")));
    }
    let (codes, cells) =
        (operands.rows(CODES), bytemuck::cast_slice_mut::<u8, Cell>(operands.slice_mut(PACKED)));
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
    use fp6_unpack::{CODES, PACKED};
    let codes = operands.rows_mut(CODES);
    let panels = Panels::new(operands.slice(PACKED), codes.cols().len());
    parallel::for_each(codes.len(), codes.bands(LANES), |mut codes| {
        let cells = panels.cells(codes.rows().start, codes.cols());
        for (cell, cols) in cells.iter().zip(pieces(codes.cols(), CELL_DEPTH)) {
            let columns = packing::columns(cell).map(Halves::to_array);
            for (lane, row) in codes.rows().enumerate() {
                codes.set(row, cols.clone(), columns.iter().map(|column| (column[lane] >> 10) as u8));
            }
        }
    });
    Ok(())
}
