//! DLPack's C exchange API, by which torch describes a tensor ten times as fast as by its Python methods.
#![allow(unsafe_code, reason = "a C interface")]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use kernary::{DType, Layout};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

/// `DLDevice`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct Location {
    kind: i32,
    index: i32,
}

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut c_void,
    location: Location,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(object: *mut c_void, description: *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI` in major version 1.
#[repr(C)]
struct Api {
    version: [u32; 2],
    earlier_api_and_unused_functions: [*const c_void; 4],
    describe: Option<Describe>,
}

struct Exporter {
    describe: Describe,
    /// Any other subclass may override what its methods say.
    plain_types: [Py<PyType>; 2],
}

impl Location {
    /// That of the device with this name of kernary's.
    pub(crate) fn of(name: &str) -> Option<Self> {
        let (backend, index) = name.split_once(':').unwrap_or((name, "0"));
        let (_, kind) =
            [("cpu", 1), ("cuda", 2), ("rocm", 10)].into_iter().find(|(known, _)| *known == backend)?;
        Some(Self { kind, index: index.parse().ok()? })
    }
}

impl Exporter {
    fn find(py: Python<'_>) -> PyResult<Option<Self>> {
        let class =
            |module, name| py.import(module)?.getattr(name)?.cast_into::<PyType>().map_err(PyErr::from);
        let (tensor, parameter) = (class("torch", "Tensor")?, class("torch.nn", "Parameter")?);
        let capsule = tensor.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        let api = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Api>().as_ptr();
        // SAFETY: a capsule of this name holds a static table. It starts with its version, which decides the rest.
        let describe = unsafe { if (*api).version[0] == 1 { (*api).describe } else { None } };
        Ok(describe.map(|describe| Self { describe, plain_types: [tensor.unbind(), parameter.unbind()] }))
    }
}

/// The address and layout of a plain tensor of floats or integers at `location`. For anything else, ask the object.
pub(crate) fn describe(object: &Bound<'_, PyAny>, location: Location) -> Option<(u64, Layout)> {
    const DTYPES: [((u8, u8), DType); 7] = [
        ((4, 16), DType::Bf16),
        ((2, 32), DType::F32),
        ((2, 16), DType::F16),
        ((0, 64), DType::I64),
        ((0, 32), DType::I32),
        ((1, 8), DType::U8),
        ((10, 8), DType::E4m3),
    ];
    static EXPORTER: PyOnceLock<Option<Exporter>> = PyOnceLock::new();
    let py = object.py();
    let exporter = EXPORTER.get_or_init(py, || Exporter::find(py).ok()?).as_ref()?;
    if !exporter.plain_types.iter().any(|plain| plain.as_ptr() == object.get_type_ptr().cast()) {
        return None;
    }
    let mut found = MaybeUninit::uninit();
    // SAFETY: `object` is a tensor of torch's, and this thread is attached to the interpreter.
    if unsafe { (exporter.describe)(object.as_ptr().cast(), found.as_mut_ptr()) } != 0 {
        drop(PyErr::take(py));
        return None;
    }
    // SAFETY: it was filled, since the call succeeded.
    let found = unsafe { found.assume_init() };
    let (_, dtype) = DTYPES.into_iter().find(|&(kind, _)| kind == (found.code, found.bits))?;
    let ([mut shape, mut strides], rank) = ([[0; 8]; 2], usize::try_from(found.rank).ok()?);
    if found.location != location || found.lanes != 1 || rank > shape.len() {
        return None;
    }
    for dim in 0..rank {
        // SAFETY: both arrays have `rank` entries, and last until Python code next runs.
        let (size, stride) = unsafe { (found.shape.add(dim).read(), found.strides.add(dim).read()) };
        (shape[dim], strides[dim]) = (size.try_into().ok()?, stride.try_into().ok()?);
    }
    Some((
        found.data as u64 + found.byte_offset,
        Layout::strided(dtype, &shape[..rank], &strides[..rank]).ok()?,
    ))
}
