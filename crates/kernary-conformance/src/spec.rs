//! One tensor of a case: where it lies and what it holds.

use std::fmt;
use std::sync::Arc;

use fastrand::Rng;
use kernary_core::backend::{MAX_ALIGNMENT, Operand};
use kernary_core::ops::Fp6Pack;
use kernary_core::ops::fp6_pack::BLOCK;
use kernary_core::{DType, Layout, Result, Target};
use rayon::prelude::*;

use crate::array::{Array, encode};

/// What a tensor holds before the call.
#[derive(Clone, Debug)]
pub(crate) enum Fill {
    /// All bits set, which is NaN in every float dtype. Outputs start so.
    Poison,
    /// Bell-shaped, with this mean and deviation. Inputs are `Normal(0, 1)` unless a case says otherwise.
    Normal(f64, f64),
    /// Evenly spread from the first value to below the second. Integers round towards zero.
    Uniform(f64, f64),
    /// Either sign, with a magnitude whose logarithm is evenly spread between these two.
    Magnitudes(f64, f64),
    /// Any bit pattern.
    Bits,
    /// These values, over and over.
    Cycle(Vec<f64>),
    /// Data from a case file.
    Given(Arc<Array>),
}

/// The ways in which the rows of a tensor lie in memory. Cases rotate through them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Dense,
    /// Dense, one element past an aligned address.
    Shifted,
    /// Aligned rows with a gap after each.
    Padded,
    /// An odd row stride and an odd start.
    Ragged,
}

#[derive(Clone, Debug)]
pub(crate) struct Spec {
    /// For a packed tensor, that of its codes.
    pub(crate) layout: Layout,
    /// Elements from an aligned address to the first.
    pub(crate) offset: usize,
    /// The device holds what `Fp6Pack` makes of the codes.
    pub(crate) packed: bool,
    /// The block scales that are packed with the codes. On the host each row's follow its codes.
    pub(crate) block_scales: Option<Fill>,
    /// The tensor is this many copies of one block, which is all that the host holds.
    pub(crate) repeats: usize,
    pub(crate) fill: Option<Fill>,
    patches: Vec<(usize, f64)>,
}

/// A dense, aligned tensor.
pub(crate) fn tensor(dtype: DType, shape: &[usize]) -> Spec {
    Layout::new(dtype, shape).expect("a case has a valid shape").into()
}

impl From<Layout> for Spec {
    fn from(layout: Layout) -> Self {
        Self {
            layout,
            offset: 0,
            packed: false,
            block_scales: None,
            repeats: 1,
            fill: None,
            patches: Vec::new(),
        }
    }
}

impl Spec {
    pub(crate) fn fill(self, fill: Fill) -> Self {
        Self { fill: Some(fill), ..self }
    }

    pub(crate) fn normal(self, mean: f64, deviation: f64) -> Self {
        self.fill(Fill::Normal(mean, deviation))
    }

    pub(crate) fn uniform(self, low: f64, high: f64) -> Self {
        self.fill(Fill::Uniform(low, high))
    }

    pub(crate) fn values(self, values: &[f64]) -> Self {
        self.fill(Fill::Cycle(values.into()))
    }

    /// Overrides the elements at these row-major positions.
    pub(crate) fn with(mut self, positions: impl IntoIterator<Item = usize>, value: f64) -> Self {
        self.patches.extend(positions.into_iter().map(|position| (position, value)));
        self
    }

    pub(crate) fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    pub(crate) fn strides(self, strides: &[usize]) -> Self {
        let layout = Layout::strided(self.layout.dtype(), self.layout.shape(), strides);
        Self { layout: layout.expect("a case has valid strides"), ..self }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { layout: self.layout.transpose(0, 1).expect("a matrix"), ..self }
    }

    pub(crate) fn placed(self, place: Place) -> Self {
        let width = self.layout.shape().last().copied().unwrap_or(1);
        match place {
            Place::Dense => self,
            Place::Shifted => self.offset(1),
            Place::Padded => self.row_stride(width.next_multiple_of(16) + 16).offset(0),
            Place::Ragged => self.row_stride((width + 2) | 1).offset(3),
        }
    }

    pub(crate) fn row_stride(self, mut stride: usize) -> Self {
        let shape = self.layout.shape();
        let mut strides = vec![1; shape.len()];
        for (outer, size) in strides.iter_mut().zip(shape).rev().skip(1) {
            (*outer, stride) = (stride, stride * size);
        }
        self.strides(&strides)
    }

