//! An FP6 product for many rows: the weight is decoded to scratch, some channels at a time, and cuBLASLt multiplies.

use std::sync::Arc;

use kernary_core::backend::{Frame, Kernel, KernelDef, MAX_ALIGNMENT, Problem};
use kernary_core::ops::fp6_gemm::{BIAS, OP, ROUND_ACTIVATIONS, SCALES, X, Y};
use kernary_core::{DType, Grade, Refusal, Result};
use kernary_simt::blas::Stored;
use kernary_simt::device::NoDevice;
use kernary_simt::fp6_gemm::{Product, SLOTS, TILE_ROWS};
use kernary_simt::{Gpu, Launch, Params, Recipe, fields};
use once_cell::sync::OnceCell;

use crate::architecture::{AMPERE, HOPPER};
use crate::cublaslt::{
    self, Addresses, Description, Matmul, VERSION_WITH_SCALE_VECTORS, WORKSPACE_ALIGNMENT,
};
use crate::gemm::Blas;
use crate::tensor_core::KERNELS;

/// Up to here `fp6_gemm/mma` is faster: widening takes as long as multiplying about so many rows.
const ROWS_OF_MMA: usize = 256;
/// Up to here `fp6_gemm/wgmma` is, and up to the second it beats FP8 too.
const ROWS_OF_WGMMA: [usize; 2] = [768, 384];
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
        let plan = Plan::new(super::product(arch, p)?, p, ROWS_OF_MMA, false)?;
        Ok(plan.recipe(blas.as_ref())?.graded(Grade::Portable, None))
    })
}

/// The same in FP8 and in 16 bits, for the problems in which they beat `fp6_gemm/wgmma`.
pub(super) fn ahead_of_wgmma(gpu: &Gpu, capability: u32, blas: Option<Arc<Blas>>) -> Vec<KernelDef> {
    let kernel = |(name, in_fp8): (_, bool)| {
        let blas = blas.clone();
        gpu.kernel(name, &OP, SLOTS, move |arch, p| {
            if in_fp8 && !p.has(ROUND_ACTIVATIONS) {
                return Err(Refusal::new(format!("needs {ROUND_ACTIVATIONS}")));
            }
            let plan = Plan::new(super::product(arch, p)?, p, ROWS_OF_WGMMA[usize::from(in_fp8)], in_fp8)?;
            if plan.is_staged {
                return Err(Refusal::new("needs block scales, and any bias aligned and in the dtype of `x`"));
            }
            plan.recipe(blas.as_ref())
        })
    };
    let names = [("fp6_gemm/cublaslt_fp8", true), ("fp6_gemm/cublaslt_mx", false)];
    names.into_iter().filter(|_| capability == HOPPER).map(kernel).collect()
}

#[derive(Clone, Copy)]
struct Plan {
    product: Product,
    x_stride: usize,
    y_stride: usize,
    bias: Option<DType>,
    in_fp8: bool,
    /// Whether cuBLASLt gives f32 sums, to which a last pass applies the channels' scales and the bias.
    is_staged: bool,
    /// Those of each chunk.
    channels: usize,
}

/// What follows the widened channels in scratch.
struct Offsets {
    sums: usize,
    codes_of_x: usize,
    scales_of_channels: usize,
    scales_of_x: usize,
    workspace: usize,
}

impl Plan {
    fn new(product: Product, p: &Problem, too_few: usize, in_fp8: bool) -> Result<Self, Refusal> {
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
        let width = if in_fp8 { 16 } else { 8 };
        if n == 0 || k == 0 || !n.is_multiple_of(TILE_ROWS) || !k.is_multiple_of(width) {
            return Err(Refusal::new(format!(
                "needs N to be a multiple of {TILE_ROWS} and K of {width}, got {n} and {k}"
            )));
        }
        let is_bias_served = p
            .operands(BIAS)
            .iter()
            .all(|bias| bias.layout.dtype() == product.dtype() && bias.alignment >= MAX_ALIGNMENT);
        let is_staged = !((in_fp8 || product.has_block_scales()) && is_bias_served);
        let most = (SCRATCH_BYTES / (16 / width * k + if is_staged { 4 * m } else { 0 })).max(LEAST_CHANNELS);
        let channels = n.div_ceil(n.div_ceil(most)).next_multiple_of(TILE_ROWS);
        Ok(Self { product, x_stride, y_stride, bias: p.dtype(BIAS), in_fp8, is_staged, channels })
    }

