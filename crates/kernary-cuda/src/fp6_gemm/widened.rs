//! An FP6 product for many rows: the weight is decoded to scratch, some channels at a time, and cuBLASLt multiplies.

use std::sync::Arc;

use kernary_core::backend::{Frame, Kernel, KernelDef, MAX_ALIGNMENT, Problem};
use kernary_core::ops::fp6_gemm::{BIAS, OP, SCALES, X, Y};
use kernary_core::{DType, Grade, Refusal, Result};
use kernary_simt::blas::Stored;
use kernary_simt::device::NoDevice;
use kernary_simt::fp6_gemm::{Product, SLOTS, TILE_ROWS};
use kernary_simt::{Gpu, Launch, Params, Recipe, fields};

use crate::architecture::AMPERE;
use crate::cublaslt::{self, Addresses, Description, Matmul, WORKSPACE_ALIGNMENT};
use crate::gemm::Blas;
use crate::tensor_core::KERNELS;

/// Up to here `fp6_gemm/mma`, which decodes the weight for each 32 rows, is faster.
const FEW_ROWS: usize = 96;
/// Up to here `fp6_gemm/wgmma` is faster on an H200. Widening takes as long as multiplying about 260 rows.
const ROWS_OF_WGMMA: usize = 768;
/// Of the widened channels and their f32 sums, unless `LEAST_CHANNELS` need more.
const SCRATCH_BYTES: usize = 128 << 20;
const LEAST_CHANNELS: usize = 256;
const THREADS: usize = 256;
/// The most blocks that share the tokens of a tile that must be multiplied again.
const MENDERS: usize = 16;

pub(super) fn kernel(gpu: &Gpu, capability: u32, blas: Option<Arc<Blas>>) -> KernelDef {
    gpu.kernel("fp6_gemm/cublaslt", &OP, SLOTS, move |arch, p| {
        if capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later")));
        }
        let plan = Plan::new(super::product(arch, p)?, p, FEW_ROWS)?;
        Ok(plan.recipe(blas.as_ref())?.graded(Grade::Portable, None))
    })
}

/// The same, for the problems in which it beats `fp6_gemm/wgmma`.
pub(super) fn ahead_of_wgmma(gpu: &Gpu, blas: Option<Arc<Blas>>) -> KernelDef {
    gpu.kernel("fp6_gemm/cublaslt_mx", &OP, SLOTS, move |arch, p| {
        let plan = Plan::new(super::product(arch, p)?, p, ROWS_OF_WGMMA)?;
        if plan.is_staged {
            return Err(Refusal::new("needs block scales, and any bias aligned and in the dtype of `x`"));
        }
        plan.recipe(blas.as_ref())
    })
}

#[derive(Clone, Copy)]
struct Plan {
    product: Product,
    x_stride: usize,
    y_stride: usize,
    bias: Option<DType>,
    /// Whether cuBLASLt gives f32 sums, to which a last pass applies the channels' scales and the bias.
    is_staged: bool,
    /// Those of each chunk.
    channels: usize,
}

impl Plan {
    fn new(product: Product, p: &Problem, too_few: usize) -> Result<Self, Refusal> {
        let [m, n, k] = [product.tokens(), product.channels(), product.k()];
        if m <= too_few {
            return Err(Refusal::new(format!("is for more than {too_few} rows")));
        }
        let strides = product.aligned_x_stride().zip(product.aligned_y_stride());
        let Some((x_stride, y_stride)) =
            strides.filter(|&(x, y)| x >= k && x.max(y).max(m) <= super::MAX_LEN)
        else {
            return Err(Refusal::new(
                "needs rows of `x` and `y` that are aligned to 16 bytes and do not overlap",
            ));
        };
        if n == 0 || k == 0 || !n.is_multiple_of(TILE_ROWS) || !k.is_multiple_of(8) {
            return Err(Refusal::new(format!(
                "needs N to be a multiple of {TILE_ROWS} and K of 8, got {n} and {k}"
            )));
        }
        let is_bias_served = p
            .operands(BIAS)
            .iter()
            .all(|bias| bias.layout.dtype() == product.dtype() && bias.alignment >= MAX_ALIGNMENT);
        let is_staged = !(product.has_block_scales() && is_bias_served);
        let most = (SCRATCH_BYTES / (2 * k + if is_staged { 4 * m } else { 0 })).max(LEAST_CHANNELS);
        let channels = n.div_ceil(n.div_ceil(most)).next_multiple_of(TILE_ROWS);
        Ok(Self { product, x_stride, y_stride, bias: p.dtype(BIAS), is_staged, channels })
    }

