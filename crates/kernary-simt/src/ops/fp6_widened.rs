//! An FP6 product for many rows: the weight is decoded to scratch, some channels at a time, and the vendor's BLAS
//! multiplies.

use kernary_core::backend::{Frame, MAX_ALIGNMENT, Problem};
use kernary_core::ops::fp6_gemm::{BIAS, SCALES, X, Y};
use kernary_core::{DType, Refusal};

use super::fp6_gemm::{Product, TILE_ROWS};
use super::fp6_round_rows::{Order, round_rows};
use crate::blas::Stored;
use crate::{Arch, Launch, Params, Recipe, Source, fields};

/// Of the widened channels and their f32 sums, unless `LEAST_CHANNELS` need more.
const SCRATCH_BYTES: usize = 128 << 20;
const LEAST_CHANNELS: usize = 256;
/// Each part of scratch starts at a multiple of this, which suits every library.
const PART_ALIGNMENT: usize = 256;
/// BLAS takes sizes in 32 bits.
const MAX_LEN: usize = 1 << 30;
const THREADS: usize = 256;

/// How a backend uses its library.
#[derive(Clone, Copy)]
pub struct Library {
    /// Up to so many rows of `x`, another kernel is faster.
    pub too_few_rows: usize,
    /// Whether it multiplies E4M3, with a scale for each row of either factor.
    pub in_fp8: bool,
    /// Whether it can add an aligned bias in the dtype of the result.
    pub adds_bias: bool,
}

/// The chunks of one problem, and their places in scratch.
#[derive(Clone, Copy)]
pub struct Plan {
    product: Product,
    x_stride: usize,
    y_stride: usize,
    bias: Option<DType>,
    in_fp8: bool,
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

/// The addresses for the library's product of one chunk. What it does not use is 0.
pub struct Chunk {
    /// Those of [`Plan::matrices`].
    pub matrices: [u64; 3],
    /// The bias, the scales of the channels and those of the rows of `x`.
    pub epilogue: [u64; 3],
    /// The rest of scratch, from [`Plan::scratch_bytes`] on.
    pub workspace: u64,
}

impl Plan {
    /// For a `product` in 16 bits.
    pub fn new(product: Product, p: &Problem, library: Library) -> Result<Self, Refusal> {
        let Library { too_few_rows, in_fp8, adds_bias } = library;
        let [m, n, k] = product.size();
        if m <= too_few_rows {
            return Err(Refusal::new(format!("is for more than {too_few_rows} rows")));
        }
        let strides = product.aligned_x_stride().zip(product.aligned_y_stride());
        let Some((x_stride, y_stride)) = strides.filter(|&(x, y)| x >= k && x.max(y).max(m) <= MAX_LEN)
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
        let is_bias_served = p.operands(BIAS).iter().all(|bias| {
            adds_bias && bias.layout.dtype() == product.dtype() && bias.alignment >= MAX_ALIGNMENT
        });
        let is_staged = !((in_fp8 || product.has_block_scales()) && is_bias_served);
        let most = (SCRATCH_BYTES / (16 / width * k + if is_staged { 4 * m } else { 0 })).max(LEAST_CHANNELS);
        let channels = n.div_ceil(n.div_ceil(most)).next_multiple_of(TILE_ROWS);
        Ok(Self { product, x_stride, y_stride, bias: p.dtype(BIAS), in_fp8, is_staged, channels })
    }

    /// Whether the library gives f32 sums, to which a last pass applies the channels' scales and the bias.
    pub fn is_staged(self) -> bool {
        self.is_staged
    }

    /// Whether the library adds a bias.
    pub fn has_bias(self) -> bool {
        self.bias.is_some() && !self.is_staged
    }

    /// What it takes beside the library's workspace. The library's kernel asks for both.
    pub fn scratch_bytes(self) -> usize {
        self.offsets().workspace
    }

    /// `multiply` adds the library's product of the chunk that starts at a channel. With block scales, the backend must
    /// then multiply again the rows that `fp6_range.h` tells.
    pub fn recipe(self, arch: &Arch, multiply: impl Fn(Recipe, usize) -> Recipe) -> Recipe {
        let offsets = self.offsets();
        let start = match self.in_fp8 {
            true => round_rows(
                arch,
                self.product,
                self.x_stride,
                [offsets.codes_of_x, offsets.scales_of_x],
                Order::Plain,
            ),
            false => Recipe::default(),
        };
        self.starts().fold(start, |recipe, first| {
            let scales = self.in_fp8.then_some(offsets.scales_of_channels);
            let widened = self.product.widen(recipe, [first, self.channels], scales);
            self.finish(multiply(widened, first), first)
        })
    }

    /// A row-major result is its own transpose to BLAS, so these are the factors of `weight·xᵀ`, and that.
    pub fn matrices(self) -> [Stored; 3] {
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
        [weight, x, Stored { dtype, rows: self.channels, leading, ..x }]
    }

    /// Where a launch finds the chunk that starts at the channel `first`.
    pub fn chunk(self, frame: &Frame<'_>, first: usize) -> Chunk {
        let (offsets, scratch) = (self.offsets(), |offset| frame.scratch().advance(offset).address());
        let of_chunk = |slot| frame.mem(slot).advance(first * size_of::<u16>()).address();
        let [x, scales_of_channels, scales_of_x] = match self.in_fp8 {
            true => [offsets.codes_of_x, offsets.scales_of_channels, offsets.scales_of_x].map(scratch),
            false => [frame.mem(X).address(), 0, 0],
        };
        let y = if self.is_staged { scratch(offsets.sums) } else { of_chunk(Y) };
        let bias = if self.has_bias() { of_chunk(BIAS) } else { 0 };
        Chunk {
            matrices: [scratch(0), x, y],
            epilogue: [bias, scales_of_channels, scales_of_x],
            workspace: scratch(offsets.workspace),
        }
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
            end += usize::from(is_needed) * bytes.next_multiple_of(PART_ALIGNMENT);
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

    fn finish(self, recipe: Recipe, first: usize) -> Recipe {
        let (dtype, m) = (self.product.dtype(), self.product.tokens());
        let source =
            Source::portable("fp6_finish.cu").dtype("T", dtype).dtype("BIAS_T", self.bias.unwrap_or(dtype));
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
}
