//! Tensors of batch, head, position and a dense last dimension.

use std::ops::Range;

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot};

use crate::capabilities::Capabilities;
use crate::matrix::Matrix;
use crate::params::Param;
use crate::tiles::tiles;

/// Some sequences, and some heads of the keys with the heads that share them.
pub(super) type Part = [Range<usize>; 2];

/// A tensor whose first row a shader moves by its strides. One of three dimensions has rows of one element.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    row: Matrix,
    positions: usize,
    strides: [usize; 3],
    /// Its heads for each of the keys.
    group: usize,
}

impl Heads {
    pub fn of(p: &Problem, slot: Slot, kv_heads: usize) -> Result<Self, Refusal> {
        let layout = p.layout(slot);
        p.require_dense_last_dimension(slot)?;
        let (shape, row) =
            (layout.shape(), Matrix::shaped(p, slot, [1, *layout.shape().get(3).unwrap_or(&1)], 0));
        let strides = std::array::from_fn(|axis| if shape[axis] > 1 { layout.strides()[axis] } else { 0 });
        Ok(Self { row, positions: shape[2], strides, group: shape[1] / kv_heads.max(1) })
    }

    /// In bytes: to the next sequence, to the next group of heads, and from one end of a group to the other.
    pub fn steps(&self) -> [usize; 3] {
        let [batch, head, position] = self.strides;
        let group = self.group.saturating_sub(1) * head
            + self.positions.saturating_sub(1) * position
            + self.row.width;
        [batch, self.group * head, group].map(|elements| elements * self.row.dtype.size())
    }

    pub fn part(&self, [sequences, groups]: &Part) -> Option<Matrix> {
        let ranges =
            [sequences.clone(), groups.start * self.group..groups.end * self.group, 0..self.positions];
        let moved =
            ranges.iter().zip(self.strides).fold(self.row, |row, (range, stride)| row.moving(range, stride));
        (self.positions > 0).then_some(moved)
    }
}

/// Parts of `[batch, kv_heads]` in which nothing with these [`steps`](Heads::steps) spans more than a binding.
pub(super) fn parts(
    capabilities: &Capabilities,
    [batch, kv_heads]: [usize; 2],
    steps: &[[usize; 3]],
) -> Vec<Part> {
    tiles(capabilities, [batch, kv_heads, 2], 2, steps)
        .into_iter()
        .map(|[sequences, groups, _]| [sequences, groups])
        .collect()
}

/// A shader's `strides`.
pub(super) fn strides(tensors: &[Option<Heads>]) -> Param {
    let row = |tensor: &Option<Heads>| tensor.map_or([0; 4], |Heads { strides: [a, b, c], .. }| [a, b, c, 0]);
    Param::Table(tensors.iter().map(row).collect())
}
