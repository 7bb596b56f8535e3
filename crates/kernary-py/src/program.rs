//! A program whose steps Python has listed, so that many ops cost one call.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use kernary::backend::{Access, OpDef, Slot, SlotKind};
use kernary::{Call, DType, Refusal, Result, Variable};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Setting, op_named, slot_named};
use crate::tensor::{self, Tensor};

/// The steps of every [`Program`] that is alive. A number is never used again, so it can stand for them in a problem.
static LISTED: RwLock<BTreeMap<i64, Arc<Listing>>> = RwLock::new(BTreeMap::new());

mod listed {
    #[kernary::op("listed_steps", program)]
    pub(crate) struct ListedSteps {
        inputs: Vec<Input>,
        outputs: Vec<Output>,
        #[slot(default(0))]
        number: i64,
    }

    fn program(p: &mut kernary::Program<'_>) -> kernary::Result<()> {
        let tensors = [p.list(INPUTS)?, p.list(OUTPUTS)?].concat();
        super::Listing::numbered(Arguments(p.problem()).number())?.record(p, tensors)
    }
}

/// Its tensors are numbered: the inputs, the outputs and then the temporaries.
#[pyclass(frozen, module = "kernary._native")]
pub(crate) struct Program(i64);

struct Listing {
    temporaries: Vec<(DType, Vec<usize>)>,
    steps: Vec<(&'static OpDef, Vec<(Slot, Argument)>)>,
}

enum Argument {
    Views(Vec<View>),
    Setting(Setting),
}

/// A tensor's number, and the methods of [`Variable`] to call on it, each with its arguments.
type View = (usize, Vec<(String, Vec<usize>)>);

#[pymethods]
impl Program {
    /// A step is an op's name and its slots. One that holds tensors has a list of views.
    #[new]
    fn new(
        temporaries: Vec<(Bound<'_, PyAny>, Vec<usize>)>,
        steps: Vec<(String, Bound<'_, PyDict>)>,
    ) -> PyResult<Self> {
        static NUMBERS: AtomicI64 = AtomicI64::new(1);
        let temporary = |(dtype, shape)| match tensor::dtype(&dtype)? {
            Some(dtype) => Ok((dtype, shape)),
            None => Err(PyValueError::new_err(format!("a temporary is {dtype}, which no op takes"))),
        };
        let step = |(name, slots): (String, Bound<'_, PyDict>)| {
            let op = op_named(&name)?;
            let arguments = slots.iter().map(|(name, value)| {
                let slot = slot_named(op, &name)?;
                Ok(match slot.access() {
                    Some(_) => (slot, Argument::Views(value.extract()?)),
                    None => (slot, Argument::Setting(Setting::read(slot, &value)?)),
                })
            });
            Ok((op, arguments.collect::<PyResult<_>>()?))
        };
        let listing = Listing {
            temporaries: temporaries.into_iter().map(temporary).collect::<PyResult<_>>()?,
            steps: steps.into_iter().map(step).collect::<PyResult<_>>()?,
        };
        let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        LISTED.write().unwrap_or_else(PoisonError::into_inner).insert(number, Arc::new(listing));
        Ok(Self(number))
    }
}

impl Program {
    pub(crate) fn call<'a>(&self, inputs: &'a [Tensor<'_>], outputs: &'a [Tensor<'_>]) -> PyResult<Call<'a>> {
        let inputs = inputs.iter().map(Tensor::view).collect::<PyResult<Vec<_>>>()?;
        let outputs = outputs.iter().map(Tensor::view_mut).collect::<PyResult<Vec<_>>>()?;
        Ok(listed::ListedSteps::new(inputs, outputs).number(self.0).into())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        LISTED.write().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
    }
}

impl Listing {
    fn numbered(number: i64) -> Result<Arc<Self>> {
        let found = LISTED.read().unwrap_or_else(PoisonError::into_inner).get(&number).cloned();
        Ok(found.ok_or_else(|| Refusal::new(format!("has no program {number}")))?)
    }

    fn record(&self, p: &mut kernary::Program<'_>, mut tensors: Vec<Variable>) -> Result<()> {
        for (dtype, shape) in &self.temporaries {
            tensors.push(p.temporary("temporary", *dtype, shape)?);
        }
        for (op, arguments) in &self.steps {
            let mut call = Call::new(op);
            for &(slot, ref argument) in arguments {
                call = match argument {
                    Argument::Setting(setting) => setting.apply(call, slot),
                    Argument::Views(views) => {
                        let views =
                            views.iter().map(|it| viewed(&tensors, it)).collect::<Result<Vec<_>>>()?;
                        match (slot.kind(), &views[..]) {
                            (SlotKind::Tensor(Access::Read), &[one]) => call.input(slot, one),
                            (SlotKind::Tensor(_), &[one]) => call.output(slot, one),
                            (SlotKind::List(Access::Read), _) => call.inputs(slot, views),
                            _ => call.outputs(slot, views),
                        }
                    }
                };
            }
            p.step(call);
        }
        Ok(())
    }
}

fn viewed(tensors: &[Variable], (number, methods): &View) -> Result<Variable> {
    let whole = tensors.get(*number).ok_or_else(|| Refusal::new(format!("has no tensor {number}")))?;
    methods.iter().try_fold(*whole, |view, (method, arguments)| match (method.as_str(), &arguments[..]) {
        ("narrow", &[dim, start, len]) => view.narrow(dim, start, len),
        ("transpose", &[a, b]) => view.transpose(a, b),
        ("reshape", shape) => view.reshape(shape),
        _ => Err(Refusal::new(format!("has no view {method}{arguments:?}")).into()),
    })
}