    fn recipe(self, blas: Option<&Arc<Blas>>) -> Result<Recipe, Refusal> {
        let version = blas.map(|_| cublaslt::version()).transpose()?;
        if self.in_fp8 && version.is_some_and(|version| version < VERSION_WITH_SCALE_VECTORS) {
            return Err(Refusal::new("needs cuBLASLt 12.9 or later"));
        }
        let (matmul, offsets) = (Arc::new(OnceCell::new()), self.offsets());
        let recipe = self.starts().fold(self.round_rows(), |recipe, first| {
            let scales = self.in_fp8.then_some(offsets.scales_of_channels);
            let (widened, matmul) =
                (self.product.widen(recipe, [first, self.channels], scales), Arc::clone(&matmul));
            let multiplied = match blas.cloned() {
                None => widened.then_library(|| Ok(NoDevice)),
                Some(blas) => widened.then_library(move || {
                    let matmul = matmul.get_or_try_init(|| blas.matmul(&self.description()).map(Arc::new))?;
                    Ok(Multiply { matmul: Arc::clone(matmul), plan: self, first, blas })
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

    fn factor_dtype(self) -> DType {
        if self.in_fp8 { DType::E4m3 } else { self.product.dtype() }
    }

    fn offsets(self) -> Offsets {
        let (m, k, mut end) = (self.product.tokens(), self.product.k(), 0);
        let mut after = |is_needed: bool, bytes: usize| {
            end += usize::from(is_needed) * bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
            end
        };
        Offsets {
            sums: after(true, self.channels * k * self.factor_dtype().size()),
            codes_of_x: after(self.is_staged, self.channels * m * size_of::<f32>()),
            scales_of_channels: after(self.in_fp8, m * k),
            scales_of_x: after(self.in_fp8, self.channels * size_of::<f32>()),
            workspace: after(self.in_fp8, m * size_of::<f32>()),
        }
    }

    /// A row-major result is its own transpose to BLAS, so this describes `weight·xᵀ`.
    fn description(self) -> Description {
        let (dtype, m, k) = (self.product.dtype(), self.product.tokens(), self.product.k());
        let x = Stored {
            dtype: self.factor_dtype(),
            rows: k,
            columns: m,
            leading: if self.in_fp8 { k } else { self.x_stride },
            is_transposed: false,
            alignment: MAX_ALIGNMENT,
        };
        let weight = Stored { columns: self.channels, leading: k, is_transposed: true, ..x };
        let (dtype, leading) =
            if self.is_staged { (DType::F32, self.channels) } else { (dtype, self.y_stride) };
        let y = Stored { dtype, rows: self.channels, leading, ..x };
        Description {
            has_bias: self.bias.is_some() && !self.is_staged,
            is_fast: self.in_fp8,
            has_scale_vectors: self.in_fp8,
            ..Description::plain([weight, x, y, y])
        }
    }

    fn round_rows(self) -> Recipe {
        let (k, offsets) = (self.product.k(), self.offsets());
        let threads = (k / 32).next_power_of_two().clamp(32, 1024);
        let source =
            KERNELS.source("fp6_round_rows.cu").dtype("T", self.product.dtype()).number("THREADS", threads);
        let launch = Launch::new("fp6_round_rows", usize::from(self.in_fp8) * self.product.tokens(), threads);
        Recipe::of(source, &[launch], move |args| {
            let x = fields! { data: args.address(X), stride: self.x_stride };
            let codes = fields! { data: args.scratch(offsets.codes_of_x), stride: k };
            fields! { x, codes, scales: args.scratch(offsets.scales_of_x), k }
        })
    }

    fn finish(self, recipe: Recipe, first: usize) -> Recipe {
        let (dtype, m) = (self.product.dtype(), self.product.tokens());
        let source =
            KERNELS.source("fp6_finish.cu").dtype("T", dtype).dtype("BIAS_T", self.bias.unwrap_or(dtype));
        let blocks = usize::from(self.is_staged) * (m * self.channels / 8).div_ceil(THREADS);
        let params = Params::of(move |args| {
            fields! {
                sums: args.scratch(self.offsets().sums),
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
        let source = product
            .define(KERNELS.source("fp6_mend.cu"))
            .flag("IN_FP8", self.in_fp8)
            .number("THREADS", THREADS);
        recipe.then(source, &[launch], Params::of(move |args| product.params(args)))
    }
}

struct Multiply {
    matmul: Arc<Matmul>,
    plan: Plan,
    first: usize,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Multiply {
    fn scratch_bytes(&self) -> usize {
        self.plan.offsets().workspace + self.matmul.scratch_bytes()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (plan, scratch) = (self.plan, |offset| frame.scratch().advance(offset).address());
        let of_chunk = |slot| frame.mem(slot).advance(self.first * size_of::<u16>()).address();
        let offsets = plan.offsets();
        let [x, scales_of_channels, scales_of_x] = match plan.in_fp8 {
            true => [offsets.codes_of_x, offsets.scales_of_channels, offsets.scales_of_x].map(scratch),
            false => [frame.mem(X).address(), 0, 0],
        };
        let y = if plan.is_staged { scratch(offsets.sums) } else { of_chunk(Y) };
        let bias = if plan.bias.is_none() || plan.is_staged { 0 } else { of_chunk(BIAS) };
        let (alpha, beta, stream) = (1f32, 0f32, self.blas.context.stream(frame.stream()));
        let addresses = Addresses {
            matrices: [scratch(0), x, y, y],
            scalars: [&raw const alpha, &raw const beta],
            epilogue: [bias, scales_of_channels, scales_of_x],
            scratch: scratch(offsets.workspace),
        };
        let _entered = self.blas.context.runtime().enter_for(stream)?;
        // SAFETY: the frame matches the problem of the plan, the chunk lies within it, and scratch holds every part.
        unsafe { self.matmul.launch(self.blas.instance(), addresses, stream.cast()) }
    }
}
