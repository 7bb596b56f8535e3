//! Extends a cache of keys and values. A task takes a head.

use kernary_core::ops::kv_append::*;
use kernary_core::{Fault, FaultKind, Result};

use super::{CpuKernel, dense};
use crate::blocks::{load, store};
use crate::operands::Operands;
use crate::simd::Isa;
use crate::{memory, parallel};

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "kv_append/heads",
    op: &OP,
    last_slot: WINDOW,
    accept: |p| dense(p, &[COS, SIN], &[LENGTHS, KEY_RANGES]),
    run,
};

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let (op, lengths) = (Arguments(operands.problem), operands.slice::<i32>(LENGTHS));
    let (tokens, dim, pairs) = (op.q().shape()[2], op.q().shape()[3], op.pairs());
    let limit = op.length_limit();
    let start_of = |sequence: usize| super::index_below(limit, lengths[sequence].into());
    for (at, range) in operands.slice_mut::<i32>(KEY_RANGES).as_chunks_mut::<2>().0.iter_mut().enumerate() {
        let end = start_of(at / tokens).map_or(0, |start| start + at % tokens + 1) as i64;
        *range = [(end - op.window()).max(0), end].map(|position| position as i32);
    }

    let (tables, is_interleaved) = (operands.optional(COS).zip(operands.optional(SIN)), op.interleaved());
    let tasks = [(Q, Q_OUT), (K, K_CACHE), (V, V_CACHE)].map(|(from, to)| {
        let (heads, planes) = (operands.problem.layout(from).shape()[1], operands.planes(from, [2, 3]));
        planes
            .zip(operands.planes_mut(to, [2, 3]))
            .enumerate()
            .map(move |(head, pair)| (from, head / heads, pair))
    });
    parallel::try_for_each(op.q().len(), tasks.into_iter().flatten(), |(slot, sequence, (from, mut to))| {
        let (start, mut buffer) = (start_of(sequence), memory::workspace(dim + 2 * pairs)?);
        let (row, angles) = buffer.split_at_mut(dim);
        let (cosines, sines) = angles.split_at_mut(pairs);
        for token in 0..tokens {
            let position = start.map(|start| start + token);
            position.into_iter().for_each(|_| load(isa, from, token, 0..dim, row));
            if let Some(((cos, sin), position)) = tables.zip(position).filter(|_| slot != V) {
                load(isa, cos, position, 0..pairs, cosines);
                load(isa, sin, position, 0..pairs, sines);
                for (pair, (cos, sin)) in cosines.iter().zip(&*sines).enumerate() {
                    let (a, b) = if is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
                    (row[a], row[b]) = (row[a] * cos - row[b] * sin, row[b] * cos + row[a] * sin);
                }
            }
            if let Some(place) = if slot == Q { Some(token) } else { position } {
                store(isa, &mut to, place, 0..dim, row);
            }
        }
        Ok(())
    })?;
    match (0..lengths.len()).find(|&sequence| start_of(sequence).is_none()) {
        Some(bad) => Err(Fault::new(FaultKind::Length, bad as u64, lengths[bad].into(), limit as i64).into()),
        None => Ok(()),
    }
}
