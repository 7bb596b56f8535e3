//! Quantizing, packing and unpacking FP6, and the host side of `fp6.wgsl`.

use std::ops::Range;

use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::fp6_pack::{BLOCK, has_block_scales};
use kernary_core::ops::{fp6_pack, fp6_quantize, fp6_unpack};
use kernary_core::{DType, Layout, Refusal};

use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::File;
use crate::spans::Spans;
use crate::tiles::{row_runs, tiles};
use crate::wgsl;

const PACKING: &str = "wgsl/1";
const BLOCK_SCALED_PACKING: &str = "wgsl/1+mx";
pub(super) const BAND_ROWS: usize = 4;
pub(super) const CELL_COLUMNS: usize = 16;
const PLANES: usize = 3;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use fp6_quantize::*;
            gpu.kernel(
                "fp6_quantize/row",
                &OP,
                &[WEIGHT, CODES, SCALES, GIVEN_SCALES, BLOCK_SCALES, SCALE_RULE],
                quantize,
            )
        },
        {
            use fp6_pack::*;
            gpu.kernel("fp6_pack/cells", &OP, &[CODES, PACKED, BLOCK_SCALES], |p, recipe| {
                recipe.packed_layout = Some(packed_layout(p.layout(CODES), p.has(BLOCK_SCALES))?);
                repack(p, recipe, &wgsl::ops::FP6_PACK, [CODES, BLOCK_SCALES, PACKED])
            })
        },
        {
            use fp6_unpack::*;
            gpu.kernel("fp6_unpack/cells", &OP, &[PACKED, CODES, BLOCK_SCALES], |p, recipe| {
                repack(p, recipe, &wgsl::ops::FP6_UNPACK, [CODES, BLOCK_SCALES, PACKED])
            })
        },
    ]
}

pub(super) fn mantissa_bits(format: DType) -> usize {
    if format == DType::E3m2 { 2 } else { 3 }
}

/// The rows and words in a row of a packed weight.
fn packed_shape(weight: Layout) -> [usize; 2] {
    [weight.shape()[0].div_ceil(BAND_ROWS) * PLANES, weight.shape()[1].div_ceil(CELL_COLUMNS) * BAND_ROWS]
}

/// Likewise of its block scales.
fn scales_shape(weight: Layout) -> [usize; 2] {
    [weight.shape()[0].div_ceil(BAND_ROWS), weight.shape()[1].div_ceil(BLOCK)]
}

fn packed_layout(weight: Layout, block_scaled: bool) -> Result<Layout, Refusal> {
    let bytes = |shape: [usize; 2]| shape.into_iter().fold(size_of::<u32>(), usize::saturating_mul);
    let (name, scale_bytes) =
        if block_scaled { (BLOCK_SCALED_PACKING, bytes(scales_shape(weight))) } else { (PACKING, 0) };
    Layout::packed(
        weight.dtype(),
        weight.shape(),
        name,
        bytes(packed_shape(weight)).saturating_add(scale_bytes),
    )
    .map_err(|error| Refusal::new(format!("cannot pad the weight to whole cells: {error}")))
}

/// The words of a packed weight.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    words: Matrix,
    scales: Option<Matrix>,
    rows: usize,
}

impl Packed {
    pub fn of(p: &Problem, slot: Slot) -> Result<Self, Refusal> {
        let (found, alignment) = (p.layout(slot), p.operands(slot)[0].alignment);
        let needed = packed_layout(found, has_block_scales(found))?;
        if found != needed || alignment < MAX_ALIGNMENT {
            let name = needed.packing().unwrap_or_default();
            let message =
                format!("needs {slot} packed as {name} and aligned to {MAX_ALIGNMENT} bytes, got {found}");
            return Err(Refusal::new(message));
        }
        let in_words =
            |shape: [usize; 2]| Matrix { dtype: DType::F32, ..Matrix::shaped(p, slot, shape, shape[1]) };
        let words = in_words(packed_shape(found));
        let scales =
            has_block_scales(found).then(|| in_words(scales_shape(found)).advance(words.rows * words.width));
        Ok(Self { words, scales, rows: found.shape()[0] })
    }

    pub fn band_count(&self) -> usize {
        self.words.rows / PLANES
    }

    pub fn band_bytes(&self) -> usize {
        PLANES * self.words.width * size_of::<u32>()
    }

