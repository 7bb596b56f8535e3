//! Launching on torch's stream, with scratch from its allocator.
#![allow(unsafe_code, reason = "torch owns the stream and the memory")]

use kernary::backend::Stream;
use kernary::ops::{Fp6Pack, LinearCrossEntropy, RmsNorm};
use kernary::{Call, DType, Error, Grade, Layout, Plan, Replays, ViewMut, policy};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

use crate::arguments::Arguments;
use crate::dlpack::Location;
use crate::error::raise;
use crate::program::Program;
use crate::tensor::{self, Tensor};
use crate::threads;

/// A device of kernary's that is also one of torch's.
#[pyclass(frozen, module = "kernary._native")]
pub(crate) struct Device {
    pub(crate) device: kernary::Device,
    #[pyo3(get)]
    pub(crate) torch_device: Py<PyAny>,
    pub(crate) location: Option<Location>,
    /// Gives the handle of the calling thread's current stream on this device. The CPU has none.
    current_stream: Option<Py<PyAny>>,
    replays: Replays,
}

#[derive(IntoPyObject)]
struct Answer {
    kernel: Option<&'static str>,
    grade: Option<&'static str>,
    advice: Vec<String>,
    seconds: Option<f64>,
    evidence: &'static str,
    steps: Vec<&'static str>,
    refusals: Vec<String>,
}

#[pymethods]
impl Device {
    /// `name` and `torch_device` must be the same device. Each is a new instance, with its own record of faults.
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        torch_device: Py<PyAny>,
        current_stream: Option<Py<PyAny>>,
        is_capturing: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        threads::confine_global_pool();
        let open = || policy::open_with(name, policy::installed()?);
        let device = py.detach(open).map_err(|error| match error {
            // The policy's file. A patched model would take a `RuntimeError` as a cue to do without the device.
            Error::File { .. } => PyValueError::new_err(error.to_string()),
            _ => raise(error),
        })?;
        if let Some(ask) = is_capturing {
            let is_capturing = move || Python::attach(|py| ask.call0(py)?.extract(py)).unwrap_or(false);
            device.target().watch_captures(is_capturing);
        }
        Ok(Self {
            device,
            torch_device,
            location: Location::of(name),
            current_stream,
            // No thread can start `torch.cuda.synchronize()` without the GIL.
            replays: Replays::new(|record| Python::attach(|_| record())),
        })
    }

    /// Queues the op with this name. The first call of its kind may compile; later ones only enqueue.
    #[pyo3(signature = (op, /, **slots))]
    fn run<'py>(&'py self, py: Python<'py>, op: &str, slots: Option<&Bound<'py, PyDict>>) -> PyResult<()> {
        let mut arguments = Arguments::read(op, slots, self)?;
        let plan = self.plan(py, &mut arguments)?;
        let elements = arguments.tensors().map(|tensor| tensor.layout.len()).fold(0, usize::saturating_add);
        self.queue(py, &[plan], elements)
    }

    /// Queues the steps of `program`, which must write all of every output.
    fn run_program<'py>(
        &'py self,
        py: Python<'py>,
        program: &Program,
        inputs: Vec<Bound<'py, PyAny>>,
        outputs: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let inputs = inputs.into_iter().map(|object| Tensor::read(object, self)?.with_sign_resolved());
        let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
        let outputs =
            outputs.into_iter().map(|object| Tensor::read(object, self)).collect::<PyResult<Vec<_>>>()?;
        let call = program.call(&inputs, &outputs)?;
        let plan = py.detach(|| self.device.plan(call)).map_err(raise)?;
        let elements = inputs.iter().chain(&outputs).map(|tensor| tensor.layout.len()).sum();
        self.queue_through(py, Some(&self.replays), &[plan], elements)
    }

    /// The fields of `kernary.Support` for the op with this name. Outputs that it requires may be left out.
    #[pyo3(signature = (op, /, **slots))]
    fn query<'py>(
        &'py self,
        py: Python<'py>,
        op: &str,
        slots: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Answer> {
        let mut arguments = Arguments::read(op, slots, self)?;
        // As a run would.
        let support = loop {
            let call = arguments.call()?.with_outputs(&[]).map_err(raise)?;
            let support = py.detach(|| self.device.query(call)).map_err(raise)?;
            if support.kernel().is_some() || !arguments.densify_an_input()? {
                break support;
            }
        };
        Ok(Answer {
            kernel: support.kernel(),
            grade: support.grade().map(Grade::name),
            advice: support.advice().into(),
            seconds: support.estimate().map(|time| time.as_secs_f64()),
            evidence: support.evidence().name(),
            steps: support.steps().into(),
            refusals: support.refusals().iter().map(ToString::to_string).collect(),
        })
    }

    /// Raises a fault from work that has finished, once. Never waits.
    fn check_faults(&self) -> PyResult<()> {
        self.device.check_faults().map_err(raise)
    }

    /// Why a norm or an output layer's loss would be refused in this dtype, if either would.
    fn refusal(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
        let Some(data) = tensor::dtype(dtype)?.filter(|ours| DType::FLOATS.contains(ours)) else {
            return Ok(Some(format!("the data is {dtype}, but must be float32, float16 or bfloat16")));
        };
        let ask = || {
            let (matrix, labels) = (Layout::new(data, &[64, 64])?, Layout::new(DType::I64, &[64])?);
            let loss = LinearCrossEntropy::new(matrix, matrix, labels, Layout::new(DType::F32, &[])?);
            for call in [Call::from(RmsNorm::new(matrix, matrix)), loss.dx(matrix).dweight(matrix).into()] {
                let support = self.device.query(call)?;
                if support.kernel().is_none() {
                    return Ok(Some(format!("{data} on {} is {support}", self.device)));
                }
            }
            Ok(None)
        };
        dtype.py().detach(ask).map_err(raise)
    }

    /// The name of this device's arrangement of an FP6 matrix, and its size in bytes.
    fn fp6_packing(
        &self,
        format: &str,
        shape: [usize; 2],
        has_block_scales: bool,
    ) -> PyResult<(Option<&'static str>, usize)> {
        let codes = Layout::new(tensor::fp6_format(format)?, &shape).map_err(raise)?;
        let layout = if has_block_scales { Fp6Pack::block_scaled_layout } else { Fp6Pack::layout };
        let packed = layout(self.device.target(), codes).map_err(raise)?;
        Ok((packed.packing(), packed.span_bytes()))
    }
}

