//! The least that a kernel must move and compute.

use crate::backend::{Problem, Slot};
use crate::ops::families::Grouped;
use crate::ops::{
    attention, attention_backward, batched_gemm, embedding, fp6_gemm, fp6_grouped_gemm, gather_sum, gemm,
    grouped_gemm, grouped_outer, kv_append, linear,
};
use crate::{DType, Layout};

/// The work in a problem that one kernel serves.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub bytes: f64,
    /// Of matrix products alone.
    pub operations: f64,
    pub(crate) is_f32: bool,
}

fn bytes(layout: Layout) -> f64 {
    (layout.span_bytes() as f64).min(layout.len() as f64 * layout.dtype().size() as f64)
}

impl Problem {
    /// Each tensor moves once in each direction, but of a table only the rows that may be picked.
    #[doc(hidden)]
    pub fn cost(&self) -> Cost {
        let held = |slot: Slot| self.operands(slot).iter().map(|operand| bytes(operand.layout)).sum::<f64>();
        let passes = |slot: Slot| f64::from(u8::from(self.reads(slot)) + u8::from(slot.is_written()));
        let all: f64 = self.op.slots().iter().map(|&slot| held(slot) * passes(slot)).sum();
        let unread = self.picked_rows().map_or(0.0, |(table, picked)| {
            held(table) * (1.0 - picked / self.dimension(table, 0).max(1.0)).max(0.0)
        });
        let unread = unread + self.untouched_cache();
        let (operations, is_f32) = self
            .product()
            .map_or((0.0, false), |(a, terms)| (2.0 * terms, self.dtype(a) == Some(DType::F32)));
        Cost { bytes: all - unread, operations, is_f32 }
    }

    fn elements(&self, slot: Slot) -> f64 {
        self.layout(slot).len() as f64
    }

    fn dimension(&self, slot: Slot, axis: usize) -> f64 {
        self.layout(slot).shape()[axis] as f64
    }

    fn untouched_cache(&self) -> f64 {
        use kv_append::{K, K_CACHE, OP};
        if *self.op != OP {
            return 0.0;
        }
        (4.0 * bytes(self.layout(K_CACHE)) - 2.0 * bytes(self.layout(K))).max(0.0)
    }

    /// A table, and the most of its rows that are read.
    fn picked_rows(&self) -> Option<(Slot, f64)> {
        match self.op {
            op if *op == embedding::OP => Some((embedding::TABLE, self.elements(embedding::INDICES))),
            op if *op == gather_sum::OP => Some((gather_sum::TABLE, self.elements(gather_sum::ROWS))),
            op if *op == grouped_gemm::OP => Some((grouped_gemm::B, self.dimension(grouped_gemm::C, 0))),
            op if *op == fp6_grouped_gemm::OP => {
                Some((fp6_grouped_gemm::WEIGHT, self.elements(fp6_grouped_gemm::C)))
            }
            _ => None,
        }
    }

    fn terms_of_scores(&self) -> f64 {
        let sizes = attention::Sizes::of(self);
        sizes.scores() * sizes.dim as f64
    }

    /// The left factor of a product, and the terms in all of its sums.
    fn product(&self) -> Option<(Slot, f64)> {
        match self.op {
            op if *op == gemm::OP => Some((gemm::A, self.elements(gemm::C) * self.dimension(gemm::A, 1))),
            op if *op == batched_gemm::OP => {
                use batched_gemm::{A, C};
                Some((A, self.elements(C) * self.dimension(A, 2)))
            }
            op if *op == attention::OP => Some((attention::Q, 2.0 * self.terms_of_scores())),
            op if *op == attention_backward::OP => {
                Some((attention_backward::Q, 5.0 * self.terms_of_scores()))
            }
            op if *op == linear::OP => {
                Some((linear::X, self.elements(linear::Y) * self.dimension(linear::X, 1)))
            }
            op if *op == fp6_gemm::OP => {
                Some((fp6_gemm::X, self.elements(fp6_gemm::Y) * self.dimension(fp6_gemm::WEIGHT, 1)))
            }
            op if *op == grouped_gemm::OP || *op == fp6_grouped_gemm::OP => {
                let &Grouped { a, c, .. } = Grouped::of(op);
                Some((a, self.elements(c) * self.dimension(a, 1)))
            }
            op if *op == grouped_outer::OP => {
                use grouped_outer::{A, A_ROWS, B};
                let rows = self.dimension(if self.has(A_ROWS) { A_ROWS } else { A }, 0);
                Some((A, rows * self.dimension(A, 1) * self.dimension(B, 1)))
            }
            _ => None,
        }
    }
}
