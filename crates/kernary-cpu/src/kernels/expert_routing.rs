//! A counting sort of the tokens' choices, which are too few to share among threads.

use kernary_core::ops::expert_routing::*;
use kernary_core::{Fault, FaultKind, Result};

use super::{CpuKernel, Needs, index_below};
use crate::operands::Operands;
use crate::simd::Isa;

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "expert_routing/serial",
    op: &OP,
    last_slot: PLACES,
    accept: |p| {
        p.require_contiguous(OP.slots())?;
        Ok(Needs::scratch::<usize>(p.layout(ENDS).len() + 2))
    },
    run,
};

fn run(_: Isa, operands: &Operands<'_>) -> Result<()> {
    let (index, each) = (operands.indices(TOP_K_INDEX), operands.problem.layout(TOP_K_INDEX).shape()[1]);
    let [ends, choices, tokens, places] =
        [ENDS, CHOICES, TOKENS, PLACES].map(|slot| operands.slice_mut::<i32>(slot));
    let bad_key = ends.len() + 1;
    let keys = || index.iter().map(|expert| index_below(bad_key, expert).unwrap_or(bad_key));

    let (next_places, mut total) = (operands.scratch::<usize>(), 0);
    next_places.fill(0);
    keys().for_each(|key| next_places[key] += 1);
    next_places.iter_mut().for_each(|count| total += std::mem::replace(count, total));
    for (choice, key) in keys().enumerate() {
        let place = next_places[key];
        (choices[place], tokens[place], places[choice]) =
            (choice as i32, (choice / each) as i32, place as i32);
        next_places[key] += 1;
    }
    ends.iter_mut().zip(next_places).for_each(|(end, next)| *end = *next as i32);
    let fault = |at| Fault::new(FaultKind::Expert, at as u64, index.get(at), bad_key as i64);
    keys().position(|key| key == bad_key).map_or(Ok(()), |at| Err(fault(at).into()))
}
