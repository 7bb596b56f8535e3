//! 64-bit integers, which few of Synapse's kernels take.

use super::{Float, Graph, Int, Mask, Raw};

/// A vector of i64, as its words.
#[derive(Clone, Copy)]
pub(crate) struct Wide<'g> {
    pub low: Int<'g>,
    pub high: Int<'g>,
}

impl<'g> From<Int<'g>> for Wide<'g> {
    fn from(low: Int<'g>) -> Self {
        Self { low, high: low.less(0).select(-1, 0) }
    }
}

impl<'g> Wide<'g> {
    pub fn constant(graph: &'g Graph, value: i64) -> Self {
        Self { low: graph.constant(value as i32), high: graph.constant((value >> 32) as i32) }
    }

    /// From `[len, 2]`, as they lie in memory.
    pub fn from_words(words: Int<'g>) -> Self {
        Self { low: words.slice(1, 0..1).flat(), high: words.slice(1, 1..2).flat() }
    }

    pub fn words(self) -> Raw<'g> {
        Int::concat(1, &[self.low.column(), self.high.column()]).raw()
    }

    pub fn select(mask: Mask<'g>, yes: Self, no: Self) -> Self {
        Self { low: mask.select(yes.low, no.low), high: mask.select(yes.high, no.high) }
    }

    pub fn gather(self, indices: Int<'g>) -> Self {
        Self { low: self.low.gather(indices), high: self.high.gather(indices) }
    }

    pub fn equals(self, value: i64) -> Mask<'g> {
        self.low.equals(value as i32) & self.high.equals((value >> 32) as i32)
    }

    /// Whether it is in `0..len`, for a length that fits an i32.
    pub fn is_below(self, len: usize) -> Mask<'g> {
        self.high.equals(0) & self.low.greater(-1) & self.low.less(len as i32)
    }

    /// One more, up to the greatest i64.
    pub fn successor(self) -> Self {
        let after = |word: Int<'g>| word.equals(i32::MAX).select(i32::MIN, word.at_most(i32::MAX - 1) + 1);
        let next =
            Self { low: after(self.low), high: self.low.equals(-1).select(after(self.high), self.high) };
        Self::select(self.equals(i64::MAX), self, next)
    }

    pub fn float(self) -> Float<'g> {
        const WORD: f32 = (1u64 << 32) as f32;
        (self.high.float() + self.low.less(0).select(1.0, 0.0)) * WORD + self.low.float()
    }
}
