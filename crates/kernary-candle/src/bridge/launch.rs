//! One call of an op on candle's tensors.

use candle_core::{DType, Error, Result, Tensor};
use kernary::Call;
use kernary::backend::{OpDef, Slot};

use super::graph::Gradients;
use super::loan::DTYPES;
use super::{Arg, Backend, invalid};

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

    /// Runs, and gives what the op wrote to `slot`.
    pub fn result(self, backend: &Backend, slot: Slot) -> Result<Tensor> {
        let result = self.allocate(backend, slot, None)?;
        self.output(slot, &result).run(backend)?;
        Ok(result)
    }

    /// Runs a backward op, and gives the gradient in each slot whose input is there and depends on a variable.
    pub fn gradients(self, backend: &Backend, inputs: &[(Slot, Option<&Tensor>)]) -> Result<Gradients> {
        let mut gradients = Gradients::default();
        for (gradient, &(slot, input)) in gradients.iter_mut().zip(inputs) {
            let tracked = input.filter(|input| input.track_op());
            *gradient = tracked.map(|input| self.allocate(backend, slot, Some(input.dtype()))).transpose()?;
        }
        let wanted = inputs.iter().zip(&gradients);
        wanted
            .fold(self, |launch, (&(slot, _), gradient)| launch.output(slot, gradient.as_ref()))
            .run(backend)?;
        Ok(gradients)
    }

    /// An output that the op requires and that is not set is made, and then dropped.
    pub fn run(self, backend: &Backend) -> Result<()> {
        let is_missing = |slot: &&Slot| {
            slot.is_required() && self.inputs.iter().chain(&self.outputs).all(|(set, _)| set != *slot)
        };
        let missing = self.op.slots().iter().filter(is_missing);
        let unwanted = missing
            .map(|&slot| Ok((slot, self.allocate(backend, slot, None)?)))
            .collect::<Result<Vec<_>>>()?;
        let mut outputs = self.outputs.clone();
        outputs.extend(unwanted.iter().map(|(slot, tensor)| (*slot, tensor)));
        let [reads, writes] = [&self.inputs, &outputs].map(|tensors| {
            tensors.iter().map(|(slot, tensor)| Arg::new(slot.name(), tensor)).collect::<Vec<_>>()
        });
        // SAFETY: the plan points only at the tensors on loan.
        unsafe {
            backend.run(&reads, &writes, |reads, writes| {
                let mut call = self.with_options();
                call = self.inputs.iter().zip(reads).fold(call, |call, (arg, view)| call.input(arg.0, view));
                call = outputs.iter().zip(writes).fold(call, |call, (arg, view)| call.output(arg.0, view));
                Ok(vec![backend.device.plan(call)?])
            })
        }
    }

    fn with_options<'a>(&self) -> Call<'a> {
        let call =
            self.scalars.iter().fold(Call::new(self.op), |call, &(slot, value)| call.scalar(slot, value));
        self.integers.iter().fold(call, |call, &(slot, value)| call.integer(slot, value))
    }

    /// A tensor with the shape that the op declares for `slot`, and with the declared dtype unless one is given.
    fn allocate(&self, backend: &Backend, slot: Slot, dtype: Option<DType>) -> Result<Tensor> {
        let mut call = self.with_options();
        for &(slot, tensor) in &self.inputs {
            call = call.input(slot, backend.layout(&Arg::new(slot.name(), tensor))?);
        }
        let layout = call.output_layout(slot).map_err(Error::wrap)?;
        let declared = DTYPES.into_iter().find(|&(_, ours)| ours == layout.dtype()).map(|(theirs, _)| theirs);
        let lacking = || invalid(self.op.name(), format!("{slot} is {layout}, but candle has no such dtype"));
        backend.output(layout.shape(), dtype.or(declared).ok_or_else(lacking)?)
    }
}