    pub(crate) fn packed(self) -> Self {
        Self { packed: true, ..self }
    }

    pub(crate) fn packed_with(self, block_scales: Fill) -> Self {
        Self { block_scales: Some(block_scales), ..self.packed() }
    }

    /// Stacks `repeats` copies of this dense tensor along its first dimension.
    pub(crate) fn tiled(self, repeats: usize) -> Self {
        let mut shape = self.layout.shape().to_vec();
        shape[0] *= repeats;
        Self { layout: tensor(self.layout.dtype(), &shape).layout, repeats, ..self }
    }

    /// The shape of what the host holds.
    pub(crate) fn block_shape(&self) -> Vec<usize> {
        let mut shape = self.layout.shape().to_vec();
        if let Some(first) = shape.first_mut() {
            *first /= self.repeats;
        }
        if let (Some(_), [_, width]) = (&self.block_scales, &mut shape[..]) {
            *width += width.div_ceil(BLOCK);
        }
        shape
    }

    /// What a kernel of `target` is shown.
    pub(crate) fn operand(&self, target: &Target) -> Result<Operand> {
        let layout = match (self.packed, &self.block_scales) {
            (false, _) => self.layout,
            (true, None) => Fp6Pack::layout(target, self.layout)?,
            (true, Some(_)) => Fp6Pack::block_scaled_layout(target, self.layout)?,
        };
        let mut operand = Operand::from(layout);
        operand.alignment = 1 << ((self.offset * layout.dtype().size()) | MAX_ALIGNMENT).trailing_zeros();
        Ok(operand)
    }

    pub(crate) fn generate(&self, seed: u64) -> Array {
        const CHUNK: usize = 1 << 14;
        if let (Some(scales), &[n, k]) = (&self.block_scales, self.layout.shape()) {
            let n = n / self.repeats;
            if let Some(Fill::Given(both)) = &self.fill {
                return Array { dtype: self.layout.dtype(), ..Array::clone(both) };
            }
            let codes = Self { block_scales: None, ..self.clone() }.generate(seed);
            return codes
                .beside(&tensor(DType::U8, &[n, k.div_ceil(BLOCK)]).fill(scales.clone()).generate(!seed));
        }
        let (dtype, size) = (self.layout.dtype(), self.layout.dtype().size());
        let mut array = Array::filled(dtype, &self.block_shape(), 0xff);
        array.bytes.par_chunks_mut(CHUNK * size).enumerate().for_each(|(chunk, bytes)| {
            let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(chunk as u64).u64(..));
            for (index, element) in (chunk * CHUNK..).zip(bytes.chunks_exact_mut(size)) {
                match &self.fill {
                    None | Some(Fill::Poison) => {}
                    Some(Fill::Normal(mean, deviation)) => {
                        let bell = (rng.f64() + rng.f64() + rng.f64() - 1.5) * 2.0;
                        encode(mean + deviation * bell, dtype, element);
                    }
                    Some(Fill::Uniform(low, high)) => encode(low + (high - low) * rng.f64(), dtype, element),
                    Some(Fill::Magnitudes(low, high)) => {
                        let magnitude = low * (high / low).powf(rng.f64());
                        encode(if rng.bool() { magnitude } else { -magnitude }, dtype, element);
                    }
                    Some(Fill::Bits) => rng.fill(element),
                    Some(Fill::Cycle(values)) => encode(values[index % values.len()], dtype, element),
                    Some(Fill::Given(given)) => element.copy_from_slice(given.element(index)),
                }
            }
        });
        self.patches.iter().for_each(|&(position, value)| array.set(position, value));
        if self.layout.is_contiguous() {
            return array;
        }
        // Where the layout broadcasts, the oracle must see what memory ends up holding.
        let mut memory = vec![0; self.layout.span_bytes()];
        array.scatter(&mut memory, self.layout);
        Array::gather(&memory, self.layout)
    }
}

/// `bf16[3,275]`, then `/` and the strides unless it is dense, and `+` and the offset unless it is aligned.
/// `:mx` marks block scales.
impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |numbers: &[usize]| numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        write!(f, "{}[{}]", self.layout.dtype(), joined(self.layout.shape()))?;
        if !self.layout.is_contiguous() {
            write!(f, "/{}", joined(self.layout.strides()))?;
        }
        if self.offset > 0 {
            write!(f, "+{}", self.offset)?;
        }
        if self.block_scales.is_some() {
            f.write_str(":mx")?;
        }
        Ok(())
    }
}
