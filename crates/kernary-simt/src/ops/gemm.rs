//! The plain matrix product, and the host side of `gemm.h`, which vendors' kernels share.

use bytemuck::{Pod, Zeroable};
use kernary_core::DType;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, DEVICE_ALPHA, OP, SCRATCH_LIMIT};

use crate::{Args, Gpu, Launch, Recipe, Source, SourceFile, source_file};

/// The slots that `gemm.h` implements, and the limit on scratch, which is for each kernel to keep.
pub const SLOTS: &[Slot] = &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT];

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    const TILE: usize = 64;
    vec![gpu.kernel("gemm/tiled", &OP, SLOTS, |_, p| {
        let product = Product::of(p);
        let launch = Launch::new("gemm", product.m.div_ceil(TILE) * product.n.div_ceil(TILE), 256);
        Ok(product.append_to(Recipe::default(), product.source(&[source_file!("gemm.cu")]), launch))
    })]
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    /// The address, row stride and column stride of A, of B transposed, and of C.
    matrices: [[u64; 3]; 3],
    device_alpha: u64,
    m: u64,
    n: u64,
    k: u64,
    alpha: f32,
    beta: f32,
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

    fn param(self, args: &Args<'_>) -> [u64; 3] {
        let address = self.slot.map_or_else(|| args.scratch(0), |slot| args.address(slot));
        [address, self.row_stride as u64, self.column_stride as u64]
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

    /// The shared header and then `files`.
    pub fn source(&self, files: &[SourceFile]) -> Source {
        Source::new(&[&[source_file!("gemm.h")], files].concat())
            .dtype("T", self.a.dtype)
            .dtype("C_T", self.c.dtype)
    }

    /// Adds one launch of `source` to `recipe`.
    pub fn append_to(self, recipe: Recipe, source: Source, launch: Launch) -> Recipe {
        recipe.then(source, &[launch], move |args| {
            let (device_alpha, alpha, beta) = match self.c.slot {
                Some(_) => (args.address(DEVICE_ALPHA), args.scalar(ALPHA), args.scalar(BETA)),
                None => (0, 1.0, 0.0),
            };
            let matrices = [self.a, self.b_transposed, self.c].map(|matrix| matrix.param(args));
            let [m, n, k] = [self.m, self.n, self.k].map(|length| length as u64);
            Params { matrices, device_alpha, m, n, k, alpha, beta }
        })
    }
}
