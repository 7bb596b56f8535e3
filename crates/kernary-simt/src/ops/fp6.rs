//! Quantizing, packing, unpacking and widening FP6, and the host side of `fp6.h`.

use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::fp6_pack::{BLOCK, has_block_scales};
use kernary_core::ops::{fp6_dequantize, fp6_pack, fp6_quantize, fp6_unpack};
use kernary_core::{DType, Layout, Refusal};

use super::Matrix;
use crate::{Arch, Args, Gpu, Launch, Params, Recipe, Source, fields};

/// The output channels in a tile of a packed weight.
pub const TILE_ROWS: usize = 16;
/// The values along K in a tile.
pub const TILE_COLUMNS: usize = 128;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use fp6_quantize::*;
            let slots = &[WEIGHT, CODES, SCALES, GIVEN_SCALES, BLOCK_SCALES, SCALE_RULE];
            gpu.kernel("fp6_quantize/row", &OP, slots, quantize)
        },
        {
            use fp6_pack::*;
            gpu.kernel("fp6_pack/tiles", &OP, &[CODES, PACKED, BLOCK_SCALES], |arch, p| {
                let (layout, packing) = (p.layout(CODES), Packing::new(arch, p.has(BLOCK_SCALES)));
                let ranges = if packing.has_block_scales { row_tiles(layout) } else { 0 };
                let entries = [("pack", tiles(layout)), ("find_ranges", ranges)];
                let recipe = repack(packing, p, &entries, [CODES, BLOCK_SCALES, PACKED])?;
                Ok(recipe.packs_into(packing.layout(layout)?))
            })
        },
        {
            use fp6_unpack::*;
            gpu.kernel("fp6_unpack/tiles", &OP, &[PACKED, CODES, BLOCK_SCALES], |arch, p| {
                let packed = p.layout(PACKED);
                repack(
                    Packing::of(arch, packed),
                    p,
                    &[("unpack", tiles(packed))],
                    [CODES, BLOCK_SCALES, PACKED],
                )
            })
        },
        gpu.kernel("fp6_dequantize/tiles", &fp6_dequantize::OP, fp6_dequantize::OP.slots(), dequantize),
    ]
}

fn dequantize(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    use fp6_dequantize::*;
    let (packed, weight) = (p.layout(PACKED), Matrix::of(p, WEIGHT)?);
    let packing = Packing::of(arch, packed);
    packing.require(p, PACKED)?;
    p.require_contiguous(&[WEIGHT, SCALES])?;
    if weight.dtype == DType::F32 || !weight.is_aligned(8) || !weight.rows.width.is_multiple_of(8) {
        return Err(Refusal::new(format!(
            "needs rows of {WEIGHT} in 16 bits that are whole, aligned vectors of 8"
        )));
    }
    let (dtypes, shape) = ([packed.dtype(), weight.dtype], [weight.rows.count, weight.rows.width]);
    Ok(packing.widen(Recipe::default(), dtypes, shape, |args| {
        [args.address(PACKED), args.address(SCALES), 0, args.address(WEIGHT), 0]
    }))
}

fn row_tiles(weight: Layout) -> usize {
    weight.shape()[0].div_ceil(TILE_ROWS)
}

fn tiles(weight: Layout) -> usize {
    row_tiles(weight) * weight.shape()[1].div_ceil(TILE_COLUMNS)
}

/// One of the packed forms of `fp6.h`.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    is_in_column_order: bool,
    pub has_block_scales: bool,
}

impl Packing {
    fn new(arch: &Arch, has_block_scales: bool) -> Self {
        Self { is_in_column_order: arch.fp6_in_column_order, has_block_scales }
    }

    /// The one that `arch` needs `packed` to have.
    pub fn of(arch: &Arch, packed: Layout) -> Self {
        Self::new(arch, has_block_scales(packed))
    }

    /// Refuses a tensor in `slot` that is not in this form.
    pub fn require(self, p: &Problem, slot: Slot) -> Result<(), Refusal> {
        for found in p.operands(slot) {
            let needed = self.layout(found.layout)?;
            if found.layout != needed {
                let (name, bytes, found) = (self.name(), needed.span_bytes(), found.layout);
                return Err(Refusal::new(format!(
                    "needs {slot} packed as {name} in {bytes} bytes, got {found}"
                )));
            }
            if found.alignment < MAX_ALIGNMENT {
                return Err(Refusal::new(format!("needs {slot} aligned to {MAX_ALIGNMENT} bytes")));
            }
        }
        Ok(())
    }

