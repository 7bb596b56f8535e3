//! Softmax and log-softmax, forward and backward.

use bytemuck::{Pod, Zeroable};
use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::{softmax as forward, softmax_backward as backward};

use super::cluster::Cluster;
use super::{Matrix, row_share};
use crate::recipe::RowsParam;
use crate::{Arch, Gpu, Recipe, source_file};

/// The slots of the input, its upstream gradient, the output and the flag.
type Roles = (Slot, Option<Slot>, Slot, Slot);
const FORWARD: Roles = (forward::X, None, forward::Y, forward::LOG);
const BACKWARD: Roles = (backward::Y, Some(backward::DY), backward::DX, backward::LOG);

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let kernel = |name, op, slots, roles, on_chip| {
        gpu.kernel(name, op, slots, move |arch, p| choose(arch, p, roles, on_chip))
    };
    let forward_slots: &[Slot] = &[forward::X, forward::Y, forward::LOG];
    let backward_slots: &[Slot] = &[backward::Y, backward::DY, backward::DX, backward::LOG];
    vec![
        kernel("softmax/on_chip", &forward::OP, forward_slots, FORWARD, true),
        kernel("softmax/streamed", &forward::OP, forward_slots, FORWARD, false),
        kernel("softmax_backward/on_chip", &backward::OP, backward_slots, BACKWARD, true),
        kernel("softmax_backward/streamed", &backward::OP, backward_slots, BACKWARD, false),
    ]
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    input: RowsParam,
    dy: RowsParam,
    out: RowsParam,
    width: u64,
}

fn choose(arch: &Arch, p: &Problem, (input, dy, out, log): Roles, on_chip: bool) -> Result<Recipe, Refusal> {
    let (input, dy, out) = (Matrix::of(p, input)?, Matrix::optional(p, dy)?, Matrix::of(p, out)?);
    if input.is_empty() {
        return Ok(Recipe::default());
    }
    let cluster = match on_chip {
        true => row_share::on_chip(arch, input, 1 + usize::from(dy.is_some()))?,
        false => Cluster::streamed(arch, input.rows.width)?,
    };
    let source = (cluster.define(row_share::source(&[source_file!("softmax.cu")]), true))
        .dtype("T", input.dtype)
        .flag("LOG", p.has(log))
        .flag("BACKWARD", dy.is_some());
    Ok(Recipe::of(source, &[cluster.launch("softmax", input.rows.count)], move |args| Params {
        input: args.rows(input),
        dy: args.rows(dy),
        out: args.rows(out),
        width: input.rows.width as u64,
    }))
}
