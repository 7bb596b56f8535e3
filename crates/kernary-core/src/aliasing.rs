//! Overlap between the tensors of one call. Only foreign memory needs this; borrows rule it out elsewhere.

use crate::backend::{Problem, Slot, Value};
use crate::{Layout, Result};

struct Extent {
    slot: Slot,
    start: u64,
    layout: Layout,
}

impl Extent {
    fn end(&self) -> u64 {
        self.start + self.layout.span_bytes() as u64
    }

    /// Whether the two are different columns of one matrix. `later` does not start before `self`.
    fn interleaves_with(&self, later: &Self) -> bool {
        let (Some(a), Some(b)) = (self.outer_period(), later.outer_period()) else { return false };
        let phase = (later.start - self.start) % a.period;
        a.period == b.period && a.filled <= phase && phase + b.filled <= a.period
    }

    /// The shortest repeat, in bytes, whose first `filled` bytes hold all of the tensor's elements.
    fn outer_period(&self) -> Option<Period> {
        let size = self.layout.dtype().size();
        let mut dims: Vec<_> =
            self.layout.strides().iter().zip(self.layout.shape()).filter(|(_, len)| **len > 1).collect();
        dims.sort();
        let mut filled = 1;
        for (position, &(&stride, &len)) in dims.iter().enumerate() {
            if stride > filled && dims[position..].iter().all(|(outer, _)| outer.is_multiple_of(stride)) {
                return Some(Period { period: (stride * size) as u64, filled: (filled * size) as u64 });
            }
            filled += (len - 1) * stride;
        }
        None
    }
}

struct Period {
    period: u64,
    filled: u64,
}

pub(crate) fn check(problem: &Problem, values: &[Value]) -> Result<()> {
    let mut extents = Vec::new();
    for (&slot, value) in problem.op().slots().iter().zip(values) {
        let tensors = problem.operands(slot).iter().zip(value.mems()).filter(|(o, _)| !o.layout.is_empty());
        extents.extend(tensors.map(|(o, mem)| Extent { slot, start: mem.address(), layout: o.layout }));
    }
    extents.sort_by_key(|extent| extent.start);
    for (position, a) in extents.iter().enumerate() {
        for b in extents[position + 1..].iter().take_while(|b| b.start < a.end()) {
            if (a.slot.is_written() || b.slot.is_written()) && !a.interleaves_with(b) {
                let (a, b) = (a.slot, b.slot);
                return Err(
                    problem.invalid(format!("{a} and {b} overlap, but an output needs its own memory"))
                );
            }
        }
    }
    Ok(())
}
