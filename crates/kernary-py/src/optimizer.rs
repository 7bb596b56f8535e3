//! An optimizer's step on torch's tensors, planned by the layer beneath Rust's own optimizers.

use kernary::backend::OpDef;
use kernary::ops::families;
use kernary::optim::step::{self, Common, Groups, Hyperparameters, Param, Stages, state_dtype};
use kernary::{Call, DType, Error, Layout, Output, Plan};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::arguments::{self, Arguments};
use crate::device::Device;
use crate::error::{in_slot, raise};
use crate::tensor::{self, Held, Tensor};

/// Whether a parameter of this `torch.dtype` is stepped through a master weight.
#[pyfunction]
pub(crate) fn needs_master(dtype: &Bound<'_, PyAny>, is_pure_bf16: bool) -> PyResult<bool> {
    let float = tensor::dtype(dtype)?.filter(|dtype| DType::FLOATS.contains(dtype));
    Ok(float.is_some_and(|dtype| state_dtype(dtype, is_pure_bf16) != dtype))
}

/// Parameters that share their settings.
#[derive(FromPyObject)]
struct Batch<'py> {
    /// The op's slots, but for the lists.
    slots: Bound<'py, PyDict>,
    is_pure_bf16: bool,
    amsgrad: bool,
    rounding_seed: Option<u64>,
    entries: Vec<Entry<'py>>,
}

/// A parameter, its gradient, its state so far, and what receives its new value in 16 bits.
#[derive(FromPyObject)]
struct Entry<'py>(Bound<'py, PyAny>, Bound<'py, PyAny>, Option<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>);

/// The tensors of [`Common`] that Python reads or writes between the stages.
#[derive(FromPyObject)]
struct Totals<'py> {
    grad_norm: Option<Bound<'py, PyAny>>,
    measures_norm: bool,
    trust_ratios: Option<Bound<'py, PyAny>>,
    squares: Option<Bound<'py, PyAny>>,
}

/// Each batch's slots and rounding seed.
struct Settings<'py>(&'static OpDef, Vec<(Arguments<'py>, Option<u64>)>);

/// The step of one device's parameters. All of it has been checked and built, and each method queues a stage.
#[pyclass(frozen, module = "kernary._native")]
pub(crate) struct Step {
    device: Py<Device>,
    stages: Stages,
    groups: Groups,
    /// What the plans point at.
    held: Held,
}

#[pymethods]
impl Step {
    /// `refit(batch, entry)` takes two indices, and returns a state that the kernels take where the entry's is not.
    #[new]
    fn new<'py>(
        owner: &'py Bound<'py, Device>,
        op: &str,
        batches: Vec<Batch<'py>>,
        earlier_batches: usize,
        totals: Totals<'py>,
        refit: &Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        let (py, device, op) = (owner.py(), owner.get(), arguments::op_named(op)?);
        let slots = families::Optimizer::of(op);
        let read = |slot, object| Tensor::read(object, device).map_err(|error| in_slot(py, op, slot, error));
        let mut held = Held::default();

        let (mut settings, mut parts) = (Settings(op, Vec::new()), Vec::new());
        let mut params = Vec::with_capacity(batches.iter().map(|batch| batch.entries.len()).sum());
        for (number, batch) in batches.into_iter().enumerate() {
            let arguments = Arguments::read(op.name(), Some(&batch.slots), device)?;
            arguments.tensors().for_each(|tensor| held.hold(tensor));
            settings.1.push((arguments, batch.rounding_seed));
            for (index, Entry(value, grad, state, copy)) in batch.entries.into_iter().enumerate() {
                let (value, grad) =
                    (read(slots.params, value)?, read(slots.grads, grad)?.with_sign_resolved()?);
                let dtype = state_dtype(value.layout.dtype(), batch.is_pure_bf16);
                let mut with = |state| with_state(&value, &state, dtype, batch.amsgrad, device, &mut held);
                let mut param = match state.and_then(&mut with) {
                    Some(param) => param,
                    None => with(refit.call1((number, index))?).ok_or_else(|| {
                        let needed = "must be of floats, and must not overlap itself";
                        raise(Error::invalid(
                            op.name(),
                            format!("{} is {}, but {needed}", slots.params, value.layout),
                        ))
                    })?,
                };
                param.grad = Some(held.view(&grad)?);
                if let Some(copy) = copy {
                    param.copy = Some(held.view_mut(&read(slots.copies, copy)?)?);
                }
                params.push(param);
                parts.push((number, dtype));
            }
        }

        let groups = Groups::new(settings.1.len(), &parts);
        let step = step::Step::new(op, &groups, params).map_err(raise)?;
        // Each parameter has a count, so nothing reads that of the calls.
        let count = device.allocate(intern!(py, "zeros"), 1, intern!(py, "int64"))?;
        let counts = (0..groups.parts()).map(|_| held.view_mut(&count)).collect::<PyResult<_>>()?;
        let staging = held.view_mut(&device.scratch(py, step.staging_bytes())?)?;
        let mut total =
            |slot, object: Option<_>| object.map(|it| held.view_mut(&read(slot, it)?)).transpose();
        let common = Common {
            counts,
            grad_norm: total(slots.grad_norm, totals.grad_norm)?,
            measures_norm: totals.measures_norm,
            trust_ratios: total(slots.trust_ratios, totals.trust_ratios)?,
            squares: total(slots.shard_squares, totals.squares)?,
            staging,
            earlier_groups: earlier_batches,
        };
        let stages = step.plan(&device.device, &settings, common).map_err(raise)?;
        Ok(Self { device: owner.clone().unbind(), stages, groups, held })
    }

    /// The entry that each trust ratio belongs to, counted across the batches.
    fn order(&self) -> Vec<usize> {
        self.groups.order()
    }

    fn prepare(&self, py: Python<'_>) -> PyResult<()> {
        self.queue(py, &self.stages.prepare)
    }

    fn measure(&self, py: Python<'_>) -> PyResult<()> {
        self.queue(py, &self.stages.measure)
    }

    fn update(&self, py: Python<'_>) -> PyResult<()> {
        self.queue(py, &self.stages.update)
    }
}

