//! Tests of the suite itself: that its oracles are right, and that it notices a kernel that is not.
#![allow(unsafe_code, reason = "the tests implement a backend")]

mod broken_kernels;
mod draws;
mod first_use;
mod halves;
mod oracles;
mod stand_in;
