//! Reading where a torch tensor is and what it holds.
#![allow(unsafe_code, reason = "torch owns the memory")]

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use kernary::{DType, Layout, View, ViewMut};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

use crate::device::Device;
use crate::dlpack;
use crate::error::raise;

/// 16 TiB. An address beyond it is more than an offset from null, and most are.
const LARGEST_STORAGE: u64 = 1 << 44;

/// A torch tensor, which this keeps alive, as it described itself.
pub(crate) struct Tensor<'py> {
    object: Bound<'py, PyAny>,
    device: &'py Device,
    address: u64,
    pub(crate) layout: Layout,
}

impl<'py> Tensor<'py> {
    /// Reads a tensor that must be on `device`. The messages of errors read on from the argument's name.
    ///
    /// torch has no FP6, so such a tensor comes as `(bytes, format, shape, packing or None)`.
    pub(crate) fn read(object: Bound<'py, PyAny>, device: &'py Device) -> PyResult<Self> {
        if let Ok(fp6) = object.cast::<PyTuple>() {
            let (bytes, format, shape, packing): (_, String, [usize; 2], _) = fp6.extract()?;
            return Self::read(bytes, device)?.into_fp6(fp6_format(&format)?, shape, packing);
        }
        let described = device.location.and_then(|location| dlpack::describe(&object, location));
        let (address, layout) = match described {
            Some(described) => described,
            None => Self::ask(&object, device)?,
        };
        // A storage that was freed, as a sharded parameter's is between uses, starts at null.
        if address < LARGEST_STORAGE && !layout.is_empty() {
            let offset: u64 = object.call_method0(intern!(object.py(), "storage_offset"))?.extract()?;
            if address <= offset.saturating_mul(layout.dtype().size() as u64) {
                return Err(PyValueError::new_err("has no memory of its own, but must be a plain tensor"));
            }
        }
        Ok(Self { object, device, address, layout })
    }

    /// The address and layout, by the Python methods of `object`.
    fn ask(object: &Bound<'py, PyAny>, device: &Device) -> PyResult<(u64, Layout)> {
        static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        if !object.get_type().is_subclass(TENSOR.import(py, "torch", "Tensor")?)? {
            let found = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!("is a {found}, but must be a tensor")));
        }
        let (found, needed) = (object.getattr(intern!(py, "device"))?, device.torch_device.bind(py));
        if found.ne(needed)? {
            return Err(PyValueError::new_err(format!("is on {found}, but the call runs on {needed}")));
        }
        let found = object.getattr(intern!(py, "dtype"))?;
        let Some(dtype) = dtype(&found)? else {
            let needed = "float32, float16 or bfloat16 for data, or int32 or int64 for labels";
            return Err(PyValueError::new_err(format!("is {found}, but must be {needed}")));
        };
        let address: u64 = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let shape = sizes(&object.getattr(intern!(py, "shape"))?)?;
        let strides = sizes(&object.call_method0(intern!(py, "stride"))?)?;
        let layout = Layout::strided(dtype, &shape, &strides)
            .map_err(|error| PyValueError::new_err(format!("has an unusable {error}")))?;
        Ok((address, layout))
    }

    fn into_fp6(self, format: DType, shape: [usize; 2], packing: Option<String>) -> PyResult<Self> {
        let bytes = self.layout;
        let layout = match packing {
            // Kernels check the whole of such a layout, and its size is the tensor's own.
            Some(packing) => Layout::packed(format, &shape, interned(packing), bytes.span_bytes()),
            None => Layout::new(format, &shape),
        };
        let layout = layout.map_err(raise)?;
        if bytes.dtype() != DType::U8 || !bytes.is_contiguous() || bytes.span_bytes() != layout.span_bytes() {
            return Err(PyValueError::new_err(format!(
                "is {bytes}, but must be the dense bytes of {layout}"
            )));
        }
        Ok(Self { layout, ..self })
    }

    /// A dense copy, which torch makes on its current stream.
    pub(crate) fn contiguous(&self) -> PyResult<Self> {
        Self::read(self.object.call_method0(intern!(self.object.py(), "contiguous"))?, self.device)
    }

    /// A copy if torch has put off negating the elements, as for the imaginary part of a conjugate.
    pub(crate) fn with_sign_resolved(self) -> PyResult<Self> {
        let py = self.object.py();
        if !self.object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Ok(self);
        }
        Self::read(self.object.call_method0(intern!(py, "resolve_neg"))?, self.device)
    }

    pub(crate) fn view(&self) -> PyResult<View<'_>> {
        // SAFETY: torch keeps a tensor's elements within its storage, which `object` holds and which is on `device`.
        // The work goes to torch's current stream, so it is ordered like that of torch's own ops.
        unsafe { View::from_raw(&self.device.device, self.address, self.layout) }.map_err(raise)
    }

    pub(crate) fn view_mut(&self) -> PyResult<ViewMut<'_>> {
        // SAFETY: as in `view`. A call checks that what it writes overlaps none of its other tensors.
        unsafe { ViewMut::from_raw(&self.device.device, self.address, self.layout) }.map_err(raise)
    }
}