impl Step {
    fn queue(&self, py: Python<'_>, plans: &[Plan]) -> PyResult<()> {
        if plans.is_empty() { Ok(()) } else { self.device.get().queue(py, plans, self.held.elements) }
    }
}

/// `None` unless the kernels take `state` as it is. Users move, cast and replace both it and the parameter.
fn with_state<'py>(
    value: &Tensor<'py>,
    state: &Bound<'py, PyAny>,
    dtype: DType,
    amsgrad: bool,
    device: &'py Device,
    held: &mut Held,
) -> Option<Param<'py>> {
    let (py, state) = (state.py(), state.cast::<PyDict>().ok()?);
    let (maximum, master) = (intern!(py, "max_exp_avg_sq"), intern!(py, "master"));
    let has_master = dtype != value.layout.dtype();
    if (state.contains(maximum).ok()?, state.contains(master).ok()?) != (amsgrad, has_master) {
        return None;
    }
    let value_view = held.view_mut(value).ok()?;
    let mut read = |key: &Bound<'py, PyString>, fits: &dyn Fn(&Layout) -> bool| {
        let tensor = Tensor::read(state.get_item(key).ok()??, device).ok()?;
        if fits(&tensor.layout) { held.view_mut(&tensor).ok() } else { None }
    };
    let fits = |layout: &Layout| layout.dtype() == dtype && lies_like(layout, &value.layout);
    Some(Param {
        value: value_view,
        grad: None,
        m: read(intern!(py, "exp_avg"), &fits)?,
        v: read(intern!(py, "exp_avg_sq"), &fits)?,
        max_v: if amsgrad { Some(read(maximum, &fits)?) } else { None },
        master: if has_master { Some(read(master, &fits)?) } else { None },
        copy: None,
        count: read(intern!(py, "step"), &|layout| layout.dtype() == DType::I64)?,
    })
}

/// Whether `state` has the shape of `param`, and its order in memory too if that saves a copy in every step.
fn lies_like(state: &Layout, param: &Layout) -> bool {
    let strides = state.strides().iter().zip(param.strides());
    let is_in_order = param.shape().iter().zip(strides).all(|(&size, (ours, its))| size == 1 || ours == its);
    let is_copied_anyway = || param.is_empty() || param.span_bytes() != param.len() * param.dtype().size();
    state.shape() == param.shape() && (is_in_order || is_copied_anyway())
}

impl Hyperparameters for Settings<'_> {
    fn call<'a>(&'a self, group: usize, step: Output<'a>) -> kernary::Result<Call<'a>> {
        let call =
            self.1[group].0.call().map_err(|error| Error::invalid(self.0.name(), error.to_string()))?;
        Ok(call.output(families::Optimizer::of(self.0).step, step))
    }

    fn rounding_seed(&self, group: usize) -> Option<u64> {
        self.1[group].1
    }
}
