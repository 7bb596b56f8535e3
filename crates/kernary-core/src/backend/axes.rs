//! The dimensions of a strided copy.

use crate::Layout;

/// A dimension's size, and its strides in the source and the destination.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    pub strides: [usize; 2],
}

impl Axis {
    /// Those of two layouts of one shape.
    pub fn of(src: Layout, dst: Layout) -> Vec<Self> {
        let axis =
            |(dim, &size): (usize, _)| Self { size, strides: [src, dst].map(|side| side.strides()[dim]) };
        dst.shape().iter().enumerate().map(axis).collect()
    }

    /// The axes longer than 1 in the order of the destination's memory, with dense neighbours merged.
    pub fn merged(mut axes: Vec<Self>) -> Vec<Self> {
        axes.retain(|axis| axis.size > 1);
        axes.sort_by_key(|axis| axis.strides[1]);
        axes.dedup_by(|outer, inner| {
            let follows = outer.strides == inner.strides.map(|stride| stride * inner.size);
            if follows {
                inner.size *= outer.size;
            }
            follows
        });
        axes
    }
}
