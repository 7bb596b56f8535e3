//! The plain grouped FP6 product, and the host side of `fp6_groups.h`, which vendors' kernels share.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::fp6_grouped_gemm::*;
use kernary_core::{DType, Refusal};

use super::fp6_gemm::{Product, THREADS, TILE_ROWS, TOKENS, plain};
use super::grouped::{most_pieces, require_countable};
use crate::{Arch, Gpu, Launch, Recipe, Source, fields};

/// From so many rows in an average group on, it is faster to widen every weight to 16 bits. On an H200,
/// `fp6_experts 4096x2048x768x128x8` takes 1240 µs so, and the two products alone 1320 µs otherwise.
const ROWS_OF_WIDENING: usize = 256;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![kernel(gpu, "fp6_grouped_gemm/plain", |_, groups| {
        let launch = groups.launch([TOKENS, TILE_ROWS], THREADS);
        Ok(groups.recipe(plain("fp6_grouped.cu"), launch).without_matrix_units())
    })]
}

/// A kernel whose source includes `fp6_groups.h`.
pub fn kernel(
    gpu: &Gpu,
    name: &'static str,
    choose: impl Fn(&Arch, Groups) -> Result<Recipe, Refusal> + Send + Sync + 'static,
) -> KernelDef {
    gpu.kernel(name, &OP, OP.slots_through(BIAS), move |arch, p| choose(arch, Groups::of(arch, p)?))
}

/// A grouped FP6 product as `fp6_groups.h` sees it.
#[derive(Clone, Copy)]
pub struct Groups {
    /// The first group's product, with every row of `a`.
    pub first: Product,
    /// How many there are.
    pub count: usize,
    /// Those of the result.
    pub rows: usize,
}

impl Groups {
    fn of(arch: &Arch, p: &Problem) -> Result<Self, Refusal> {
        let first = Product::in_slots(arch, p, [A, C], [WEIGHT, SCALES, BIAS])?;
        let (count, rows) = (p.layout(ENDS).len(), p.layout(C).shape()[0]);
        p.require_contiguous(&[ENDS, A_ROWS])?;
        require_whole_tiles(p, TILE_ROWS)?;
        require_countable([count, rows, first.k(), first.channels()])?;
        if widened_dtype(p) != DType::F32 && rows / count.max(1) >= ROWS_OF_WIDENING {
            return Err(Refusal::new(format!(
                "is for fewer than {ROWS_OF_WIDENING} rows in an average group"
            )));
        }
        Ok(Self { first, count, rows })
    }

    /// With a block for each output tile of this height and width that there can be.
    pub fn launch(self, [height, width]: [usize; 2], threads: usize) -> Launch {
        let across = self.first.channels().div_ceil(width);
        Launch::new("fp6_grouped", most_pieces(self.rows, self.count, height).saturating_mul(across), threads)
    }

    /// The recipe for one launch of `source`.
    pub fn recipe(self, source: Source, launch: Launch) -> Recipe {
        let source = self.first.define(source).number("LANE_GROUPS", self.count / 32 + 1);
        Recipe::of(source, &[launch], move |args| {
            fields! {
                first: self.first.params(args),
                ends: args.address(ENDS),
                fault: args.fault,
                x_rows: args.address(A_ROWS),
                groups: self.count as u32,
                rows: self.rows as u32,
            }
        })
    }
}
