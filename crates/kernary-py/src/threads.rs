//! As many threads for the CPU's kernels as torch uses for its own.

use std::sync::{Arc, Mutex, Once, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// A call on fewer elements ends in about the time that handing it to a pool takes.
const WORTH_A_POOL: usize = 1 << 18;

/// Keeps work outside [`pool_for`]'s pool on its own thread. The global pool is this library's alone.
pub(crate) fn confine_global_pool() {
    static CONFINED: Once = Once::new();
    CONFINED.call_once(|| drop(ThreadPoolBuilder::new().num_threads(1).build_global()));
}

/// The pool for a call on this many `elements`, or `None` for the calling thread.
pub(crate) fn pool_for(py: Python<'_>, elements: usize) -> PyResult<Option<Arc<ThreadPool>>> {
    /// The pool, and the process that made it.
    static POOL: Mutex<Option<(Arc<ThreadPool>, u32)>> = Mutex::new(None);

    if elements < WORTH_A_POOL {
        return Ok(None);
    }
    let torch = py.import(intern!(py, "torch"))?;
    let threads: usize = torch.call_method0(intern!(py, "get_num_threads"))?.extract()?;
    if threads <= 1 {
        return Ok(None);
    }
    let mut kept = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    // A forked child has the pool but none of its threads, so it may not even shut that down.
    std::mem::forget(kept.take_if(|(_, process)| *process != std::process::id()));
    if kept.as_ref().is_none_or(|(pool, _)| pool.current_num_threads() != threads) {
        let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|n| format!("kernary-{n}"));
        let pool = builder.build().map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
        *kept = Some((Arc::new(pool), std::process::id()));
    }
    Ok(kept.as_ref().map(|(pool, _)| Arc::clone(pool)))
}
