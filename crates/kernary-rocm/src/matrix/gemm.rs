//! The dense product.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::gemm::{OP, SCRATCH_LIMIT};
use kernary_core::{DType, Refusal};
use kernary_simt::gemm::{Product, SLOTS, Strided};
use kernary_simt::{Arch, Gpu, Launch, Recipe};

use super::{KERNELS, MatrixCores, Tiles, for_cores, require_16_bits};

/// Blocks of small tiles that fit in a multiprocessor's shared memory.
const RESIDENT_BLOCKS: usize = 4;
/// With less of K than this, a split would spend more on its partial sums than on its operands.
const LEAST_SPLIT_K: usize = 512;
/// One thread adds up an element's splits.
const MOST_SPLITS: usize = 32;

pub(super) fn kernel(gpu: &Gpu, cores: MatrixCores) -> KernelDef {
    gpu.kernel("gemm/matrix", &OP, SLOTS, move |arch, p| choose(arch, cores, p))
}

fn choose(arch: &Arch, cores: MatrixCores, p: &Problem) -> Result<Recipe, Refusal> {
    let product = Product::of(p);
    require_16_bits(product.a.dtype)?;
    let product =
        if has_dense_rows(p, product.c, [product.m, product.n])? { product } else { product.transposed() };
    let a_along_k = has_dense_rows(p, product.a, [product.m, product.k])?;
    let b_along_k = has_dense_rows(p, product.b_transposed, [product.n, product.k])?;

    let tiles = Tiles::over(arch, product.m, product.n);
    let multiply = |product: Product, splits| {
        let source = (tiles.define(for_cores("gemm_matrix.cu", cores)))
            .flag("A_ALONG_K", a_along_k)
            .flag("B_ALONG_K", b_along_k);
        product.append_to(Recipe::default(), source, tiles.launch("gemm", splits))
    };
    let elements = product.m * product.n;
    let scratch_limit = usize::try_from(p.integer(SCRATCH_LIMIT)).unwrap_or(usize::MAX);
    let splits =
        wanted_splits(arch, tiles, product.k).min(scratch_limit / size_of::<f32>() / elements.max(1));
    if splits < 2 {
        return Ok(multiply(product, 1));
    }

    const THREADS: usize = 256;
    let parts =
        |row_stride, column_stride| Strided { slot: None, dtype: DType::F32, row_stride, column_stride };
    let recipe = multiply(Product { c: parts(product.n, 1), ..product }, splits);
    let sum = Product { a: parts(1, elements), k: splits, ..product };
    let source = KERNELS.source("gemm_splits.cu").number("THREADS", THREADS);
    let launch = Launch::new("add_splits", elements.div_ceil(THREADS), THREADS);
    Ok(sum.append_to(recipe, source, launch).scratch(splits * elements * size_of::<f32>()))
}

/// Whether `matrix` has dense rows, or else dense columns. One with neither is refused.
fn has_dense_rows(p: &Problem, matrix: Strided, [rows, columns]: [usize; 2]) -> Result<bool, Refusal> {
    let dense_rows = matrix.column_stride == 1 || columns <= 1;
    let dense_columns = matrix.row_stride == 1 || rows <= 1;
    match matrix.slot {
        Some(slot) if !dense_rows && !dense_columns => {
            Err(Refusal::new(format!("needs {slot} to have dense rows or columns, got {}", p.layout(slot))))
        }
        _ => Ok(dense_rows),
    }
}

/// Tiles too few to fill the chip are each split along K among several blocks.
fn wanted_splits(arch: &Arch, tiles: Tiles, k: usize) -> usize {
    if tiles.count >= arch.multiprocessors {
        return 1;
    }
    (RESIDENT_BLOCKS * arch.multiprocessors / tiles.count.max(1)).min(k / LEAST_SPLIT_K).min(MOST_SPLITS)
}
