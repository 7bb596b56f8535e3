//! What carries the data. A [`Communicator`](crate::Communicator) checks every request before an engine sees it.

use kernary_core::{DType, Result};

/// How the ranks' elements are combined.
///
/// A sum with a NaN is NaN. What `Max` and `Min` make of a NaN is up to the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum, in the engine's order.
    Sum,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

/// The dtypes that every engine reduces. Any other only travels, as bits.
#[derive(Clone, Copy)]
pub(crate) enum Reducible {
    F32,
    F16,
    Bf16,
    I32,
}

impl Reducible {
    pub fn of(dtype: DType) -> Option<Self> {
        let all = [
            (DType::F32, Self::F32),
            (DType::F16, Self::F16),
            (DType::Bf16, Self::Bf16),
            (DType::I32, Self::I32),
        ];
        all.into_iter().find(|&(known, _)| known == dtype).map(|(_, reducible)| reducible)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Collective {
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    AllGather,
    Broadcast { root: usize },
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::Broadcast { .. } => "broadcast",
        }
    }
}

/// One collective. The input of a reduce-scatter and the output of an all-gather hold `count` elements for each
/// rank, and every other buffer holds `count` in all.
///
/// All-reduce and broadcast have one buffer. Those of the others lie apart, or the smaller is this rank's part of the
/// larger.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub collective: Collective,
    pub dtype: DType,
    /// Never 0.
    pub count: usize,
    pub input: u64,
    pub output: u64,
}

#[allow(unsafe_code)]
pub(crate) trait Engine: Send + Sync {
    /// The library and its version.
    fn name(&self) -> &str;

    /// Puts the collective on the device's own queue.
    ///
    /// # Safety
    /// The addresses must be live memory of the device, and the caller must borrow the output exclusively.
    unsafe fn issue(&self, request: Request) -> Result<()>;
}
