//! Random sizes, dtypes and places in memory.

use std::cell::RefCell;
use std::ops::Range;

use fastrand::Rng;
use kernary_core::DType;

use crate::spec::{Spec, tensor};

/// More rows than this cost an emulated device much time, and reach no other code.
const MOST_ROWS: usize = 9000;

pub(super) struct Dice {
    rng: RefCell<Rng>,
    /// About the most elements in a tensor of this draw.
    pub(super) elements: usize,
    /// One operand in so many is shifted or padded. A kernel's vector path needs them all aligned, so some draws
    /// have none and some have few.
    disorder: Option<usize>,
    /// Whether widths are whole vectors.
    is_round: bool,
}

impl Dice {
    pub(super) fn new(seed: u64) -> Self {
        let dice = Self { rng: Rng::with_seed(seed).into(), elements: 0, disorder: None, is_round: false };
        Self {
            elements: 1 << dice.pick(&[9, 11, 12, 13, 13, 14, 14, 15, 15, 16, 17, 19]),
            disorder: dice.pick(&[None, Some(6), Some(3), Some(1)]),
            is_round: dice.one_in(3),
            ..dice
        }
    }

    pub(super) fn within(&self, range: Range<usize>) -> usize {
        // Drawn as u64, so that a seed means the same on every machine.
        self.rng.borrow_mut().u64(range.start as u64..range.end as u64) as usize
    }

    pub(super) fn one_in(&self, count: usize) -> bool {
        self.within(0..count) == 0
    }

    pub(super) fn pick<T: Copy>(&self, options: &[T]) -> T {
        options[self.within(0..options.len())]
    }

    pub(super) fn float(&self) -> DType {
        self.pick(DType::FLOATS)
    }

    pub(super) fn or_f32(&self, dtype: DType) -> DType {
        self.pick(&[dtype, DType::F32])
    }

    /// From 0 to about `most`. Kernels change variant at powers of two and at three times those, so half of the
    /// sizes are at or beside one.
    pub(super) fn size(&self, most: usize) -> usize {
        let powers = 0..most.max(1).ilog2() as usize + 1;
        let power: usize = 1 << self.within(powers.clone()).max(self.within(powers));
        match self.within(0..40) {
            0 => 0,
            1 | 2 => 1,
            3..22 => {
                let edge = self.pick(&[power, power, (power / 4 * 3).max(1)]);
                let steps: &[_] = if power < 16 { &[0, 0, -1, 1] } else { &[0, 0, -1, 1, -8, 8, 2, 4] };
                edge.saturating_add_signed(self.pick(steps)).max(1)
            }
            _ => self.within(power / 2 + 1..power + 1),
        }
    }

    /// A size for a last dimension.
    pub(super) fn width(&self, most: usize) -> usize {
        self.size(most).next_multiple_of(if self.is_round { 8 } else { 1 })
    }

    /// A number of rows that have `width` elements.
    pub(super) fn count(&self, width: usize) -> usize {
        self.size((self.elements / width.max(1)).clamp(3, MOST_ROWS))
    }

    /// Up to three dimensions that hold about `count` elements.
    pub(super) fn folded(&self, count: usize) -> Vec<usize> {
        let outer = self.within(1..5);
        match self.within(0..8) {
            0 if count == 1 => Vec::new(),
            1 | 2 => vec![outer, count.div_ceil(outer)],
            3 => vec![count.div_ceil(outer), 1, outer],
            _ => vec![count],
        }
    }

    /// The shape of some rows.
    pub(super) fn row_shape(&self) -> Vec<usize> {
        let width = self.width(self.elements);
        [self.folded(self.count(width)), vec![width]].concat()
    }

    fn is_disordered(&self) -> bool {
        self.disorder.is_some_and(|count| self.one_in(count))
    }

    /// Contiguous, at any address. A dimension of size 1 may have any stride.
    pub(super) fn dense(&self, dtype: DType, shape: &[usize]) -> Spec {
        let spec = tensor(dtype, shape);
        if !self.is_disordered() {
            return spec;
        }
        let stride = |(&size, &stride)| if size == 1 { self.pick(&[stride, 0, 1, 7, 64]) } else { stride };
        let strides: Vec<_> = shape.iter().zip(spec.layout.strides()).map(stride).collect();
        spec.strides(&strides).offset(self.pick(&[0, 1, 1, 2, 3, 4, 8, 17]))
    }

    /// Dense rows, one stride apart.
    pub(super) fn rows(&self, dtype: DType, shape: &[usize]) -> Spec {
        let spec = self.dense(dtype, shape);
        let Some(&width) = shape.last().filter(|_| self.is_disordered()) else { return spec };
        spec.row_stride(self.pick(&[width.next_multiple_of(8) + 8, 2 * width, width + 1, width + 4]))
    }

    /// `spec` with its dimensions in any order in memory, and gaps. The last `kept` stay innermost and dense.
    pub(super) fn permuted(&self, spec: Spec, kept: usize) -> Spec {
        let shape = spec.layout.shape();
        let (mut order, free) = (Vec::from_iter(0..shape.len()), shape.len() - kept);
        (1..free).for_each(|last| order.swap(last, self.within(0..last + 1)));
        let mut stride = if kept > 0 { 1 } else { self.pick(&[1, 1, 2, 3]) };
        let mut strides = vec![0; shape.len()];
        for &dim in order.iter().rev() {
            strides[dim] = stride;
            stride = stride * shape[dim].max(1) + if self.is_disordered() { self.pick(&[1, 8]) } else { 0 };
        }
        spec.strides(&strides)
    }
}
