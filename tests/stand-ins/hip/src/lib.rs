//! A stand-in for HIP, hipRTC, rocBLAS and RCCL that runs kernel source on the CPU, for tests.
//!
//! It needs Linux on x86-64 and g++ 12 or later. `stand-in-setup` links it under AMD's file names, and a test
//! goes without rocBLAS or RCCL by leaving that link out. RCCL's ranks are threads, each with a device of its own.
//!
//! Its hipRTC compiles a kernel's source for the host, against `builtins.h`. Each thread of a block is then a
//! fiber, and barriers, shuffles and matrix instructions are where they meet, in waves of 64 or 32.
//!
//! | Mistake | Shows as |
//! | --- | --- |
//! | A missing barrier, or counting on lockstep or on the order of blocks | a wrong answer, or another on the next run |
//! | A divergent barrier, shuffle or matrix instruction | an error that names the threads and the line |
//! | Reading shared or new memory before writing it | NaN |
//! | Touching what lies beside an allocation or a shared array, is freed, or is another device's | an error |
//! | A misaligned access, or an endless loop | an error |
//! | A launch beyond HIP's limits, a stale handle, the wrong current device | an error from that call |
//! | A missing wait | stale data, since a stream's work runs only when something waits for it |
//! | Allocating or waiting during a capture | an error, and a spoiled capture |
//! | A wait for a collective that another rank has left, which would never end | an error; a query says that it is not ready |
//! | Using the memory pool of a Radeon card | an error from that call |
//! | Counting on atomics being off where rocBLAS hands a product to hipBLASLt | an error from that call |
//!
//! A kernel's error is returned by the next wait, and by all later work on its device. The functions that
//! give a status's text say what exactly was wrong. A read that misses an allocation but stays within its
//! pages gives NaN rather than an error.
//!
//! It says nothing of AMD's code generation, memory ordering, rounding in math functions, or speed. It has
//! only the functions that kernary and its tests use, and each kernel must take one argument, of type `Params`.
//!
//! # Variables
//!
//! | Name | Default | Sets |
//! | --- | --- | --- |
//! | `HIP_STAND_IN_TARGET` | `gfx942` | two devices of one architecture, one for each of a list such as `gfx90a,gfx1201`, or `none` |
//! | `HIP_STAND_IN_VERSION` | `7.0` | the release, and so the targets that compile and whether there are memory pools |
//! | `HIP_STAND_IN_MEMORY_MIB` | `4096` | each device's memory |
//! | `HIP_STAND_IN_FAIL` | | failures, as a list of `function:call:status`; `hipMalloc:3:2` fails the third call with status 2 |
//! | `HIP_STAND_IN_TIMEOUT_MS` | `20000` | the CPU time that a block may take; it is stopped within twice that |
//! | `HIP_STAND_IN_CXX` | `g++` | the compiler |
//!
//! The patch number in `hipRuntimeGetVersion` is a hash of `builtins.h` and of the compiler's name and flags,
//! so a cache of compiled kernels that is keyed by version stays right.
//!
//! # Functions for tests
//!
//! | Function | Does |
//! | --- | --- |
//! | `kernary_stand_in()` | nothing: its presence marks a stand-in |
//! | `kernary_stand_in_fail(function, nth, status)` | fails the `nth` call from now, where 1 is the next |
//! | `kernary_stand_in_calls(function)` | counts the calls so far |
//! | `kernary_stand_in_refusals()` | counts the calls that failed, other than by injection or a compile error |
//! | `kernary_stand_in_live(kind)` | counts `allocations`, `host allocations`, `streams`, `events`, `graphs`, `modules`, `programs`, `communicators` or `rocblas handles` |
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![allow(unsafe_code, reason = "a C interface, and a machine that runs foreign code")]

mod api;
mod chip;
mod compiler;
mod float;
mod machine;
mod memory;
mod module;
mod pages;
mod runtime;
mod settings;
mod status;
#[cfg(test)]
mod tests;
mod work;
