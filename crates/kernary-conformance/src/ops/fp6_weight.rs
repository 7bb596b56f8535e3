//! A packed weight as the oracles of products read it.

use kernary_core::backend::Slot;
use kernary_core::ops::fp6_pack::BLOCK;

use super::fp6::{code_values, scale_value};
use crate::approx::{Approx, dot, exact};
use crate::array::Array;
use crate::oracle::Args;

pub(super) struct Weight {
    /// The rows that the host holds, and their width.
    pub shape: [usize; 2],
    /// One for each row.
    pub scales: Vec<f64>,
    values: [f64; 64],
    codes: Array,
    block_scales: Array,
}

impl Weight {
    pub fn of(args: &Args<'_>, weight: Slot, scales: Slot) -> Self {
        let k = args.case.specs_in(weight).expect("the op requires it")[0].layout.shape()[1];
        let (n, [codes, block_scales]) = (args.rows(weight).0, args.array(weight).split_at(k));
        let (scales, values) = (args.values_or(scales, 1.0, n), code_values(args.dtype(weight)));
        Self { shape: [n, k], scales, values, codes, block_scales }
    }

    /// With any block scales, but without the row's own.
    pub fn row(&self, row: usize) -> Vec<f64> {
        let (k, blocks) = (self.shape[1], self.block_scales.shape[1]);
        let block_scales = &self.block_scales.bytes[row * blocks..][..blocks];
        let value = |(column, code): (usize, &u8)| {
            self.values[usize::from(code % 64)]
                * block_scales.get(column / BLOCK).copied().map_or(1.0, scale_value)
        };
        self.codes.bytes[row * k..][..k].iter().enumerate().map(value).collect()
    }

    /// Every row, with every scale.
    pub fn scaled(&self) -> Vec<f64> {
        let row = |(row, &scale): (usize, &f64)| self.row(row).into_iter().map(move |value| value * scale);
        self.scales.iter().enumerate().flat_map(row).collect()
    }
}

/// One result of an FP6 product.
pub(super) fn product(x: &[f64], weights: &[f64], scale: f64, bias: f64) -> Approx {
    let result = dot(x, weights) * scale + bias;
    // One power of two among zeros picks a weight, which leaves nothing to round but the result.
    let mut picks = x.iter().filter(|x| **x != 0.0);
    let picks_one = picks.next().is_some_and(|x| x.to_bits() << 12 == 0) && picks.next().is_none();
    let is_exact = picks_one && scale == 1.0 && bias == 0.0;
    if is_exact && (result.value as f32).is_normal() { exact(result.value) } else { result }
}