    fn name(self) -> &'static str {
        match (self.is_in_column_order, self.has_block_scales) {
            (false, false) => "simt/1",
            (false, true) => "simt/1+mx",
            (true, false) => "simt-columns/1",
            (true, true) => "simt-columns/1+mx",
        }
    }

    pub fn tile_bytes(self) -> usize {
        let values = TILE_ROWS * TILE_COLUMNS;
        values * 6 / 8 + if self.has_block_scales { values / BLOCK } else { 0 }
    }

    fn layout(self, weight: Layout) -> Result<Layout, Refusal> {
        let range_bytes = if self.has_block_scales { TILE_ROWS * size_of::<u32>() } else { 0 };
        let bytes = (tiles(weight).saturating_mul(self.tile_bytes()))
            .saturating_add(row_tiles(weight).saturating_mul(range_bytes));
        Layout::packed(weight.dtype(), weight.shape(), self.name(), bytes)
            .map_err(|error| Refusal::new(format!("cannot pad the weight to whole tiles: {error}")))
    }

    /// Adds a pass from one dtype to the other, with the `addresses` that `fp6_widen.cu` lists.
    pub fn widen(
        self,
        recipe: Recipe,
        [format, dtype]: [DType; 2],
        [rows, k]: [usize; 2],
        addresses: impl Fn(&Args<'_>) -> [u64; 5] + Send + Sync + 'static,
    ) -> Recipe {
        const THREADS: usize = 256;
        let source = self
            .define(Source::portable("fp6_widen.cu"), format)
            .dtype("T", dtype)
            .number("THREADS", THREADS);
        let blocks = (rows.div_ceil(TILE_ROWS) * k.div_ceil(TILE_COLUMNS)).div_ceil(THREADS / 32);
        let params = Params::of(move |args| {
            let [tiles, scales, ranges, widened, fp8_scales] = addresses(args);
            fields! { tiles, scales, ranges, widened, fp8_scales, rows, k }
        });
        recipe.then(source, &[Launch::new("fp6_widen", blocks, THREADS)], params)
    }

    /// Tells `fp6.h` the form, for codes of `format`.
    pub fn define(self, source: Source, format: DType) -> Source {
        source
            .number("MANTISSA_BITS", if format == DType::E3m2 { 2 } else { 3 })
            .flag("BLOCK_SCALES", self.has_block_scales)
            .flag("COLUMN_ORDER", self.is_in_column_order)
    }
}

fn quantize(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    use fp6_quantize::*;
    const THREADS: usize = 256;

    p.require_contiguous(&[SCALES, GIVEN_SCALES])?;
    let (weight, codes, given) = (Matrix::of(p, WEIGHT)?, Matrix::of(p, CODES)?, p.has(GIVEN_SCALES));
    let (block_scales, carry) =
        (Matrix::optional(p, BLOCK_SCALES)?, ScaleRule::of(p, SCALE_RULE).carry(codes.dtype));
    let source = (Packing::new(arch, block_scales.is_some())
        .define(Source::portable("fp6_quantize.cu"), codes.dtype))
    .dtype("T", weight.dtype)
    .number("THREADS", THREADS);
    Ok(Recipe::of(source, &[Launch::new("quantize", weight.rows.count, THREADS)], move |args| {
        fields! {
            weight: args.rows(weight),
            codes: args.rows(codes),
            block_scales: args.rows(block_scales),
            scales: args.address(if given { GIVEN_SCALES } else { SCALES }),
            fault: args.fault,
            width: weight.rows.width,
            scales_are_given: given,
            carry,
        }
    }))
}

/// Launches each of `entries` with its number of blocks.
fn repack(
    packing: Packing,
    p: &Problem,
    entries: &[(&'static str, usize)],
    [codes, block_scales, packed]: [Slot; 3],
) -> Result<Recipe, Refusal> {
    packing.require(p, packed)?;
    let (codes, block_scales) = (Matrix::of(p, codes)?, Matrix::optional(p, block_scales)?);
    let source = packing.define(Source::portable("fp6_pack.cu"), codes.dtype);
    let launches: Vec<_> = entries.iter().map(|&(entry, blocks)| Launch::new(entry, blocks, 128)).collect();
    Ok(Recipe::of(source, &launches, move |args| {
        fields! {
            codes: args.rows(codes),
            block_scales: args.rows(block_scales),
            packed: args.address(packed),
            fault: args.fault,
            n: codes.rows.count,
            k: codes.rows.width,
        }
    }))
}
