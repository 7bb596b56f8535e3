//! [`Fill`] and its slots.

use crate::{Call, Output, op};

/// Sets every element to one value, rounded to f32 and then to the dtype.
#[op("fill", no_new)]
pub struct Fill {
    /// A tensor of T, in any layout.
    #[slot(floats)]
    dst: Output,
    /// The value.
    #[slot(default(0.0, Finite), no_method)]
    value: f64,
}

impl<'a> Fill<'a> {
    /// Fills `dst` with `value`.
    pub fn new(dst: impl Into<Output<'a>>, value: f64) -> Self {
        Self(Call::new(&OP).output(DST, dst).scalar(VALUE, value))
    }
}
