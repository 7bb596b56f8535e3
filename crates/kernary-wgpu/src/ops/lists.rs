//! Cutting lists of tensors into segments, for `list.wgsl`.

use std::collections::BTreeMap;
use std::ops::Range;

use kernary_core::backend::{MAX_ALIGNMENT, Operand, Problem, Slot};
use kernary_core::{DType, Refusal};

use crate::capabilities::Capabilities;
use crate::dispatch::Segment;
use crate::matrix::{Home, Matrix};

/// Elements for each workgroup.
pub(super) const CHUNK: usize = 4096;

/// Segments that one shader serves: each list has one dtype or is left out, and all or none are aligned.
pub(super) struct Family<const N: usize> {
    pub lists: [Option<Matrix>; N],
    pub segments: Vec<Segment>,
}

pub(super) struct Lists<const N: usize> {
    pub families: Vec<Family<N>>,
    /// Each tensor's chunks.
    pub chunks: Vec<Range<usize>>,
}

impl<const N: usize> Lists<N> {
    /// The first of `slots` decides the sizes. An empty tensor in another list leaves that list out.
    pub fn new(p: &Problem, capabilities: &Capabilities, slots: [Slot; N]) -> Result<Self, Refusal> {
        p.require_contiguous(&slots)?;
        // Within half a binding, so that segments of one buffer share windows.
        let longest = capabilities.span_bytes() / 2 / size_of::<f32>();
        let mut by_kind = BTreeMap::<([Option<DType>; N], bool), Vec<Segment>>::new();
        let (mut chunks, mut next_chunk) = (Vec::new(), 0);
        for (tensor, first) in p.operands(slots[0]).iter().enumerate() {
            let operands = slots.map(|slot| p.operands(slot).get(tensor).filter(|o| !o.layout.is_empty()));
            let starts_aligned = |o: &Operand| o.alignment >= 4 * o.layout.dtype().size();
            let len = first.layout.len();
            if len > u32::MAX as usize {
                return Err(Refusal::new(format!("takes tensors of up to {} elements, got {len}", u32::MAX)));
            }
            let whole = if operands.into_iter().flatten().all(starts_aligned) { len / 4 * 4 } else { 0 };
            let first_chunk = next_chunk;
            for (part, is_aligned) in [(0..whole, true), (whole..len, false)] {
                for start in part.clone().step_by(longest) {
                    let len = longest.min(part.end - start);
                    let segment = Segment {
                        tensor,
                        start,
                        len,
                        first_chunk: next_chunk,
                        workgroups: len.div_ceil(CHUNK),
                    };
                    by_kind
                        .entry((operands.map(|o| o.map(|o| o.layout.dtype())), is_aligned))
                        .or_default()
                        .push(segment);
                    next_chunk += segment.workgroups;
                }
            }
            chunks.push(first_chunk..next_chunk);
        }
        let family = |((dtypes, is_aligned), segments): (([Option<DType>; N], bool), _)| {
            // The shape stands for every segment's.
            let shape = [1, if is_aligned { 4 } else { 1 }];
            let list =
                |i: usize| Some(Matrix::new(Home::List(slots[i]), MAX_ALIGNMENT, dtypes[i]?, shape, 0));
            Family { lists: std::array::from_fn(list), segments }
        };
        Ok(Self { families: by_kind.into_iter().map(family).collect(), chunks })
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.last().map_or(0, |chunks| chunks.end)
    }
}