    /// The words of some bands' codes and of their block scales, and the weight's rows in them.
    pub fn bands(&self, bands: &Range<usize>) -> (Matrix, Option<Matrix>, Range<usize>) {
        let rows = bands.start * BAND_ROWS..(bands.end * BAND_ROWS).min(self.rows);
        let words = self.words.rows(&(bands.start * PLANES..bands.end * PLANES));
        (words, self.scales.map(|scales| scales.rows(bands)), rows)
    }

    /// The words of the codes and block scales of a part of the weight that starts where a band and a block do.
    pub fn part(&self, rows: &Range<usize>, columns: &Range<usize>) -> (Matrix, Option<Matrix>) {
        let in_units = |range: &Range<usize>, unit| range.start / unit..range.end.div_ceil(unit);
        let ((words, scales, _), cells) =
            (self.bands(&in_units(rows, BAND_ROWS)), in_units(columns, CELL_COLUMNS));
        let words = words.columns(&(cells.start * BAND_ROWS..cells.end * BAND_ROWS));
        (words, scales.map(|scales| scales.columns(&in_units(columns, BLOCK))))
    }
}

fn quantize(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use fp6_quantize::*;
    let (format, in_blocks) = (p.layout(CODES).dtype(), p.has(BLOCK_SCALES));
    let scales = match in_blocks {
        true => Matrix::optional(p, BLOCK_SCALES)?,
        false => Matrix::column(p, if p.has(GIVEN_SCALES) { GIVEN_SCALES } else { SCALES })?,
    };
    let kernel = if in_blocks { &wgsl::ops::FP6_QUANTIZE_BLOCKS } else { &wgsl::ops::FP6_QUANTIZE };
    let blocks = scales_shape(p.layout(WEIGHT))[1];
    let matrices = [Some(Matrix::of(p, WEIGHT)?), Some(Matrix::of(p, CODES)?), scales];
    row_runs(&recipe.capabilities, &matrices).into_iter().try_for_each(|run| {
        let [weight, codes, scales] = rows_of(matrices, &run);
        let with_operands = |dispatch: Dispatch| {
            (dispatch.may_fault())
                .number("MANTISSA_BITS", mantissa_bits(format))
                .each_by_quads(["codes", "weight"], [codes, weight])
                .count("first_row", run.start)
        };
        if in_blocks {
            // A quad of this grid stands for a block.
            let dispatch = Dispatch::over_quads(kernel, [run.len(), 4 * blocks], 1)
                .elements("block_scales", scales)
                .count("carry", ScaleRule::of(p, SCALE_RULE).carry(format) as usize);
            return recipe.push(with_operands(dispatch));
        }
        let spans = Spans::new(p.layout(WEIGHT).shape()[1], recipe.capabilities.loop_limit(3) * THREADS * 4);
        spans.push(recipe, run.len(), 0..1, || {
            let dispatch = Dispatch::new(kernel, run.len() * spans.count);
            Ok(with_operands(
                dispatch.flag("SCALES_ARE_GIVEN", p.has(GIVEN_SCALES)).elements("scales", scales),
            ))
        })
    })
}

fn repack(
    p: &Problem,
    recipe: &mut Recipe,
    kernel: &'static File,
    [codes, block_scales, packed]: [Slot; 3],
) -> Result<(), Refusal> {
    let (codes, block_scales) = (Matrix::of(p, codes)?, Matrix::optional(p, block_scales)?);
    if !p.has(packed) {
        // The call only asks for the layout.
        return Ok(());
    }
    let (is_packing, packed) = (*p.op() == fp6_pack::OP, Packed::of(p, packed)?);
    // The second dimension is a band's two ends.
    let band_of = |bytes: Matrix| [BAND_ROWS * bytes.stride.max(bytes.width); 2];
    let byte_strides = [[packed.band_bytes(); 2], band_of(codes), block_scales.map_or([0; 2], band_of)];
    tiles(&recipe.capabilities, [packed.band_count(), 2], 1, &byte_strides).into_iter().try_for_each(
        |[bands, _]| {
            let (words, packed_scales, rows) = packed.bands(&bands);
            let dispatch = Dispatch::over_quads(kernel, [bands.len(), words.width], 1)
                .quads("codes", codes.rows(&rows))
                .quads("packed", words)
                .elements("block_scales", block_scales.map(|scales| scales.rows(&rows)))
                .elements("packed_scales", packed_scales)
                .count("first_row", rows.start);
            recipe.push(if is_packing { dispatch.may_fault() } else { dispatch })
        },
    )
}
