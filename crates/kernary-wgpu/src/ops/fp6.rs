//! Quantizing, packing and unpacking FP6, and the host side of `fp6.wgsl`.

use std::ops::Range;

use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::{fp6_pack, fp6_quantize, fp6_unpack};
use kernary_core::{DType, Layout, Refusal};

use crate::dispatch::Dispatch;
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::{File, wgsl};
use crate::tiles::{row_runs, tiles};

const PACKING: &str = "wgsl/1";
pub(super) const BAND_ROWS: usize = 4;
pub(super) const CELL_COLUMNS: usize = 16;
const PLANES: usize = 3;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use fp6_quantize::*;
            gpu.kernel("fp6_quantize/row", &OP, &[WEIGHT, CODES, SCALES, GIVEN_SCALES], quantize)
        },
        {
            use fp6_pack::*;
            gpu.kernel("fp6_pack/cells", &OP, &[CODES, PACKED], |p, recipe| {
                recipe.packed_layout = Some(packed_layout(p.layout(CODES))?);
                repack(p, recipe, wgsl!("ops/fp6_pack"), CODES, PACKED)
            })
        },
        {
            use fp6_unpack::*;
            gpu.kernel("fp6_unpack/cells", &OP, &[PACKED, CODES], |p, recipe| {
                repack(p, recipe, wgsl!("ops/fp6_unpack"), CODES, PACKED)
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

fn packed_layout(weight: Layout) -> Result<Layout, Refusal> {
    let bytes = packed_shape(weight).into_iter().fold(size_of::<u32>(), usize::saturating_mul);
    Layout::packed(weight.dtype(), weight.shape(), PACKING, bytes)
        .map_err(|error| Refusal::new(format!("cannot pad the weight to whole cells: {error}")))
}

/// The words of a packed weight.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    words: Matrix,
    rows: usize,
}

impl Packed {
    pub fn of(p: &Problem, slot: Slot) -> Result<Self, Refusal> {
        let (found, alignment) = (p.layout(slot), p.operands(slot)[0].alignment);
        if found != packed_layout(found)? || alignment < MAX_ALIGNMENT {
            let message =
                format!("needs {slot} packed as {PACKING} and aligned to {MAX_ALIGNMENT} bytes, got {found}");
            return Err(Refusal::new(message));
        }
        let shape = packed_shape(found);
        Ok(Self {
            words: Matrix { dtype: DType::F32, ..Matrix::shaped(p, slot, shape, shape[1]) },
            rows: found.shape()[0],
        })
    }

    pub fn band_count(&self) -> usize {
        self.words.rows / PLANES
    }

    pub fn band_bytes(&self) -> usize {
        PLANES * self.words.width * size_of::<u32>()
    }

    /// The words of some bands, and the weight's rows in them.
    pub fn bands(&self, bands: &Range<usize>) -> (Matrix, Range<usize>) {
        let rows = bands.start * BAND_ROWS..(bands.end * BAND_ROWS).min(self.rows);
        (self.words.rows(&(bands.start * PLANES..bands.end * PLANES)), rows)
    }
}

fn quantize(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use fp6_quantize::*;
    let scales = Matrix::column(p, if p.has(GIVEN_SCALES) { GIVEN_SCALES } else { SCALES })?;
    let matrices = [Some(Matrix::of(p, WEIGHT)?), Some(Matrix::of(p, CODES)?), scales];
    row_runs(&recipe.capabilities, &matrices).into_iter().try_for_each(|run| {
        let [weight, codes, scales] = rows_of(matrices, &run);
        recipe.push(
            Dispatch::new(&[wgsl!("format/shorten"), wgsl!("ops/fp6_quantize")], run.len())
                .may_fault()
                .number("MANTISSA_BITS", mantissa_bits(p.layout(CODES).dtype()))
                .flag("SCALES_ARE_GIVEN", p.has(GIVEN_SCALES))
                .each_by_quads(["codes", "weight"], [codes, weight])
                .elements("scales", scales)
                .count("first_row", run.start),
        )
    })
}

fn repack(p: &Problem, recipe: &mut Recipe, kernel: File, codes: Slot, packed: Slot) -> Result<(), Refusal> {
    let codes = Matrix::of(p, codes)?;
    if !p.has(packed) {
        // The call only asks for the layout.
        return Ok(());
    }
    let (is_packing, packed) = (*p.op() == fp6_pack::OP, Packed::of(p, packed)?);
    // The second dimension is a band's two ends.
    let byte_strides = [[packed.band_bytes(); 2], [BAND_ROWS * codes.stride.max(codes.width); 2]];
    tiles(&recipe.capabilities, [packed.band_count(), 2], 1, &byte_strides).into_iter().try_for_each(
        |[bands, _]| {
            let (words, rows) = packed.bands(&bands);
            let dispatch = Dispatch::over_quads(&[wgsl!("ops/fp6"), kernel], [bands.len(), words.width], 1)
                .quads("codes", codes.rows(&rows))
                .quads("packed", words)
                .count("first_row", rows.start);
            recipe.push(if is_packing { dispatch.may_fault() } else { dispatch })
        },
    )
}
