//! Overlap between the tensors of one call. Foreign memory and a program's steps need this; borrows rule it out
//! elsewhere.

use crate::Result;
use crate::backend::{Mem, Problem, Slot, Value};
use crate::region::Region;

/// For foreign memory, which has addresses.
pub(crate) fn check(problem: &Problem, values: &[Value]) -> Result<()> {
    find(problem, values, |mem| (0, mem.address())).map_or(Ok(()), |(a, b, _)| {
        Err(problem.invalid(format!("{a} and {b} overlap, but an output needs its own memory")))
    })
}

/// Two slots that share memory, one of them written, and the space that it is in.
///
/// `locate` gives a place's space and its byte there. Different spaces share nothing.
pub(crate) fn find(
    problem: &Problem,
    values: &[Value],
    locate: fn(Mem) -> (u64, u64),
) -> Option<(Slot, Slot, u64)> {
    let tensors = problem.tensors(values).filter(|(_, layout, _)| !layout.is_empty());
    let mut tensors = Vec::from_iter(tensors.map(|(slot, layout, mem)| (locate(mem), slot, layout)));
    tensors.sort_by_key(|&(place, ..)| place);
    for (position, &((space, start), a, layout)) in tensors.iter().enumerate() {
        let end = (space, start + layout.span_bytes() as u64);
        for &((_, later), b, other) in tensors[position + 1..].iter().take_while(|(place, ..)| *place < end) {
            if (a.is_written() || b.is_written())
                && Region::new(start, *layout).overlaps(&Region::new(later, *other))
            {
                return Some((*a, *b, space));
            }
        }
    }
    None
}
