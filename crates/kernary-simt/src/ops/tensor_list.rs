//! The host side of `tensor_list.h`.

use std::ops::Range;

use kernary_core::backend::Operand;

use super::matrix::starts_aligned;
use crate::{Arch, Args, Param};

pub(super) const THREADS: usize = 256;
const VEC: usize = 4;
/// Every driver takes this many bytes of parameters, so short lists do not pay for copying a large table. Long ones
/// gain from it: on an H200, `lamb 2000x4096` takes 299 µs with tables of this size and 121 µs with 32 KB.
const SMALL_PARAMETER_BYTES: usize = 4096;

/// The tensors of one launch.
pub(super) struct Batch {
    /// Their positions in the list.
    pub tensors: Range<usize>,
    /// The block at which each starts.
    pub first_chunks: Vec<u32>,
    pub chunks: usize,
}

/// The entries that fit in a table after a head, for a list of `tensors`. Only the types of the two functions count.
pub(super) fn capacity<Head: Param, Item, Entry: Param>(
    arch: &Arch,
    tensors: usize,
    _: &impl Fn(&Args<'_>) -> Head,
    _: &impl Fn(&Args<'_>, &Item) -> Entry,
) -> usize {
    let fitting = |bytes: usize| (bytes - Head::bytes()) / Entry::bytes();
    let small = fitting(SMALL_PARAMETER_BYTES);
    if tensors <= small { small } else { fitting(arch.parameter_bytes) }
}

pub(super) fn batches(list: &[Operand], capacity: usize, chunk: usize) -> Vec<Batch> {
    let batch = |(index, operands): (usize, &[Operand])| {
        let mut chunks = 0usize;
        let first_chunk = |operand: &Operand| {
            let first = chunks;
            chunks = chunks.saturating_add(operand.layout.len().div_ceil(chunk));
            // A launch of so many blocks that this wraps is refused.
            first as u32
        };
        let first_chunks = operands.iter().map(first_chunk).collect();
        Batch { tensors: index * capacity..index * capacity + operands.len(), first_chunks, chunks }
    };
    list.chunks(capacity).enumerate().map(batch).collect()
}

pub(super) fn is_aligned(operand: &Operand) -> bool {
    starts_aligned(operand, VEC)
}
