//! kernary's errors as Python's.

use kernary::Error;
use kernary::backend::{OpDef, Slot};
use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, Python, create_exception};

create_exception!(
    kernary,
    UnsupportedError,
    PyNotImplementedError,
    "The arguments are valid, but this device cannot serve them, or lacks a library.

>>> try:
...     kernary.synchronize('mps')
... except kernary.UnsupportedError as error:
...     print(error)
kernary serves torch's cpu and cuda devices, not mps"
);
create_exception!(
    kernary,
    FaultError,
    PyValueError,
    "A kernel met bad data, such as a label out of range. On a GPU, a later call raises it: see `synchronize`."
);

/// For an error whose message reads on from an argument's name.
pub(crate) fn in_slot(py: Python<'_>, op: &OpDef, slot: Slot, error: PyErr) -> PyErr {
    PyErr::from_type(error.get_type(py), format!("{op:?}: {slot} {}", error.value(py)))
}

pub(crate) fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid { .. } => PyValueError::new_err(message),
        Error::Unsupported { .. } | Error::Unavailable { .. } => UnsupportedError::new_err(message),
        Error::Fault(_) => FaultError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}
