//! The ops that are only a formula, with every tensor but labels and the gradient of a loss.

use kernary::backend::{Access, OpDef, Shape, Slot};
use kernary::ops::*;
use kernary::{Call, Layout, Result};

use super::activations::ACTIVATIONS;
use super::losses::DISTRIBUTIONS;
use super::norms::NORMS;
use super::{Benchmark, NATIVE, moves};
use crate::bench::workload::{Cost, Workload, rotation};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("tvd.loss+grad", &DISTRIBUTIONS, NATIVE, |w| {
        declared(w, &tvd::OP, &[tvd::LABELS, tvd::DLOSS])
    }),
    Benchmark::new("dyt.fwd", &NORMS, NATIVE, |w| declared(w, &dyt::OP, &[])),
    Benchmark::new("dyt.bwd", &NORMS, NATIVE, |w| declared(w, &dyt_backward::OP, &[])),
    Benchmark::new("poly_norm.fwd", &NORMS, NATIVE, |w| declared(w, &poly_norm::OP, &[])),
    Benchmark::new("poly_norm.bwd", &NORMS, NATIVE, |w| declared(w, &poly_norm_backward::OP, &[])),
    Benchmark::new("gated_rms_norm.fwd", &NORMS, NATIVE, |w| declared(w, &gated_rms_norm::OP, &[])),
    Benchmark::new("gated_rms_norm.bwd", &NORMS, NATIVE, |w| declared(w, &gated_rms_norm_backward::OP, &[])),
    Benchmark::new("gated_activation.fwd", &ACTIVATIONS, NATIVE, |w| declared(w, &gated_activation::OP, &[])),
    Benchmark::new("gated_activation.bwd", &ACTIVATIONS, NATIVE, |w| {
        use gated_activation_backward::*;
        declared(w, &OP, &[SCALE, DSCALE, Y])
    }),
    Benchmark::new("add", &ACTIVATIONS, NATIVE, |w| declared(w, &add::OP, &[])),
    Benchmark::new("column_sum", &NORMS, NATIVE, |w| declared(w, &column_sum::OP, &[])),
    Benchmark::new("multiply.fwd", &ACTIVATIONS, NATIVE, |w| declared(w, &multiply::OP, &[])),
    Benchmark::new("multiply.bwd", &ACTIVATIONS, NATIVE, |w| declared(w, &multiply_backward::OP, &[])),
    Benchmark::new("gelu.fwd", &ACTIVATIONS, NATIVE, |w| declared(w, &gelu::OP, &[])),
    Benchmark::new("gelu.bwd", &ACTIVATIONS, NATIVE, |w| declared(w, &gelu_backward::OP, &[])),
    Benchmark::new("squared_relu.fwd", &ACTIVATIONS, NATIVE, |w| declared(w, &squared_relu::OP, &[])),
    Benchmark::new("squared_relu.bwd", &ACTIVATIONS, NATIVE, |w| {
        declared(w, &squared_relu_backward::OP, &[])
    }),
];

/// Each tensor is moved once.
fn declared(w: &mut Workload<'_>, op: &'static OpDef, left_out: &[Slot]) -> Result<Cost> {
    let data = Layout::new(w.dtype, &w.dims::<2>())?;
    let described = Call::new(op).input(op.slots()[0], data);
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    let mut bytes = 0.0;
    for &slot in op.slots().iter().filter(|slot| slot.access().is_some() && !left_out.contains(slot)) {
        let layout = if op.rule(slot).declared_shape().0 == Shape::Rows {
            data
        } else {
            described.output_layout(slot)?
        };
        bytes += layout.span_bytes() as f64;
        match slot.access() {
            Some(Access::Read) => inputs.push((slot, layout)),
            _ => outputs.push((slot, w.zeros(layout.dtype(), layout.shape())?)),
        }
    }
    w.repeat(rotation(inputs.iter().map(|(_, layout)| layout.span_bytes() as f64).sum()), |w, _| {
        let mut call = outputs
            .iter_mut()
            .fold(Call::new(op), |call, (slot, tensor)| call.output(*slot, tensor.view_mut()));
        for (slot, layout) in &inputs {
            call = call.input(*slot, w.input(layout.shape())?);
        }
        w.call(call)
    })?;
    moves(bytes)
}
