//! A stand-in for NVIDIA's driver, NVRTC and NCCL, for tests of what one whole card cannot show.
//!
//! It poses as two cards of sm_90. It compiles nothing, runs nothing and stores no data, so it says nothing of results.
//!
//! | Mistake | Shows as an error from |
//! | --- | --- |
//! | A cluster that the stream's context has no room for | the launch |
//! | A cooperative launch of more blocks than that context runs at once | the launch |
//! | Before NCCL 2.23, a buffer in a pool that the other rank's card may not reach | the collective |
//!
//! | Variable | Default | Sets |
//! | --- | --- | --- |
//! | `CUDA_STAND_IN_CLUSTER_BLOCKS` | `8` | the largest cluster, which MIG and MPS can lower |
//! | `CUDA_STAND_IN_RESIDENTS` | `3` | the blocks of any kernel that fit a multiprocessor |
//! | `CUDA_STAND_IN_COOPERATIVE` | `1` | whether there are cooperative launches |
//! | `CUDA_STAND_IN_NCCL` | `22803` | NCCL's version code |
//!
//! `kernary_stand_in_last_multiprocessors()` gives those of the context in which the last launch ran.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![allow(unsafe_code, non_snake_case, reason = "NVIDIA's C interface")]

/// Exports functions that give a fixed status. On x86-64 a function may ignore its arguments.
macro_rules! always {
    ($status:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> crate::Status {
            $status
        }
    )*};
}

/// Exports functions that succeed unless their body returns a status.
macro_rules! export {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> crate::Status {
            $body;
            crate::SUCCESS
        }
    )*};
}

mod context;
mod launch;
mod memory;
mod nccl;
mod nvrtc;

type Status = std::ffi::c_int;

const SUCCESS: Status = 0;
const NOT_SUPPORTED: Status = 801;

always!(SUCCESS => kernary_stand_in);

fn setting(name: &str, default: i32) -> i32 {
    std::env::var(format!("CUDA_STAND_IN_{name}")).map_or(default, |text| text.parse().expect("a number"))
}
