//! Optimizers that own their state.
//!
//! [`AdamW`] and [`Lamb`] each have an example of a step. [`Optimizer`] has their methods, [`Builder`] their other
//! options, and [`Sharded`] spreads either over several devices.

// `optimizer` is written once, over a `rule` that `adamw` and `lamb` each supply. Its parts are `params` (dtypes
// and master weights), `groups`, `arena` (state), `staging` (strided tensors), `prepared` (a step that is queued
// whole or not at all), `state_file` and `names`. `optimizer/sharded` runs one on each rank's share of the parameters.

mod adamw;
mod arena;
mod groups;
mod lamb;
mod names;
mod optimizer;
mod params;
mod prepared;
mod rule;
mod staging;
mod state_file;

pub use adamw::AdamW;
pub use lamb::Lamb;
pub use optimizer::{Builder, Optimizer, Sharded, StepReport};
pub use rule::Config;

pub use crate::ops::{AdamWConfig, BiasCorrection, LambConfig};
