//! The public API, on `kernary::best()`, so that the same binary checks a GPU.

mod adamw;
mod checkpoint;
mod edge_values;
mod errors;
mod formulas;
mod fp6_weight;
mod lamb;
mod lamb_files;
mod linear_cross_entropy;
mod optimizer_state;
mod policy;
mod programs;
mod pure_bf16;
mod queries;
mod resume;
mod support;
mod threads;
mod traits;
mod vendors;
