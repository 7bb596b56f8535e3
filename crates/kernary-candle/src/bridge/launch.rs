//! One call of an op on candle's tensors.

use candle_core::{Result, Tensor};
use kernary::Call;
use kernary::backend::{OpDef, Slot};

use super::{Arg, Backend};

/// A [`Call`] in the making. An argument that is `None` leaves its slot at the op's default.
#[must_use = "a launch does nothing until it runs"]
pub(crate) struct Launch<'t> {
    op: &'static OpDef,
    inputs: Vec<(Slot, &'t Tensor)>,
    outputs: Vec<(Slot, &'t Tensor)>,
    scalars: Vec<(Slot, f64)>,
    integers: Vec<(Slot, i64)>,
}

impl<'t> Launch<'t> {
    pub fn new(op: &'static OpDef) -> Self {
        Self { op, inputs: Vec::new(), outputs: Vec::new(), scalars: Vec::new(), integers: Vec::new() }
    }

    pub fn input(mut self, slot: Slot, tensor: impl Into<Option<&'t Tensor>>) -> Self {
        self.inputs.extend(tensor.into().map(|tensor| (slot, tensor)));
        self
    }

    pub fn output(mut self, slot: Slot, tensor: impl Into<Option<&'t Tensor>>) -> Self {
        self.outputs.extend(tensor.into().map(|tensor| (slot, tensor)));
        self
    }

    pub fn scalar(mut self, slot: Slot, value: Option<f64>) -> Self {
        self.scalars.extend(value.map(|value| (slot, value)));
        self
    }

    pub fn integer(mut self, slot: Slot, value: impl Into<Option<i64>>) -> Self {
        self.integers.extend(value.into().map(|value| (slot, value)));
        self
    }

    pub fn flag(self, slot: Slot, value: bool) -> Self {
        self.integer(slot, i64::from(value))
    }

    pub fn run(self, backend: &Backend) -> Result<()> {
        let [reads, writes] = [&self.inputs, &self.outputs].map(|tensors| {
            tensors.iter().map(|(slot, tensor)| Arg::new(slot.name(), tensor)).collect::<Vec<_>>()
        });
        // SAFETY: the plan points only at the tensors on loan.
        unsafe {
            backend.run(&reads, &writes, |reads, writes| {
                let mut call = Call::new(self.op);
                call = self.inputs.iter().zip(reads).fold(call, |call, (arg, view)| call.input(arg.0, view));
                call =
                    self.outputs.iter().zip(writes).fold(call, |call, (arg, view)| call.output(arg.0, view));
                call = self.scalars.iter().fold(call, |call, &(slot, value)| call.scalar(slot, value));
                call = self.integers.iter().fold(call, |call, &(slot, value)| call.integer(slot, value));
                Ok(vec![backend.device.plan(call)?])
            })
        }
    }
}
