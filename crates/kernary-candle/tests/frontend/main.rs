//! The frontend against candle's own unfused ops, on the CPU and, with the `cuda` feature, on CUDA.

mod errors;
mod example;
mod fp6;
mod losses;
mod memory;
mod ops;
mod optim;
mod policy;
mod support;
