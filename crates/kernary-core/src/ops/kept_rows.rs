//! [`KeptRows`] and its slots.

use crate::backend::Problem;
use crate::{Result, op};

/// Lists the rows whose label is not `ignore_index`, in order, in a fixed number of places.
///
/// With [`Embedding`](super::Embedding) to gather by `rows` and back by `places`, this compacts a batch
/// without the host learning its size.
///
/// More kept rows than places is a [`Fault`](crate::Fault). The rows that do not fit are then treated as
/// ignored, and every entry of `kept_labels` is −1, or −2 if −1 is `ignore_index`, so that a loss comes out NaN.
#[op("kept_rows", check)]
pub struct KeptRows {
    /// The labels, `[..]` of i32 or i64, fewer than 2³¹.
    #[slot(dtypes(I32, I64))]
    labels: Input,
    /// The row in each place, `[places]` of i32. Spare places repeat the first kept row, or row 0 if none is.
    #[slot(dtypes(I32), rank(1))]
    rows: Output,
    /// The label in each place, `[places]` of i64. Spare places hold `ignore_index`.
    #[slot(dtypes(I64), shape(All(rows)))]
    kept_labels: Output,
    /// The place of each row, `[..]` of i32. An ignored row gets the number of places.
    #[slot(dtypes(I32), shape(All(labels)))]
    places: Output,
    /// The label of rows to leave out; −100 by default.
    #[slot(default(-100))]
    ignore_index: i64,
}

fn check(p: &Problem) -> Result<()> {
    let (labels, places) = (Arguments(p).labels(), Arguments(p).rows().len());
    if labels.len().max(places) > i32::MAX as usize {
        return Err(
            p.invalid(format!("{LABELS} is {labels} with {places} places, but each must be fewer than 2³¹"))
        );
    }
    Ok(())
}
