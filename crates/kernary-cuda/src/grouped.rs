//! The grouped products on tensor cores: the host side of `grouped_wgmma.cu` and `grouped_mma.cu`.

use std::sync::Arc;

use kernary_core::backend::{KernelDef, MAX_ALIGNMENT};
use kernary_core::{DType, Grade, Refusal};
use kernary_simt::grouped::{Product, Stack, both};
use kernary_simt::{Arch, Gpu, Launch, Recipe, Source, fields};

use crate::architecture::{AMPERE, HOPPER};
use crate::runtime::Context;
use crate::tensor_core::{KERNELS, Schedule, Strided, TensorMap, fit_pipeline};

const TILE_M: usize = 128;
const TILE_K: usize = 64;
const ELEMENT_BYTES: usize = 2;

pub(crate) fn kernels(gpu: &Gpu, capability: u32, context: Option<Arc<Context>>) -> Vec<KernelDef> {
    let mut kernels =
        both(gpu, ["grouped_gemm/wgmma", "grouped_outer/wgmma"], move |arch, product| match capability {
            HOPPER => wgmma(arch, Tiled::new(product, 256)?, context.clone()),
            _ => Err(Refusal::new(format!("needs sm_{HOPPER}"))),
        });
    kernels.extend(both(
        gpu,
        ["grouped_gemm/mma", "grouped_outer/mma"],
        move |arch, product| match capability {
            AMPERE.. => Ok(mma(arch, Tiled::new(product, 128)?)?.graded(Grade::Portable, None)),
            _ => Err(Refusal::new(format!("needs sm_{AMPERE} or later"))),
        },
    ));
    kernels
}

/// Whether its rows are dense and made of aligned 16 bytes, and neither overlap nor are 2³² bytes apart.
fn is_aligned(stack: Stack) -> bool {
    let ([_, _, width], unit) = (stack.shape, MAX_ALIGNMENT / stack.dtype.size());
    let is_apart = |dim: usize| {
        stack.shape[dim] == 1 || (stack.strides[dim] >= width && stack.strides[dim].is_multiple_of(unit))
    };
    let is_near = u32::try_from(stack.strides[1] * stack.dtype.size()).is_ok();
    is_near
        && stack.alignment >= MAX_ALIGNMENT
        && stack.strides[2] == 1
        && width.is_multiple_of(unit)
        && (0..2).all(is_apart)
}

/// A product as `grouped_tiles.h` sees it.
#[derive(Clone, Copy)]
struct Tiled {
    /// Its `b` has dense rows.
    product: Product,
    b_k_is_outer: bool,
    tile_n: usize,
}

impl Tiled {
    fn new(mut product: Product, tile_n: usize) -> Result<Self, Refusal> {
        let Product { a, b, c, bias, is_outer, .. } = product;
        if ![DType::F16, DType::Bf16].contains(&a.dtype) {
            return Err(Refusal::new("needs f16 or bf16"));
        }
        if [a, b, c].iter().any(|stack| stack.shape.contains(&0))
            || [c].into_iter().chain(bias).any(|it| it.strides[2] > 1)
        {
            return Err(Refusal::new(format!(
                "needs operands that are not empty, and dense rows of {} and any bias",
                c.slot
            )));
        }
        let b_k_is_outer = is_outer || b.strides[1] != 1;
        product.b = if b_k_is_outer { b } else { b.transposed() };
        match [a, product.b].into_iter().find(|&stack| !is_aligned(stack)) {
            Some(Stack { slot, .. }) => {
                Err(Refusal::new(format!("needs {slot} to lie in dense lines of aligned 16 bytes")))
            }
            None => Ok(Self { product, b_k_is_outer, tile_n }),
        }
    }

    fn stage_bytes(self) -> usize {
        (TILE_M + self.tile_n) * TILE_K * ELEMENT_BYTES
    }

    fn source(self, file: &'static str, stages: usize) -> Source {
        let Product { a, b, c, .. } = self.product;
        (self.product.define(KERNELS.source(file)))
            .flag("A_GATHERS", a.rows.is_some())
            .flag("B_GATHERS", b.rows.is_some())
            .flag("B_K_IS_OUTER", self.b_k_is_outer)
            .flag("C_ALIGNED", is_aligned(c))
            .number("TILE_M", TILE_M)
            .number("TILE_N", self.tile_n)
            .number("STAGES", stages)
    }

    fn launch(self, arch: &Arch, threads: usize, shared_bytes: usize) -> Result<Launch, Refusal> {
        let schedule =
            Schedule { tiles: self.product.most_tiles([TILE_M, self.tile_n]), split_k: 1, residents: 1 };
        Ok(Launch { shared_bytes, ..schedule.launch(arch, "grouped", threads)? })
    }
}

fn mma(arch: &Arch, tiled: Tiled) -> Result<Recipe, Refusal> {
    // So many fit the 99 KiB of the smallest cards.
    const STAGES: usize = 3;
    let launch = tiled.launch(arch, 256, STAGES * tiled.stage_bytes())?;
    Ok(Recipe::default().then(tiled.source("grouped_mma.cu", STAGES), &[launch], tiled.product.params()))
}

/// For tiles of so many `rows`.
fn tensor_map(Stack { slot, shape, strides, .. }: Stack, rows: usize) -> Result<TensorMap<3>, Refusal> {
    let row_stride = strides[1].max(shape[2]);
    let strides = [if shape[0] > 1 { strides[0] } else { row_stride * shape[1] }, row_stride, 1];
    TensorMap::of_tiles(Strided { slot, element_bytes: ELEMENT_BYTES, shape, strides }, rows)
}

fn wgmma(arch: &Arch, tiled: Tiled, context: Option<Arc<Context>>) -> Result<Recipe, Refusal> {
    // Half of a tile's results leave room for a fourth stage.
    const STAGED_COLUMNS: usize = 128;
    const WARP_ROWS: usize = 16;
    let Product { a, b, c, is_outer, .. } = tiled.product;
    let a_map = tensor_map(a, if is_outer { TILE_K } else { TILE_M })?;
    let b_map = tensor_map(b, if tiled.b_k_is_outer { TILE_K } else { tiled.tile_n })?;
    let uses_c_map = is_aligned(c) && c.dtype == a.dtype;
    let c_map = if uses_c_map { tensor_map(c, WARP_ROWS)? } else { a_map };

    let (stages, shared_bytes) =
        fit_pipeline(arch, 1, tiled.stage_bytes(), TILE_M * STAGED_COLUMNS * ELEMENT_BYTES);
    let source = (tiled.source("grouped_wgmma.cu", stages))
        .flag("USES_C_MAP", uses_c_map)
        .number("STAGED_COLUMNS", STAGED_COLUMNS)
        .number("SHARED_BYTES", shared_bytes);
    let params = tiled.product.params().try_and(move |args| {
        let _entered = context.as_ref().map(|context| context.enter()).transpose()?;
        Ok(fields! { a_map: a_map.encode(args)?, b_map: b_map.encode(args)?, c_map: c_map.encode(args)? })
    });
    Ok(Recipe::default().then(source, &[tiled.launch(arch, 384, shared_bytes)?], params))
}