/// Keeps tensors alive for plans that outlast the call which read them.
#[derive(Default)]
pub(crate) struct Held {
    objects: Vec<Py<PyAny>>,
    pub(crate) elements: usize,
}

impl Held {
    pub(crate) fn hold(&mut self, tensor: &Tensor<'_>) {
        self.objects.push(tensor.object.clone().unbind());
        self.elements = self.elements.saturating_add(tensor.layout.len());
    }

    /// What is planned on the view must be launched while `self` lives.
    pub(crate) fn view<'py>(&mut self, tensor: &Tensor<'py>) -> PyResult<View<'py>> {
        self.hold(tensor);
        // SAFETY: as in `Tensor::view`, with `self` holding the storage.
        unsafe { View::from_raw(&tensor.device.device, tensor.address, tensor.layout) }.map_err(raise)
    }

    /// See [`view`](Self::view).
    pub(crate) fn view_mut<'py>(&mut self, tensor: &Tensor<'py>) -> PyResult<ViewMut<'py>> {
        self.hold(tensor);
        // SAFETY: as in `Tensor::view_mut`, with `self` holding the storage.
        unsafe { ViewMut::from_raw(&tensor.device.device, tensor.address, tensor.layout) }.map_err(raise)
    }
}

fn sizes(tuple: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|size| size.extract()).collect()
}

/// kernary's name for a `torch.dtype`, if it has one.
pub(crate) fn dtype(dtype: &Bound<'_, PyAny>) -> PyResult<Option<DType>> {
    const NAMES: [(&str, DType); 8] = [
        ("bfloat16", DType::Bf16),
        ("float32", DType::F32),
        ("float16", DType::F16),
        ("int64", DType::I64),
        ("int32", DType::I32),
        ("uint8", DType::U8),
        ("float8_e4m3fn", DType::E4m3),
        ("float8_e5m2", DType::E5m2),
    ];
    static KNOWN: PyOnceLock<Vec<(Py<PyAny>, DType)>> = PyOnceLock::new();
    let known = KNOWN.get_or_try_init(dtype.py(), || {
        let torch = dtype.py().import("torch")?;
        NAMES.iter().map(|&(name, ours)| Ok((torch.getattr(name)?.unbind(), ours))).collect::<PyResult<_>>()
    })?;
    Ok(known.iter().find(|(theirs, _)| dtype.is(theirs)).map(|(_, ours)| *ours))
}

pub(crate) fn fp6_format(name: &str) -> PyResult<DType> {
    let format = DType::FP6.iter().copied().find(|format| format.name() == name);
    format.ok_or_else(|| PyValueError::new_err(format!("`format` is {name:?}, but must be e3m2 or e2m3")))
}

/// A layout needs its packing's name for good. There is one for each backend.
fn interned(packing: String) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let name = names.get(packing.as_str()).copied().unwrap_or_else(|| packing.leak());
    names.insert(name);
    name
}
