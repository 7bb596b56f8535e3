//! The public API, on `kernary::best()`, so that the same binary checks a GPU.

mod errors;
mod fp6_weight;
mod lamb;
mod lamb_files;
mod queries;
mod support;
mod threads;
mod vendors;
