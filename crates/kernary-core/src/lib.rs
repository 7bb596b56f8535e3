//! Tensors, op definitions and the [`Accelerator`](backend::Accelerator) trait behind kernary.
//!
//! Programs depend on the `kernary` crate, which adds the backends. This one is for writing a backend.
//!
//! An op is a table of named arguments ([`ops`]). A backend is memory, one in-order queue and a list of
//! kernels ([`backend`]). Every call takes three steps: **choose** (pure, may refuse), **build** (cached)
//! and **launch** (only enqueues). A capability query is the first step alone, so it agrees with a run.
//! The [`backend`] module has an example of the first two.
#![warn(missing_debug_implementations)]

mod aliasing;
pub mod backend;
mod call;
mod compose;
mod device;
mod dtype;
#[doc(hidden)]
pub mod env;
mod error;
mod fault;
mod layout;
pub mod ops;
mod plan;
mod plan_cache;
pub mod policy;
mod problem;
mod slot;
mod target;
mod tensor;
mod view;

pub use call::{Call, Input, Output};
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, Refusal, Result};
pub use fault::{Fault, FaultKind};
pub use half::{bf16, f16};
pub use layout::{Layout, Rows};
pub use plan::{Graph, Plan};
pub use target::{Support, Target};
pub use tensor::Tensor;
pub use view::{View, ViewMut};
