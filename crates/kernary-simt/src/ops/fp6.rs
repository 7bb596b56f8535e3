//! Quantizing, packing and unpacking FP6, and the host side of `fp6.h`.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::fp6_pack::{BLOCK, has_block_scales};
use kernary_core::ops::{fp6_pack, fp6_quantize, fp6_unpack};
use kernary_core::{DType, Layout, Refusal};

use super::Matrix;
use crate::recipe::RowsParam;
use crate::{Gpu, Launch, Recipe, Source, SourceFile, source_file};

const PACKING: &str = "simt/1";
const BLOCK_SCALED_PACKING: &str = "simt/1+mx";
pub(super) const TILE_ROWS: usize = 16;
const TILE_COLUMNS: usize = 128;
const TILE_BYTES: usize = TILE_ROWS * TILE_COLUMNS * 6 / 8;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use fp6_quantize::*;
            gpu.kernel(
                "fp6_quantize/row",
                &OP,
                &[WEIGHT, CODES, SCALES, GIVEN_SCALES, BLOCK_SCALES, SCALE_RULE],
                |_, p| quantize(p),
            )
        },
        {
            use fp6_pack::*;
            gpu.kernel("fp6_pack/tiles", &OP, &[CODES, PACKED, BLOCK_SCALES], |_, p| {
                let (layout, block_scaled) = (p.layout(CODES), p.has(BLOCK_SCALES));
                let ranges = if block_scaled { row_tiles(layout) } else { 0 };
                let entries = [("pack", tiles(layout)), ("find_ranges", ranges)];
                let recipe = repack(p, &entries, block_scaled, [CODES, BLOCK_SCALES, PACKED])?;
                Ok(recipe.packs_into(packed_layout(layout, block_scaled)?))
            })
        },
        {
            use fp6_unpack::*;
            gpu.kernel("fp6_unpack/tiles", &OP, &[PACKED, CODES, BLOCK_SCALES], |_, p| {
                let packed = p.layout(PACKED);
                repack(
                    p,
                    &[("unpack", tiles(packed))],
                    has_block_scales(packed),
                    [CODES, BLOCK_SCALES, PACKED],
                )
            })
        },
    ]
}

/// `fp6.h` for codes of `format`, and then `files`.
pub(super) fn source(format: DType, block_scaled: bool, files: &[SourceFile]) -> Source {
    Source::new(&[&[source_file!("fp6.h")], files].concat())
        .number("MANTISSA_BITS", if format == DType::E3m2 { 2 } else { 3 })
        .flag("BLOCK_SCALES", block_scaled)
}

fn row_tiles(weight: Layout) -> usize {
    weight.shape()[0].div_ceil(TILE_ROWS)
}

fn tiles(weight: Layout) -> usize {
    row_tiles(weight) * weight.shape()[1].div_ceil(TILE_COLUMNS)
}

fn packed_layout(weight: Layout, block_scaled: bool) -> Result<Layout, Refusal> {
    let (name, scale_bytes, range_bytes) = match block_scaled {
        true => (BLOCK_SCALED_PACKING, TILE_ROWS * TILE_COLUMNS / BLOCK, TILE_ROWS * size_of::<u32>()),
        false => (PACKING, 0, 0),
    };
    let bytes = (tiles(weight).saturating_mul(TILE_BYTES + scale_bytes))
        .saturating_add(row_tiles(weight).saturating_mul(range_bytes));
    Layout::packed(weight.dtype(), weight.shape(), name, bytes)
        .map_err(|error| Refusal::new(format!("cannot pad the weight to whole tiles: {error}")))
}

/// Refuses a tensor in `slot` that is not in this backend's packed form.
pub(super) fn require_packed(p: &Problem, slot: Slot) -> Result<(), Refusal> {
    for found in p.operands(slot) {
        let needed = packed_layout(found.layout, has_block_scales(found.layout))?;
        if found.layout != needed {
            let (name, bytes, found) =
                (needed.packing().unwrap_or_default(), needed.span_bytes(), found.layout);
            return Err(Refusal::new(format!("needs {slot} packed as {name} in {bytes} bytes, got {found}")));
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
        block_scales: RowsParam,
        scales: u64,
        fault: u64,
        width: u64,
        scales_are_given: u64,
        carry: u64,
    }

    p.require_contiguous(&[SCALES, GIVEN_SCALES])?;
    let (weight, codes, given) = (Matrix::of(p, WEIGHT)?, Matrix::of(p, CODES)?, p.has(GIVEN_SCALES));
    let (block_scales, carry) = (Matrix::optional(p, BLOCK_SCALES)?, ScaleRule::of(p).carry(codes.dtype));
    let files = [source_file!("fault.h"), source_file!("fp6_quantize.cu")];
    let source = source(codes.dtype, block_scales.is_some(), &files)
        .dtype("T", weight.dtype)
        .number("THREADS", THREADS);
    Ok(Recipe::of(source, &[Launch::new("quantize", weight.rows.count, THREADS)], move |args| Params {
        weight: args.rows(weight),
        codes: args.rows(codes),
        block_scales: args.rows(block_scales),
        scales: args.address(if given { GIVEN_SCALES } else { SCALES }),
        fault: args.fault,
        width: weight.rows.width as u64,
        scales_are_given: given.into(),
        carry: carry.into(),
    }))
}

/// Launches each of `entries` with its number of blocks.
fn repack(
    p: &Problem,
    entries: &[(&'static str, usize)],
    block_scaled: bool,
    [codes, block_scales, packed]: [Slot; 3],
) -> Result<Recipe, Refusal> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Params {
        codes: RowsParam,
        block_scales: RowsParam,
        packed: u64,
        fault: u64,
        n: u64,
        k: u64,
    }

    require_packed(p, packed)?;
    let (codes, block_scales) = (Matrix::of(p, codes)?, Matrix::optional(p, block_scales)?);
    let source = source(codes.dtype, block_scaled, &[source_file!("fault.h"), source_file!("fp6_pack.cu")]);
    let launches: Vec<_> = entries.iter().map(|&(entry, blocks)| Launch::new(entry, blocks, 128)).collect();
    Ok(Recipe::of(source, &launches, move |args| Params {
        codes: args.rows(codes),
        block_scales: args.rows(block_scales),
        packed: args.address(packed),
        fault: args.fault,
        n: codes.rows.count as u64,
        k: codes.rows.width as u64,
    }))
}
