//! The slots of [`KeptRows`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The labels, `[..]` of i32 or i64, fewer than 2³¹.
pub const LABELS: Slot = Slot::input(0, "labels");
/// The row in each place, `[places]` of i32. Spare places repeat the first kept row, or row 0 if none is.
pub const ROWS: Slot = Slot::output(1, "rows");
/// The label in each place, `[places]` of i64. Spare places hold `ignore_index`.
pub const KEPT_LABELS: Slot = Slot::output(2, "kept_labels");
/// The place of each row, `[..]` of i32. An ignored row gets the number of places.
pub const PLACES: Slot = Slot::output(3, "places");
/// The label of rows to leave out; −100 by default.
pub const IGNORE_INDEX: Slot = Slot::integer(4, "ignore_index", -100);

/// The op's definition.
pub static OP: OpDef = OpDef::new("kept_rows", &[LABELS, ROWS, KEPT_LABELS, PLACES, IGNORE_INDEX], check);

builder! {
    /// Lists the rows whose label is not `ignore_index`, in order, in a fixed number of places.
    ///
    /// With [`Embedding`](super::Embedding) to gather by `rows` and back by `places`, this compacts a batch
    /// without the host learning its size.
    ///
    /// More kept rows than places is a [`Fault`](crate::Fault). The rows that do not fit are then treated as
    /// ignored, and every entry of `kept_labels` is −1, or −2 if −1 is `ignore_index`, so that a loss comes out NaN.
    KeptRows
}

impl<'a> KeptRows<'a> {
    /// Fills all three lists.
    pub fn new(
        labels: impl Into<Input<'a>>,
        rows: impl Into<Output<'a>>,
        kept_labels: impl Into<Output<'a>>,
        places: impl Into<Output<'a>>,
    ) -> Self {
        Self(
            Call::new(&OP)
                .input(LABELS, labels)
                .output(ROWS, rows)
                .output(KEPT_LABELS, kept_labels)
                .output(PLACES, places),
        )
    }

    /// The label of rows to leave out; −100 by default.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self(self.0.integer(IGNORE_INDEX, ignore_index))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, LABELS, DType::INDICES)?;
    let (labels, [places]) = (p.layout(LABELS), rules::dims(p, ROWS)?);
    if labels.len().max(places) > i32::MAX as usize {
        return Err(
            p.invalid(format!("{LABELS} is {labels} with {places} places, but each must be fewer than 2³¹"))
        );
    }
    rules::dtype(p, ROWS, &[DType::I32])?;
    rules::dtype(p, KEPT_LABELS, &[DType::I64])?;
    rules::shape(p, KEPT_LABELS, &[places], "like `rows`")?;
    rules::dtype(p, PLACES, &[DType::I32])?;
    rules::shape(p, PLACES, labels.shape(), "like `labels`")
}