impl Device {
    /// The caller holds the plans' tensors, which have this many `elements`.
    pub(crate) fn queue(&self, py: Python<'_>, plans: &[Plan], elements: usize) -> PyResult<()> {
        self.queue_through(py, None, plans, elements)
    }

    fn queue_through(
        &self,
        py: Python<'_>,
        replays: Option<&Replays>,
        plans: &[Plan],
        elements: usize,
    ) -> PyResult<()> {
        let bytes = plans.iter().map(Plan::scratch_bytes).max().filter(|&bytes| bytes > 0);
        let scratch = bytes.map(|bytes| self.scratch(py, bytes)).transpose()?;
        let mut scratch = scratch.as_ref().map(Tensor::view_mut).transpose()?;
        let mut launch = |stream| {
            // SAFETY: the stream is torch's current one on this device. The calls' tensors and the scratch live until
            // the work is queued, and torch's allocator reuses their memory only for later work on that stream.
            let launch = |plan: &Plan| unsafe {
                let scratch = scratch.as_mut().map(ViewMut::view_mut);
                match replays {
                    Some(replays) => replays.launch(plan, stream, scratch),
                    None => plan.launch(stream, scratch),
                }
            };
            plans.iter().try_for_each(launch)
        };
        let Some(current_stream) = &self.current_stream else {
            let pool = threads::pool_for(py, elements)?;
            let mut work = || launch(Stream::Own).and_then(|()| self.device.check_faults());
            return py
                .detach(|| if let Some(pool) = pool { pool.install(work) } else { work() })
                .map_err(raise);
        };
        // Before the launch, so that a call which raises has changed nothing.
        self.check_faults()?;
        // Handle 0 is the vendor's default stream, which is torch's too.
        let stream = Stream::Raw(current_stream.call0(py)?.extract(py)?);
        py.detach(|| launch(stream)).map_err(raise)
    }

    fn plan(&self, py: Python<'_>, arguments: &mut Arguments<'_>) -> PyResult<Plan> {
        loop {
            let call = arguments.call()?;
            match py.detach(|| self.device.plan(call)) {
                Err(Error::Unsupported { .. }) if arguments.densify_an_input()? => {}
                outcome => return outcome.map_err(raise),
            }
        }
    }

    pub(crate) fn scratch<'py>(&'py self, py: Python<'py>, bytes: usize) -> PyResult<Tensor<'py>> {
        self.allocate(intern!(py, "empty"), bytes, intern!(py, "uint8"))
    }

    /// A vector from one of torch's factories, with one of its dtypes.
    pub(crate) fn allocate<'py>(
        &'py self,
        factory: &Bound<'py, PyString>,
        len: usize,
        dtype: &Bound<'py, PyString>,
    ) -> PyResult<Tensor<'py>> {
        static TORCH: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
        let py = factory.py();
        let torch = TORCH.get_or_try_init(py, || py.import("torch").map(Bound::unbind))?.bind(py);
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), torch.getattr(dtype)?)?;
        options.set_item(intern!(py, "device"), &self.torch_device)?;
        Tensor::read(torch.call_method(factory, (len,), Some(&options))?, self)
    }
}