    fn recipe(self, blas: Option<&Arc<Blas>>) -> Result<Recipe, Refusal> {
        blas.map(|_| cublaslt::version()).transpose()?;
        let recipe = self.starts().fold(Recipe::default(), |recipe, first| {
            let widened = self.product.widen(recipe, first, self.channels);
            let multiplied = match blas.cloned() {
                None => widened.then_library(|| Ok(NoDevice)),
                Some(blas) => widened.then_library(move || {
                    Ok(Multiply { matmul: blas.matmul(&self.description())?, plan: self, first, blas })
                }),
            };
            self.finish(multiplied, first)
        });
        Ok(self.mend(recipe))
    }

    /// The last chunk overlaps the one before it, so that all have one size.
    fn starts(self) -> impl Iterator<Item = usize> {
        let all = self.product.channels();
        (0..all).step_by(self.channels).map(move |first| first.min(all - self.channels))
    }

    /// Scratch holds the widened channels, any sums, and the workspace.
    fn sums_offset(self) -> usize {
        self.channels * self.product.k() * size_of::<u16>()
    }

    fn workspace_offset(self) -> usize {
        self.sums_offset()
            + usize::from(self.is_staged) * self.channels * self.product.tokens() * size_of::<f32>()
    }

    /// A row-major result is its own transpose to BLAS, so this describes `weight·xᵀ`.
    fn description(self) -> Description {
        let (dtype, m, k) = (self.product.dtype(), self.product.tokens(), self.product.k());
        let x = Stored {
            dtype,
            rows: k,
            columns: m,
            leading: self.x_stride,
            is_transposed: false,
            alignment: MAX_ALIGNMENT,
        };
        let weight = Stored { columns: self.channels, leading: k, is_transposed: true, ..x };
        let (dtype, leading) =
            if self.is_staged { (DType::F32, self.channels) } else { (dtype, self.y_stride) };
        let y = Stored { dtype, rows: self.channels, leading, ..x };
        Description {
            has_bias: self.bias.is_some() && !self.is_staged,
            ..Description::plain([weight, x, y, y])
        }
    }

    fn finish(self, recipe: Recipe, first: usize) -> Recipe {
        let (dtype, m) = (self.product.dtype(), self.product.tokens());
        let source =
            KERNELS.source("fp6_finish.cu").dtype("T", dtype).dtype("BIAS_T", self.bias.unwrap_or(dtype));
        let blocks = usize::from(self.is_staged) * (m * self.channels / 8).div_ceil(THREADS);
        let params = Params::of(move |args| {
            fields! {
                sums: args.scratch(self.sums_offset()),
                y: args.address(Y),
                scales: args.address(SCALES),
                bias: args.address(BIAS),
                y_stride: self.y_stride,
                first,
                channels: self.channels,
                m,
            }
        });
        recipe.then(source.number("THREADS", THREADS), &[Launch::new("fp6_finish", blocks, THREADS)], params)
    }

    fn mend(self, recipe: Recipe) -> Recipe {
        let product = self.product;
        let shares =
            usize::from(product.has_block_scales()) * product.tokens().div_ceil(THREADS).min(MENDERS);
        let launch = Launch::new("fp6_mend", product.channels().div_ceil(THREADS) * shares, THREADS);
        let source = product.define(KERNELS.source("fp6_mend.cu")).number("THREADS", THREADS);
        recipe.then(source, &[launch], Params::of(move |args| product.params(args)))
    }
}

struct Multiply {
    matmul: Matmul,
    plan: Plan,
    first: usize,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Multiply {
    fn scratch_bytes(&self) -> usize {
        self.plan.workspace_offset() + WORKSPACE_ALIGNMENT + self.matmul.workspace_bytes()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (plan, scratch) = (self.plan, |offset| frame.scratch().advance(offset).address());
        let of_chunk = |slot| frame.mem(slot).advance(self.first * size_of::<u16>()).address();
        let y = if plan.is_staged { scratch(plan.sums_offset()) } else { of_chunk(Y) };
        let bias = if plan.bias.is_none() || plan.is_staged { 0 } else { of_chunk(BIAS) };
        let (alpha, beta, stream) = (1f32, 0f32, self.blas.context.stream(frame.stream()));
        let addresses = Addresses {
            matrices: [scratch(0), frame.mem(X).address(), y, y],
            scalars: [&raw const alpha, &raw const beta],
            epilogue: [bias, 0, 0],
            workspace: scratch(plan.workspace_offset()).next_multiple_of(WORKSPACE_ALIGNMENT as u64),
        };
        let _entered = self.blas.context.runtime().enter_for(stream)?;
        // SAFETY: the frame matches the problem of the plan, the chunk lies within it, and scratch holds all three parts.
        unsafe { self.matmul.launch(self.blas.instance(), addresses, stream.cast()) }
    }
}
