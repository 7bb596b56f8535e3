//! Quantizing, packing and unpacking FP6, and the host side of `fp6.h`.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::{fp6_pack, fp6_quantize, fp6_unpack};
use kernary_core::{DType, Layout, Refusal};

use super::Matrix;
use crate::recipe::RowsParam;
use crate::{Gpu, Launch, Recipe, Source, SourceFile, source_file};

const PACKING: &str = "simt/1";
pub(super) const TILE_ROWS: usize = 16;
const TILE_COLUMNS: usize = 128;
const TILE_BYTES: usize = TILE_ROWS * TILE_COLUMNS * 6 / 8;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use fp6_quantize::*;
            gpu.kernel("fp6_quantize/row", &OP, &[WEIGHT, CODES, SCALES, GIVEN_SCALES], |_, p| quantize(p))
        },
        {
            use fp6_pack::*;
            gpu.kernel("fp6_pack/tiles", &OP, &[CODES, PACKED], |_, p| repack(p, "pack", CODES, PACKED))
        },
        {
            use fp6_unpack::*;
            gpu.kernel("fp6_unpack/tiles", &OP, &[PACKED, CODES], |_, p| repack(p, "unpack", CODES, PACKED))
        },
    ]
}

/// `fp6.h` for codes of `format`, and then `files`.
pub(super) fn source(format: DType, files: &[SourceFile]) -> Source {
    Source::new(&[&[source_file!("fp6.h")], files].concat())
        .number("MANTISSA_BITS", if format == DType::E3m2 { 2 } else { 3 })
}

fn tiles(weight: Layout) -> usize {
    weight.shape()[0].div_ceil(TILE_ROWS) * weight.shape()[1].div_ceil(TILE_COLUMNS)
}

fn packed_layout(weight: Layout) -> Result<Layout, Refusal> {
    Layout::packed(weight.dtype(), weight.shape(), PACKING, tiles(weight).saturating_mul(TILE_BYTES))
        .map_err(|error| Refusal::new(format!("cannot pad the weight to whole tiles: {error}")))
}

/// Refuses a tensor in `slot` that is not in this backend's packed form.
pub(super) fn require_packed(p: &Problem, slot: Slot) -> Result<(), Refusal> {
    for found in p.operands(slot) {
        let needed = packed_layout(found.layout)?;
        if found.layout != needed {
            let (bytes, found) = (needed.span_bytes(), found.layout);
            return Err(Refusal::new(format!(
                "needs {slot} packed as {PACKING} in {bytes} bytes, got {found}"
            )));
        }
        if found.alignment < MAX_ALIGNMENT {
            return Err(Refusal::new(format!("needs {slot} aligned to {MAX_ALIGNMENT} bytes")));
        }
    }
    Ok(())
}

fn quantize(p: &Problem) -> Result<Recipe, Refusal> {
    use fp6_quantize::*;
    const THREADS: usize = 256;

    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Params {
        weight: RowsParam,
        codes: RowsParam,
        scales: u64,
        fault: u64,
        width: u64,
        scales_are_given: u64,
    }

    p.require_contiguous(&[SCALES, GIVEN_SCALES])?;
    let (weight, codes, given) = (Matrix::of(p, WEIGHT)?, Matrix::of(p, CODES)?, p.has(GIVEN_SCALES));
    let source = source(codes.dtype, &[source_file!("fault.h"), source_file!("fp6_quantize.cu")])
        .dtype("T", weight.dtype)
        .number("THREADS", THREADS);
    Ok(Recipe::of(source, &[Launch::new("quantize", weight.rows.count, THREADS)], move |args| Params {
        weight: args.rows(weight),
        codes: args.rows(codes),
        scales: args.address(if given { GIVEN_SCALES } else { SCALES }),
        fault: args.fault,
        width: weight.rows.width as u64,
        scales_are_given: given.into(),
    }))
}

fn repack(p: &Problem, entry: &'static str, codes: Slot, packed: Slot) -> Result<Recipe, Refusal> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Params {
        codes: RowsParam,
        packed: u64,
        fault: u64,
        n: u64,
        k: u64,
    }

    require_packed(p, packed)?;
    let (layout, codes) = (p.layout(codes), Matrix::of(p, codes)?);
    let source = source(codes.dtype, &[source_file!("fault.h"), source_file!("fp6_pack.cu")]);
    let recipe = Recipe::of(source, &[Launch::new(entry, tiles(layout), 128)], move |args| Params {
        codes: args.rows(codes),
        packed: args.address(packed),
        fault: args.fault,
        n: codes.rows.count as u64,
        k: codes.rows.width as u64,
    });
    Ok(recipe.packs_into(packed_layout(layout)?))
}
