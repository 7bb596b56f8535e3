//! `kernary._native`: runs any op on the memory of torch's tensors.
//!
//! It is not linked against torch, and learns what it needs of a tensor through DLPack or its Python methods. It
//! allocates no device memory, and never uses kernary's own queue on a GPU.

mod arguments;
mod checkpoint;
mod declarations;
mod device;
mod dlpack;
mod error;
mod optimizer;
mod presets;
mod program;
mod tensor;
mod threads;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::checkpoint::Checkpoint;
    #[pymodule_export]
    use crate::declarations::{DeclaredSlot, slots_of};
    #[pymodule_export]
    use crate::device::Device;
    #[pymodule_export]
    use crate::error::{FaultError, UnsupportedError};
    #[pymodule_export]
    use crate::optimizer::{Step, needs_master};
    #[pymodule_export]
    use crate::presets::lamb_presets;
    #[pymodule_export]
    use crate::program::Program;

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
