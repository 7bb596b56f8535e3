//! Optimizers that own their state.

// An optimizer is its formula and four shared parts: `params` (groups and master weights), `arena` (state),
// `prepared` (a step that is queued whole or not at all) and `state_file`.

mod arena;
mod lamb;
mod params;
mod prepared;
mod state_file;

pub use lamb::{Lamb, StepReport};

pub use crate::ops::{BiasCorrection, LambConfig};
