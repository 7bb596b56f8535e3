//! Python's keyword arguments as the slots of an op.

use kernary::backend::{Access, OpDef, Slot, SlotKind};
use kernary::{Call, Layout, ops};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyString};

use crate::device::Device;
use crate::error::in_slot;
use crate::tensor::Tensor;

enum Value<'py> {
    Tensors(Vec<Tensor<'py>>),
    Setting(Setting),
}

/// The value of a slot that holds no tensor.
pub(crate) enum Setting {
    Scalar(f64),
    Integer(i64),
    Name(PyBackedStr),
}

pub(crate) struct Arguments<'py> {
    op: &'static OpDef,
    values: Vec<(Slot, Value<'py>)>,
}

pub(crate) fn op_named(name: &str) -> PyResult<&'static OpDef> {
    let op = ops::ALL.iter().copied().find(|known| known.name() == name);
    op.ok_or_else(|| PyValueError::new_err(format!("there is no op named {name:?}")))
}

pub(crate) fn slot_named(op: &OpDef, name: &Bound<'_, PyAny>) -> PyResult<Slot> {
    let name = name.cast::<PyString>()?.to_str()?;
    op.slot(name).ok_or_else(|| PyValueError::new_err(format!("{op:?} has no argument `{name}`")))
}

impl<'py> Arguments<'py> {
    /// A slot that is `None` is left unset.
    pub(crate) fn read(op: &str, slots: Option<&Bound<'py, PyDict>>, device: &'py Device) -> PyResult<Self> {
        let op = op_named(op)?;
        let mut values = Vec::with_capacity(op.slots().len());
        for (name, object) in slots.into_iter().flatten().filter(|(_, object)| !object.is_none()) {
            let (py, slot) = (object.py(), slot_named(op, &name)?);
            let value = Value::read(slot, object, device).map_err(|error| in_slot(py, op, slot, error))?;
            values.push((slot, value));
        }
        Ok(Self { op, values })
    }

    pub(crate) fn call(&self) -> PyResult<Call<'_>> {
        self.values.iter().try_fold(Call::new(self.op), |call, &(slot, ref value)| {
            Ok(match (value, slot.kind()) {
                (Value::Tensors(one), SlotKind::Tensor(Access::Read)) => call.input(slot, one[0].view()?),
                (Value::Tensors(one), SlotKind::Tensor(_)) => call.output(slot, one[0].view_mut()?),
                (Value::Tensors(list), SlotKind::List(Access::Read)) => {
                    call.inputs(slot, list.iter().map(Tensor::view).collect::<PyResult<Vec<_>>>()?)
                }
                (Value::Tensors(list), _) => {
                    call.outputs(slot, list.iter().map(Tensor::view_mut).collect::<PyResult<Vec<_>>>()?)
                }
                (Value::Setting(setting), _) => setting.apply(call, slot),
            })
        })
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor<'py>> {
        self.values.iter().flat_map(|(_, value)| match value {
            Value::Tensors(tensors) => tensors.as_slice(),
            Value::Setting(_) => &[],
        })
    }

    /// Replaces one strided input by a dense copy, after the kernels have refused. False if there is none left.
    ///
    /// Those that are not even rows go first, and small before large, so that a view which the kernels do take is
    /// seldom copied for another's sake.
    pub(crate) fn densify_an_input(&mut self) -> PyResult<bool> {
        let is_strided = |layout: Layout| layout.packing().is_none() && !layout.is_contiguous();
        let inputs = self.values.iter_mut().filter_map(|(slot, value)| match value {
            Value::Tensors(tensors) if slot.access() == Some(Access::Read) => Some(tensors),
            _ => None,
        });
        let strided = inputs.filter(|tensors| tensors.iter().any(|tensor| is_strided(tensor.layout)));
        let order =
            |tensors: &&mut Vec<Tensor>| (tensors[0].layout.rows().is_some(), tensors[0].layout.len());
        let Some(tensors) = strided.min_by_key(order) else { return Ok(false) };
        *tensors = tensors.iter().map(Tensor::contiguous).collect::<PyResult<_>>()?;
        Ok(true)
    }
}

impl<'py> Value<'py> {
    /// The messages of errors read on from the slot's name.
    fn read(slot: Slot, object: Bound<'py, PyAny>, device: &'py Device) -> PyResult<Self> {
        let tensor = |object| {
            let tensor = Tensor::read(object, device)?;
            if slot.access() == Some(Access::Read) { tensor.with_sign_resolved() } else { Ok(tensor) }
        };
        Ok(match slot.kind() {
            SlotKind::Tensor(_) => Self::Tensors(vec![tensor(object)?]),
            SlotKind::List(_) => {
                let tensors = object.try_iter()?.map(|item| tensor(item?));
                Self::Tensors(tensors.collect::<PyResult<_>>()?)
            }
            _ => Self::Setting(Setting::read(slot, &object)?),
        })
    }
}

impl Setting {
    pub(crate) fn read(slot: Slot, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let needs = |what: &str| PyValueError::new_err(format!("is {object:?}, but must be {what}"));
        Ok(match slot.kind() {
            SlotKind::Scalar(..) => Self::Scalar(object.extract().map_err(|_| needs("a number"))?),
            SlotKind::Choice(["false", "true"]) => {
                Self::Integer(object.extract::<bool>().map_err(|_| needs("True or False"))?.into())
            }
            SlotKind::Choice(names) => {
                Self::Name(object.extract().map_err(|_| needs(&format!("one of {names:?}")))?)
            }
            _ => Self::Integer(object.extract().map_err(|_| needs("a 64-bit integer"))?),
        })
    }

    pub(crate) fn apply<'a>(&self, call: Call<'a>, slot: Slot) -> Call<'a> {
        match self {
            Self::Scalar(value) => call.scalar(slot, *value),
            Self::Integer(value) => call.integer(slot, *value),
            Self::Name(name) => call.choice(slot, name),
        }
    }
}
