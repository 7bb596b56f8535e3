//! MPI's life in the process.
#![allow(unsafe_code, reason = "MPI ends in a handler of the C library's")]

use std::ffi::c_int;
use std::mem::{self, ManuallyDrop};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ::mpi::Threading;
use ::mpi::environment::{initialize_with_threading, is_finalized, threading_support};
use ::mpi::topology::SimpleCommunicator;
use ::mpi::traits::Communicator as _;
use kernary_core::{Error, Result};

/// A copy of `MPI_COMM_WORLD`, whose messages never mix with the program's own.
pub(super) struct World {
    comm: ManuallyDrop<SimpleCommunicator>,
    pub rank: usize,
    pub ranks: usize,
}

// SAFETY: MPI takes calls from any thread, one at a time, as `join` has checked, and every use takes a turn.
unsafe impl Send for World {}
// SAFETY: as above.
unsafe impl Sync for World {}

/// The right to call MPI.
fn turn() -> Result<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if is_finalized() {
        return Err(Error::unavailable("MPI", "the program has finalized it"));
    }
    Ok(turn)
}

impl World {
    pub fn join() -> Result<Self> {
        let _turn = turn()?;
        if let Some((universe, _)) = initialize_with_threading(Threading::Serialized) {
            // MPI starts only once in a process, so it has to outlive every communicator.
            mem::forget(universe);
            finalize_at_exit();
        }
        let level = threading_support();
        if level < Threading::Serialized {
            let reason = format!("it was started for the thread level {level:?}, but Serialized is needed");
            return Err(Error::unavailable("MPI", reason));
        }
        let comm = SimpleCommunicator::world().duplicate();
        Ok(Self { rank: comm.rank() as usize, ranks: comm.size() as usize, comm: ManuallyDrop::new(comm) })
    }

    pub fn with<T>(&self, work: impl FnOnce(&SimpleCommunicator) -> T) -> Result<T> {
        turn().map(|_turn| work(&self.comm))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if let Ok(_turn) = turn() {
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.comm) };
        }
    }
}

extern "C" fn finalize() {
    if let Ok(_turn) = turn() {
        // SAFETY: MPI was started and is not finalized, and later calls of this crate find that it is.
        unsafe { ::mpi::ffi::MPI_Finalize() };
    }
}

/// `MPI_Finalize` waits for every rank, so a rank that has failed would hang with those that wait for its data.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn finalize_at_exit() {
    use std::ffi::c_void;

    unsafe extern "C" {
        safe fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn finalize_after_success(status: c_int, _: *mut c_void) {
        if status == 0 {
            finalize();
        }
    }
    on_exit(finalize_after_success, std::ptr::null_mut());
}

/// Other C libraries do not tell a handler the exit status.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn finalize_at_exit() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    atexit(finalize);
}
