//! A dense product of 16-bit matrices whose sizes or strides are odd. cuBLASLt has no fast kernel for those, so they
//! are copied to scratch with zeros around them.

use std::sync::Arc;

use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::gemm::{BETA, OP, SCRATCH_LIMIT};
use kernary_core::{DType, Grade, Refusal};
use kernary_simt::blas::{ALIGN, Stored};
use kernary_simt::device::NoDevice;
use kernary_simt::{Gpu, Launch, Params, Recipe, fields};

use crate::cublaslt::{self, WORKSPACE_ALIGNMENT};
use crate::gemm::{self, Blas, Place, Request};
use crate::tensor_core::KERNELS;

/// Of 16-bit elements in 16 bytes.
const MULTIPLE: usize = 8;
/// Below these, the copies take longer than they save.
const LEAST_SIZE: usize = 64;
const LEAST_VOLUME: usize = 1 << 24;
const MOST_BYTES: usize = 1 << 30;
const THREADS: usize = 256;

pub(crate) fn kernel(gpu: &Gpu, capability: u32, blas: Option<Arc<Blas>>) -> KernelDef {
    gpu.kernel("gemm/cublaslt_padded", &OP, gemm::SLOTS, move |_, p| {
        let (slots, given) = gemm::arrange(p, capability)?;
        let (copies, end) = copies(p, slots, given)?;
        let places =
            [0, 1, 2].map(|it| copies[it].map_or(Place::Slot(slots[it]), |copy| Place::Scratch(copy.offset)));
        let request =
            Request::new(p, [0, 1, 2].map(|it| copies[it].map_or(given[it], |it| it.padded)), places, end);

        let inputs = &copies[..if p.has(BETA) { 3 } else { 2 }];
        let recipe =
            inputs.iter().flatten().fold(Recipe::default(), |recipe, copy| copy.add_to(recipe, "pad"));
        let recipe = match blas.clone() {
            Some(blas) => {
                recipe.of_library(Some(cublaslt::version()?)).then_library(move || request.build(blas))
            }
            None => recipe.then_library(|| Ok(NoDevice)),
        };
        Ok(copies[2]
            .into_iter()
            .fold(recipe, |recipe, copy| copy.add_to(recipe, "unpad"))
            .graded(Grade::Portable, Some(ALIGN)))
    })
}

#[derive(Clone, Copy)]
struct Padded {
    slot: Slot,
    given: Stored,
    padded: Stored,
    offset: usize,
}

/// Those of the matrices that need one, and where they end in scratch.
fn copies(
    p: &Problem,
    slots: [Slot; 3],
    given: [Stored; 3],
) -> Result<([Option<Padded>; 3], usize), Refusal> {
    const M: usize = 0;
    const N: usize = 1;
    const K: usize = 2;
    let [a, _, c] = given;
    let sizes = [c.rows, c.columns, if a.is_transposed { a.rows } else { a.columns }];
    let volume = sizes.into_iter().fold(1, usize::saturating_mul);
    if a.dtype == DType::F32 || sizes.iter().any(|&size| size < LEAST_SIZE) || volume < LEAST_VOLUME {
        return Err(Refusal::no_gain("gains nothing in f32, or for a small product"));
    }
    // Which of the sizes are the rows and the columns of each matrix.
    let axes = [(0, [M, K]), (1, [K, N]), (2, [M, N])]
        .map(|(it, [down, across])| if given[it].is_transposed { [across, down] } else { [down, across] });
    let mut whole = sizes;
    axes.iter().for_each(|&[down, _]| whole[down] = sizes[down].next_multiple_of(MULTIPLE));

    let mut end = 0usize;
    let copies = [0, 1, 2].map(|it| {
        let ([rows, columns], matrix) = (axes[it].map(|axis| whole[axis]), given[it]);
        let is_fit = (rows, columns) == (matrix.rows, matrix.columns) && matrix.alignment >= MAX_ALIGNMENT;
        let (padded, offset) =
            (Stored { rows, columns, leading: rows, alignment: MAX_ALIGNMENT, ..matrix }, end);
        let bytes = (rows * columns).saturating_mul(matrix.dtype.size()).min(2 * MOST_BYTES);
        end += if is_fit { 0 } else { bytes.next_multiple_of(WORKSPACE_ALIGNMENT) };
        (!is_fit).then_some(Padded { slot: slots[it], given: matrix, padded, offset })
    });
    let limit = usize::try_from(p.integer(SCRATCH_LIMIT) / 2).map_or(MOST_BYTES, |half| half.min(MOST_BYTES));
    match end {
        0 => Err(Refusal::no_gain("gains nothing, since the matrices are aligned")),
        _ if end > limit => Err(Refusal::new(format!("takes up to {limit} bytes of copies, got {end}"))),
        _ => Ok((copies, end)),
    }
}

impl Padded {
    fn add_to(self, recipe: Recipe, entry: &'static str) -> Recipe {
        let Self { slot, given, padded, offset } = self;
        let vectors = padded.rows * padded.dtype.size() / MAX_ALIGNMENT;
        let params = Params::of(move |args| {
            let [rows, columns, vectors, padded_columns] =
                [given.rows, given.columns, vectors, padded.columns].map(|len| len as u32);
            fields! {
                given: fields! { data: args.address(slot), stride: given.leading },
                padded: fields! { data: args.scratch(offset), stride: padded.leading },
                rows, columns, vectors, padded_columns,
            }
        });
        let source = KERNELS.source("pad.cu").dtype("T", given.dtype).number("THREADS", THREADS);
        recipe.then(
            source,
            &[Launch::new(entry, (vectors * padded.columns).div_ceil(THREADS), THREADS)],
            params,
        )
    }
}
