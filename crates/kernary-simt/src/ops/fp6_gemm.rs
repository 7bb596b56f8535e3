//! The plain FP6 product, and the host side of `fp6_gemm.h`, which vendors' kernels share.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::fp6_gemm::*;
use kernary_core::{DType, Refusal};

use super::Matrix;
use super::fp6::Packing;
pub use super::fp6::{TILE_COLUMNS, TILE_ROWS};
use crate::{Arch, Args, Gpu, Launch, Param, Recipe, Source, fields};

/// The slots that `fp6_gemm.h` implements.
pub const SLOTS: &[Slot] = &[X, WEIGHT, SCALES, Y, BIAS, ROUND_ACTIVATIONS];

/// Of a block of `fp6_plain.h`.
pub(super) const THREADS: usize = 256;
pub(super) const TOKENS: usize = 4;

pub(super) fn plain(file: &'static str) -> Source {
    Source::portable(file).number("THREADS", THREADS).number("TOKENS", TOKENS)
}

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("fp6_gemm/plain", &OP, SLOTS, |arch, p| {
        let product = Product::of(arch, p)?;
        let source = product.define(plain("fp6_gemm.cu"));
        let blocks = product.tokens().div_ceil(TOKENS) * product.row_tiles();
        Ok(product.recipe(source, Launch::new("fp6_gemm", blocks, THREADS)).without_matrix_units())
    })]
}

/// An FP6 product whose operands are as `fp6_gemm.h` needs them.
#[derive(Clone, Copy)]
pub struct Product {
    x: Matrix,
    y: Matrix,
    format: DType,
    bias: DType,
    packing: Packing,
    /// Of the weight, its scales and the bias.
    slots: [Slot; 3],
}

impl Product {
    /// Reads the problem.
    pub fn of(arch: &Arch, p: &Problem) -> Result<Self, Refusal> {
        Self::in_slots(arch, p, [X, Y], [WEIGHT, SCALES, BIAS])
    }

    pub(super) fn in_slots(
        arch: &Arch,
        p: &Problem,
        [x, y]: [Slot; 2],
        slots: [Slot; 3],
    ) -> Result<Self, Refusal> {
        let [weight, scales, bias] = slots;
        let packing = Packing::of(arch, p.layout(weight));
        packing.require(p, weight)?;
        p.require_contiguous(&[scales, bias])?;
        let (x, y) = (Matrix::of(p, x)?, Matrix::of(p, y)?);
        let (format, bias) = (p.layout(weight).dtype(), p.dtype(bias).unwrap_or(x.dtype));
        Ok(Self { x, y, format, bias, packing, slots })
    }

    /// The dtype of the activations.
    pub fn dtype(&self) -> DType {
        self.x.dtype
    }

    /// Whether the weight holds block scales, which sources see as `BLOCK_SCALES`.
    pub fn has_block_scales(&self) -> bool {
        self.packing.has_block_scales
    }

    /// The size of a tile of the packed weight.
    pub fn tile_bytes(&self) -> usize {
        self.packing.tile_bytes()
    }

    /// The elements from one row of `x` to the next, if every row is aligned to eight.
    pub fn aligned_x_stride(&self) -> Option<usize> {
        let stride = if self.tokens() == 1 { self.k().next_multiple_of(8) } else { self.x.rows.stride };
        self.x.is_aligned(8).then_some(stride)
    }

    /// The same for `y`, if its rows are whole, aligned vectors of eight.
    pub fn aligned_y_stride(&self) -> Option<usize> {
        (self.y.is_aligned(8) && self.channels().is_multiple_of(8)).then_some(self.y.rows.stride)
    }

    /// M, N and K.
    pub fn size(&self) -> [usize; 3] {
        [self.tokens(), self.channels(), self.k()]
    }

    /// The rows of `x`.
    pub fn tokens(&self) -> usize {
        self.x.rows.count
    }

    /// The length of the sums.
    pub fn k(&self) -> usize {
        self.x.rows.width
    }

    /// The rows of the weight.
    pub fn channels(&self) -> usize {
        self.y.rows.width
    }

    /// The tiles of 16 output channels.
    pub fn row_tiles(&self) -> usize {
        self.channels().div_ceil(TILE_ROWS)
    }

    /// Adds a pass that decodes `count` channels to the start of scratch, with block scales but no others. `first` is a
    /// multiple of [`TILE_ROWS`], and K of 16 bytes. With an offset for `fp8_scales` it makes E4M3 codes, and puts the
    /// scale of each channel there.
    pub fn widen(self, recipe: Recipe, [first, count]: [usize; 2], fp8_scales: Option<usize>) -> Recipe {
        let bytes_of =
            move |row_tiles: usize| row_tiles * self.k().div_ceil(TILE_COLUMNS) * self.tile_bytes();
        let dtype = if fp8_scales.is_some() { DType::U8 } else { self.dtype() };
        self.packing.widen(recipe, [self.format, dtype], [count, self.k()], move |args| {
            let at = |slot, offset: usize| args.address(slot) + offset as u64;
            let words = first * size_of::<u32>();
            let scales = if fp8_scales.is_none() || self.has_block_scales() { 0 } else { at(SCALES, words) };
            let (tiles, ranges) = (bytes_of(first / TILE_ROWS), bytes_of(self.row_tiles()) + words);
            let outputs = [0, fp8_scales.unwrap_or(0)].map(|offset| args.scratch(offset));
            [at(WEIGHT, tiles), scales, at(WEIGHT, ranges), outputs[0], outputs[1]]
        })
    }

    /// Defines what `fp6_gemm.h` and `fp6.h` list.
    pub fn define(&self, source: Source) -> Source {
        (self.packing.define(source, self.format))
            .dtype("T", self.x.dtype)
            .dtype("BIAS_T", self.bias)
            .flag("X_ALIGNED", self.x.is_aligned(8) && self.k().is_multiple_of(8))
    }

    /// The recipe for one launch of `source`.
    pub fn recipe(self, source: Source, launch: Launch) -> Recipe {
        Recipe::of(source, &[launch], move |args| self.params(args))
    }

    /// The fields of `Params` in `fp6_gemm.h`.
    pub fn params(&self, args: &Args<'_>) -> impl Param + use<> {
        let [weight, scales, bias] = self.slots.map(|slot| args.address(slot));
        fields! {
            x: args.rows(self.x),
            y: args.rows(self.y),
            weight,
            scales,
            bias,
            m: self.tokens(),
            n: self.channels(),
            k: self.k(),
        }
    }
}
