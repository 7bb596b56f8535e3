//! Optimizers that own their state.
//!
//! [`AdamW`] and [`Lamb`] each have an example of a step. [`Optimizer`] has their methods, [`Builder`] their other
//! options, and [`Sharded`] spreads either over several devices.

// `step` plans one step over borrowed tensors, for every frontend. `optimizer` owns the state around it, and is
// written once, over a `rule` that `adamw` and `lamb` each supply. Its parts are `params` (shapes and master weights),
// `arena` (state), `state_file` and `names`. `optimizer/sharded` runs one on each rank's share of the parameters.

mod adamw;
mod arena;
mod lamb;
mod names;
mod optimizer;
mod params;
mod rule;
mod state_file;
#[doc(hidden)]
pub mod step;

pub use adamw::AdamW;
pub use lamb::Lamb;
pub use optimizer::{Builder, Optimizer, Sharded, StepReport};
pub use rule::Config;

pub use crate::ops::{AdamWConfig, BiasCorrection, LambConfig};
