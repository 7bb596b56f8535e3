//! The plain matrix product, and the host side of `gemm.h`, which vendors' kernels share.

use kernary_core::DType;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, DEVICE_ALPHA, OP, SCRATCH_LIMIT};

use crate::{Args, Gpu, Launch, Param, Params, Recipe, Source, fields};

/// The slots that `gemm.h` implements, and the limit on scratch, which is for each kernel to keep.
pub const SLOTS: &[Slot] = &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT];

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    const TILE: usize = 64;
    vec![gpu.kernel("gemm/tiled", &OP, SLOTS, |_, p| {
        let product = Product::of(p);
        let launch = Launch::new("gemm", product.m.div_ceil(TILE) * product.n.div_ceil(TILE), 256);
        Ok(product.append_to(Recipe::default(), Source::portable("gemm.cu"), launch).without_matrix_units())
    })]
}

/// A matrix with any strides.
#[derive(Clone, Copy)]
pub struct Strided {
    /// Where it is: with none, at the start of scratch.
    pub slot: Option<Slot>,
    /// The type of its elements.
    pub dtype: DType,
    /// The elements from one row to the next.
    pub row_stride: usize,
    /// The elements from one column to the next.
    pub column_stride: usize,
}

impl Strided {
    fn of(p: &Problem, slot: Slot) -> Self {
        let (dtype, strides) = (p.layout(slot).dtype(), [0, 1].map(|dim| p.layout(slot).strides()[dim]));
        Self { slot: Some(slot), dtype, row_stride: strides[0], column_stride: strides[1] }
    }

    fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    fn param(self, args: &Args<'_>) -> impl Param + use<> {
        let data = self.slot.map_or_else(|| args.scratch(0), |slot| args.address(slot));
        fields! { data, row_stride: self.row_stride, column_stride: self.column_stride }
    }
}

/// A dense product as `gemm.h` sees it.
#[derive(Clone, Copy)]
pub struct Product {
    /// `[m, k]`.
    pub a: Strided,
    /// `[n, k]`.
    pub b_transposed: Strided,
    /// `[m, n]`. In scratch it gets the bare sums, with no alpha or beta.
    pub c: Strided,
    /// The rows of the result.
    pub m: usize,
    /// Its columns.
    pub n: usize,
    /// The length of the sums.
    pub k: usize,
}

impl Product {
    /// Reads the problem.
    pub fn of(p: &Problem) -> Self {
        let [a, b, c] = [A, B, C].map(|slot| Strided::of(p, slot));
        let (m, n, k) = (p.layout(C).shape()[0], p.layout(C).shape()[1], p.layout(A).shape()[1]);
        Self { a, b_transposed: b.transposed(), c, m, n, k }
    }

    /// The same work, seen as `cᵀ = bᵀ·aᵀ`.
    pub fn transposed(self) -> Self {
        let Self { a, b_transposed, c, m, n, k } = self;
        Self { a: b_transposed, b_transposed: a, c: c.transposed(), m: n, n: m, k }
    }

    /// Adds one launch of `source`, which includes `gemm.h`, to `recipe`.
    pub fn append_to(self, recipe: Recipe, source: Source, launch: Launch) -> Recipe {
        let params = Params::of(move |args| {
            let (device_alpha, alpha, beta) = match self.c.slot {
                Some(_) => (args.address(DEVICE_ALPHA), args.scalar(ALPHA), args.scalar(BETA)),
                None => (0, 1.0, 0.0),
            };
            let [a, b_transposed, c] = [self.a, self.b_transposed, self.c].map(|matrix| matrix.param(args));
            fields! { a, b_transposed, c, device_alpha, m: self.m, n: self.n, k: self.k, alpha, beta }
        });
        recipe.then(source.dtype("T", self.a.dtype).dtype("C_T", self.c.dtype), &[launch], params)
    }
}
