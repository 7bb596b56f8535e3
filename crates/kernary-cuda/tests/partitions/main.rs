//! Cards that a process has only a part of: by MIG or MPS, or in a green context.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![allow(unsafe_code, reason = "the tests play a framework with its own contexts")]
#![allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]

mod card;
mod green;
mod stand_in;
mod work;
