//! Errors in data, which only a running kernel can see.

use std::fmt;

/// What a kernel found wrong, in a [`Fault`]. The number is how device code reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// A label outside `0..limit` that is not the ignore index.
    Label = 1,
    /// An embedding index outside `0..limit`.
    Index = 2,
    /// An infinity or NaN in the row of a weight to be quantized.
    NonFiniteWeight = 3,
    /// A caller's quantization scale that is not finite and positive.
    Scale = 4,
    /// A byte above 63 among FP6 codes.
    Code = 5,
    /// More kept rows than the caller's bound.
    KeptRows = 6,
    /// A byte of 255, which means NaN, among block scales.
    BlockScale = 7,
    /// A choice of an expert outside `0..limit`, whose last value stands for an expert on another device.
    Expert = 8,
    /// The length of a sequence in a cache outside `0..limit`, beyond which its new tokens have no room.
    Length = 9,
    /// A row of logits from which no token can be drawn.
    Logits = 10,
    /// The end of a group of rows that is outside `0..limit`, or below the one before it.
    GroupEnd = 11,
}

impl FaultKind {
    /// The kind with this number.
    #[doc(hidden)]
    pub fn from_code(code: u32) -> Option<Self> {
        [
            Self::Label,
            Self::Index,
            Self::NonFiniteWeight,
            Self::Scale,
            Self::Code,
            Self::KeptRows,
            Self::BlockScale,
            Self::Expert,
            Self::Length,
            Self::Logits,
            Self::GroupEnd,
        ]
        .into_iter()
        .find(|kind| *kind as u32 == code)
    }
}

/// Bad data met by a kernel.
///
/// A kernel never traps or indexes with such a value. It records the fault and carries on, and the next
/// [`download`](crate::Device::download) or [`synchronize`](crate::Device::synchronize) returns it once.
///
/// ```
/// use kernary::{Error, FaultKind, ops::Embedding};
///
/// let dev = kernary::best()?;
/// let (table, indices) = (dev.upload(&[5.0f32, 7.0], &[2, 1])?, dev.upload(&[1, 9], &[2])?);
/// let mut y = dev.zeros(table.layout())?;
/// dev.run(Embedding::new(&table, &indices, &mut y))?;
/// let Err(Error::Fault(fault)) = dev.synchronize() else { panic!("9 is no index") };
/// assert_eq!((fault.kind(), fault.row()), (FaultKind::Index, 1));
/// assert_eq!(dev.download::<f32>(&y)?, [7.0, 0.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    kind: FaultKind,
    row: u64,
    found: i64,
    limit: i64,
}

impl Fault {
    /// A fault in `row`. Kinds that are not about a range ignore `found` and `limit`, and `row` is 0
    /// for [`FaultKind::KeptRows`].
    pub fn new(kind: FaultKind, row: u64, found: i64, limit: i64) -> Self {
        Self { kind, row, found, limit }
    }

    /// What was wrong.
    pub fn kind(&self) -> FaultKind {
        self.kind
    }

    /// A row that holds a bad value. If several do, it is any of them.
    pub fn row(&self) -> u64 {
        self.row
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, row, found, limit } = self;
        match kind {
            FaultKind::Label => write!(
                f,
                "cross_entropy: `labels` holds {found} at position {row}, but a label must be in \
                 0..{limit} or equal `ignore_index`"
            ),
            FaultKind::Index => write!(
                f,
                "embedding: `indices` holds {found} at position {row}, but an index must be in 0..{limit}"
            ),
            FaultKind::Expert => write!(
                f,
                "experts: `top_k_index` holds {found} at position {row}, but a choice must be in 0..{0}, or be {0} \
                 for an expert on another device",
                limit.saturating_sub(1)
            ),
            FaultKind::Length => write!(
                f,
                "kv_append: `lengths` holds {found} at position {row}, but must be in 0..{limit} for the new tokens \
                 to fit the cache"
            ),
            FaultKind::GroupEnd => write!(
                f,
                "a grouped product: `ends` holds {found} at position {row}, but each must be in 0..{limit} and at \
                 least the one before it"
            ),
            FaultKind::Logits => write!(
                f,
                "sample: row {row} of `logits` holds NaN, +∞ or only −∞, but its greatest value must be finite"
            ),
            FaultKind::NonFiniteWeight => {
                write!(f, "fp6_quantize: row {row} of `weight` holds an infinity or NaN, but must be finite")
            }
            FaultKind::Scale => write!(
                f,
                "fp6_quantize: `given_scales` is zero, negative or not finite at position {row}, but must \
                 be finite and positive"
            ),
            FaultKind::KeptRows => write!(
                f,
                "kept_rows: `labels` keeps {found} rows, but the bound (`max_kept_rows`) is {limit}; raise it"
            ),
            FaultKind::Code => {
                write!(f, "fp6_pack: row {row} of `codes` holds {found}, but an FP6 code must be in 0..64")
            }
            FaultKind::BlockScale => write!(
                f,
                "fp6_pack: row {row} of `block_scales` holds 255, which means NaN, but a scale must be in 0..255"
            ),
        }
    }
}

impl std::error::Error for Fault {}
